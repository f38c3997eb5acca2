//! The `GpuConfig` and `MigDeviceConfig` of NVIDIA's driver.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Interval, Sharing};
use crate::{Device, Quantity};

pub(super) const API: &str = "resource.nvidia.com/v1beta1";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Config {
    api_version: String,
    kind: Kind,
    sharing: Option<VendorSharing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Kind {
    GpuConfig,
    MigDeviceConfig,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(tag = "strategy", deny_unknown_fields, rename_all_fields = "camelCase", expecting = "sharing with a strategy")]
enum VendorSharing {
    TimeSlicing {
        time_slicing_config: Option<TimeSlicing>,
    },
    #[serde(rename = "MPS")]
    Mps {
        mps_config: Option<Mps>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct TimeSlicing {
    interval: Interval,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
struct Mps {
    default_active_thread_percentage: Option<u32>,
    default_pinned_device_memory_limit: Option<Quantity>,
    /// By UUID, or by position.
    default_per_device_pinned_memory_limit: BTreeMap<String, Quantity>,
    /// gpudra's daemons serve several users wherever the driver can.
    multi_user: bool,
}

impl Config {
    pub(super) fn read<'de, D: serde::Deserializer<'de>>(parameters: D) -> Result<Self, String> {
        let config = Self::deserialize(parameters).map_err(|error| error.to_string())?;
        if let Some(VendorSharing::Mps { mps_config: Some(mps) }) = &config.sharing {
            if let Some(percent @ 101..) = mps.default_active_thread_percentage {
                return Err(format!("defaultActiveThreadPercentage is {percent}, and can be 0 to 100"));
            }
            let is_key =
                |key: &&String| key.parse::<u8>().is_ok() || key.starts_with("GPU-") || key.starts_with("MIG-");
            if let Some(key) = mps.default_per_device_pinned_memory_limit.keys().find(|key| !is_key(key)) {
                return Err(format!("defaultPerDevicePinnedMemoryLimit has {key:?}, which is no index and no UUID"));
            }
        }
        Ok(config)
    }

    pub(super) fn suits(&self, device: &Device) -> Result<(), &'static str> {
        match (self.kind, &device.partition) {
            (Kind::GpuConfig, Some(_)) => Err("MigDeviceConfig"),
            (Kind::MigDeviceConfig, None) => Err("GpuConfig"),
            _ => Ok(()),
        }
    }

    pub(super) fn sharing(&self, device: &Device, position: usize) -> Option<Sharing> {
        match self.sharing.clone()? {
            VendorSharing::TimeSlicing { .. } if self.kind == Kind::MigDeviceConfig => None,
            VendorSharing::TimeSlicing { time_slicing_config } => {
                Some(Sharing::TimeSlicing { interval: time_slicing_config.unwrap_or_default().interval })
            }
            VendorSharing::Mps { mps_config } => {
                let mps = mps_config.unwrap_or_default();
                let mut keys =
                    device.attributes.get("uuid").map(ToString::to_string).into_iter().chain([position.to_string()]);
                let own_limit = keys.find_map(|key| mps.default_per_device_pinned_memory_limit.get(&key).copied());
                Some(Sharing::Mps {
                    memory_limit: own_limit.or(mps.default_pinned_device_memory_limit),
                    compute_percent: mps.default_active_thread_percentage.filter(|&percent| percent > 0),
                })
            }
        }
    }
}
