//! The opaque parameters of claims and classes, in every dialect. They are untrusted input.

mod nvidia;

use serde::{Deserialize, Serialize};

use crate::{Device, Dialect, Quantity, Vendor};

const AMD_API: &str = "gpu.resource.amd.com/v1alpha1";
const UNSUPPORTED: [(&str, &str); 2] = [("Vfio", "VFIO passthrough"), ("ComputeDomain", "ComputeDomains")];

/// One entry of a claim's or a class's `config`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimConfig(Config);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Config {
    ForAny(Option<Sharing>),
    Nvidia(nvidia::Config),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with apiVersion and kind")]
struct Header {
    api_version: String,
    kind: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AmdConfig {
    #[serde(rename = "apiVersion")]
    _api_version: String,
    #[serde(rename = "kind")]
    _kind: Kind,
}

impl ClaimConfig {
    /// gpudra's own `GpuConfig` is good in every dialect.
    pub fn read<'de, D: serde::Deserializer<'de> + Copy>(dialect: Dialect, parameters: D) -> Result<Self, String> {
        let header = Header::deserialize(parameters).ok();
        let (api, kind) = header.as_ref().map_or(("", ""), |header| (&header.api_version, &header.kind));
        if let Some((_, feature)) = UNSUPPORTED.iter().find(|(start, _)| kind.starts_with(start)) {
            return Err(format!("the kind {kind} is not supported, for gpudra has no {feature}"));
        }
        let config = match (dialect.vendor(), api) {
            (Some(Vendor::Nvidia), nvidia::API) => Config::Nvidia(nvidia::Config::read(parameters)?),
            (Some(Vendor::Amd), AMD_API) => {
                AmdConfig::deserialize(parameters).map(|_| Config::ForAny(None)).map_err(|error| error.to_string())?
            }
            (Some(vendor), api) if api != "gpudra.dev/v1" => {
                let own =
                    [(Vendor::Nvidia, nvidia::API), (Vendor::Amd, AMD_API)].into_iter().find(|own| own.0 == vendor);
                let own = own.map_or_else(String::new, |(_, api)| format!("{api} or "));
                return Err(format!("apiVersion is {api:?}, and can be {own}gpudra.dev/v1, with a kind"));
            }
            _ => Config::ForAny(ClaimOptions::deserialize(parameters).map_err(|error| error.to_string())?.sharing),
        };
        Ok(Self(config))
    }

    /// Whether it is for this kind of device. The error names the kind that is.
    pub fn suits(&self, device: &Device) -> Result<(), &'static str> {
        match &self.0 {
            Config::ForAny(_) => Ok(()),
            Config::Nvidia(config) => config.suits(device),
        }
    }

    /// `position` counts the devices before this one that it applies to.
    pub fn sharing(&self, device: &Device, position: usize) -> Option<Sharing> {
        match &self.0 {
            Config::ForAny(sharing) => *sharing,
            Config::Nvidia(config) => config.sharing(device, position),
        }
    }
}

impl From<Sharing> for ClaimConfig {
    fn from(sharing: Sharing) -> Self {
        Self(Config::ForAny(Some(sharing)))
    }
}

/// gpudra's own `GpuConfig`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a GpuConfig")]
pub struct ClaimOptions {
    api_version: ApiVersion,
    kind: Kind,
    pub sharing: Option<Sharing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum ApiVersion {
    #[serde(rename = "gpudra.dev/v1")]
    V1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Kind {
    GpuConfig,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(tag = "strategy", deny_unknown_fields, rename_all_fields = "camelCase", expecting = "sharing with a strategy")]
pub enum Sharing {
    TimeSlicing {
        #[serde(default)]
        interval: Interval,
    },
    #[serde(rename = "MPS")]
    Mps { memory_limit: Option<Quantity>, compute_percent: Option<u32> },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interval {
    #[default]
    Default,
    Short,
    Medium,
    Long,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(sharing: Value) -> serde_json::Result<ClaimOptions> {
        serde_json::from_value(json!({"apiVersion": "gpudra.dev/v1", "kind": "GpuConfig", "sharing": sharing}))
    }

    #[test]
    fn reads_limits() {
        let options = read(json!({"strategy": "MPS", "memoryLimit": "10Gi", "computePercent": 25})).unwrap();
        let expected = Sharing::Mps { memory_limit: Some(Quantity(10 << 30)), compute_percent: Some(25) };
        assert_eq!(options.sharing, Some(expected));
    }

    #[test]
    fn a_vendors_kinds_are_read_or_refused_by_name() {
        let read = |vendor, api: &str, kind: &str, sharing: Value| {
            let mut parameters = json!({"apiVersion": api, "kind": kind, "sharing": sharing});
            parameters.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            ClaimConfig::read(Dialect::Of(vendor), &parameters)
        };
        let nvidia = |kind, sharing| read(Vendor::Nvidia, nvidia::API, kind, sharing);
        let mps = |config| json!({"strategy": "MPS", "mpsConfig": config});
        let limits =
            json!({"defaultPinnedDeviceMemoryLimit": "1Gi", "defaultPerDevicePinnedMemoryLimit": {"1": "2Gi"}});
        let (config, device) =
            (nvidia("GpuConfig", mps(limits)).unwrap(), crate::fixtures::plain_gpu(1).whole_device());
        let limit = |gib: u64| Some(Sharing::Mps { memory_limit: Some(Quantity(gib << 30)), compute_percent: None });
        assert_eq!([0, 1].map(|position| config.sharing(&device, position)), [limit(1), limit(2)]);
        assert_eq!(nvidia("MigDeviceConfig", Value::Null).unwrap().suits(&device), Err("GpuConfig"));
        assert!(read(Vendor::Amd, AMD_API, "GpuConfig", Value::Null).is_ok());

        for (outcome, expected) in [
            (nvidia("VfioDeviceConfig", Value::Null), "VfioDeviceConfig is not supported"),
            (nvidia("ComputeDomainChannelConfig", Value::Null), "ComputeDomainChannelConfig is not supported"),
            (nvidia("GpuConfig", mps(json!({"defaultActiveThreadPercentage": 101}))), "can be 0 to 100"),
            (nvidia("GpuConfig", mps(json!({"threads": 1}))), "unknown field `threads`"),
            (read(Vendor::Amd, AMD_API, "GpuConfig", json!({})), "unknown field `sharing`"),
            (read(Vendor::Amd, nvidia::API, "GpuConfig", Value::Null), "can be gpu.resource.amd.com/v1alpha1 or"),
        ] {
            assert!(outcome.as_ref().is_err_and(|error| error.contains(expected)), "{outcome:?}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_what_is_possible() {
        for (sharing, expected) in [
            (json!({"strategy": "Mps"}), "`Mps`, expected `TimeSlicing` or `MPS`"),
            (json!({"strategy": "TimeSlicing", "intervall": "Long"}), "`intervall`, expected `interval`"),
            (json!({"strategy": "MPS", "memoryLimit": "10GB"}), "\"10GB\" is not an amount such as 10Gi"),
            (json!({}), "missing field `strategy`"),
        ] {
            let error = read(sharing).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
