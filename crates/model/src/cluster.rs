use std::collections::BTreeMap;

use crate::{DRIVER_NAME, PciAddress, Vendor, Version};

/// On a Node: the vendors, separated by commas, whose kernel drivers gpudra must let go of.
pub const RELEASE_ANNOTATION: &str = "gpudra.dev/release-drivers";
/// On a Node, before a GPU's name: that GPU takes no new claims.
pub const CORDON_PREFIX: &str = "cordon.gpudra.dev/";
/// On a Node, before a GPU's name: each new value forgives that GPU's faults so far.
pub const UNCORDON_PREFIX: &str = "uncordon.gpudra.dev/";

/// On a Node: NVIDIA's GPU Operator pauses the programs that keep GPUs open by this label, while it works on the driver.
const OPERATOR_LABEL: &str = "nvidia.com/gpu.deploy.client";

/// What the cluster says that bears on this node's GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    pub node_uid: String,
    pub labels: BTreeMap<String, String>,
    /// Only gpudra's own.
    pub annotations: BTreeMap<String, String>,
    pub features: Features,
}

impl Cluster {
    /// From a Node's metadata. Annotations that are not gpudra's are dropped, so that they change nothing.
    pub fn new(
        node_uid: String,
        labels: BTreeMap<String, String>,
        mut annotations: BTreeMap<String, String>,
        features: Features,
    ) -> Self {
        annotations.retain(|key, _| key.contains(DRIVER_NAME));
        Self { node_uid, labels, annotations, features }
    }

    pub(crate) fn releases(&self, vendor: Vendor) -> bool {
        let names = self.annotations.get(RELEASE_ANNOTATION).into_iter().flat_map(|value| value.split([',', ' ']));
        names.into_iter().any(|name| name.eq_ignore_ascii_case(&vendor.to_string()))
            || self.operator_pause(vendor).is_some()
    }

    /// The label, with a value such as `paused-for-driver-upgrade` or `paused-for-mig-change`.
    pub(crate) fn operator_pause(&self, vendor: Vendor) -> Option<String> {
        let value = self.labels.get(OPERATOR_LABEL)?;
        (vendor == Vendor::Nvidia && value.contains("paused-for-")).then(|| format!("{OPERATOR_LABEL}={value}"))
    }

    pub(crate) fn about(&self, prefix: &str, gpu: PciAddress) -> Option<&String> {
        self.annotations.get(&format!("{prefix}{}", gpu.gpu_name()))
    }
}

/// The optional parts of DRA that the cluster serves. The default is a plain 1.34.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    pub version: Version,
    /// `DRADeviceTaints`
    pub taints: bool,
    /// `DRAPartitionableDevices`
    pub counters: bool,
    /// `DRAConsumableCapacity`
    pub consumable_capacity: bool,
}

impl Default for Features {
    fn default() -> Self {
        Self { version: Version::new(1, 34, 0), taints: false, counters: false, consumable_capacity: false }
    }
}

impl Features {
    /// Older schedulers forget that a device with consumable capacity has paid its counters, and hand out overlaps.
    pub(crate) fn can_count_pooled_devices(&self) -> bool {
        self.counters && self.version >= Version::new(1, 36, 3)
    }
}
