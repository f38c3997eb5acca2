use std::{collections::BTreeMap, fmt};

use crate::{
    Counters, Cut, Dialect, Gpu, Handle, Partition, PciAddress, Problem, Surface, Vendor, Version, plain_text,
};

/// The API server's limit, in bytes, on a string attribute.
const MAX_STRING: usize = 64;
/// Leaves room for `-share-NN` within the API server's 63 characters.
const MAX_NAME: usize = 54;

/// Something that a claim can be given: a GPU or a partition, all of it or a share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub name: String,
    /// The name of the GPU or partition: `name`, unless this is a share.
    pub unit: String,
    pub vendor: Vendor,
    /// The physical GPU.
    pub gpu: PciAddress,
    /// The PCI function that serves it: `gpu`, unless it is a virtual function.
    pub address: PciAddress,
    /// The partition's label.
    pub partition: Option<String>,
    pub share: Option<Share>,
    /// `None` while the partition does not exist, or the GPU cannot be reached.
    pub handle: Option<Handle>,
    pub attributes: BTreeMap<&'static str, Value>,
    pub capacity: BTreeMap<&'static str, u64>,
    pub dialect: Dialect,
    /// What a vendor's dialect shows in place of `attributes` and `capacity`.
    pub(crate) translation: Option<Surface>,
    /// The counter set that it draws on, and how much.
    pub consumes: Option<(String, Counters)>,
    pub taints: Vec<Taint>,
    /// Whether it is in the slices. A claim that already has it keeps it either way.
    pub offered: bool,
    /// The scheduler takes the first device that fits, so they are published in this order.
    pub(crate) rank: (u32, usize),
    /// An AMD mask starts and ends at a multiple of this many compute units.
    pub(crate) mask_step: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// How many claims the unit takes.
    pub count: u32,
    /// The memory of a share whose claim asks for no amount.
    pub memory: u64,
    /// Whether this one device stands for all the shares, as consumable capacity.
    pub pooled: bool,
}

impl Share {
    /// The most shares that a policy can ask of one GPU or partition.
    pub const MOST: u32 = 64;
}

/// Why a device takes no new claims.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    pub key: &'static str,
    pub problem: Problem,
    /// Whether running pods are evicted too.
    pub evicts: bool,
}

impl Taint {
    pub const UNHEALTHY: &str = "gpudra.dev/unhealthy";
    pub const CORDONED: &str = "gpudra.dev/cordoned";
    pub const RECONFIGURING: &str = "gpudra.dev/reconfiguring";
}

impl Device {
    /// Its attributes and capacity as they are published.
    pub fn surface(&self) -> Surface {
        let own = || Surface { attributes: self.attributes.clone(), capacity: self.capacity.clone() };
        self.translation.clone().unwrap_or_else(own)
    }

    pub(crate) fn compute_units(&self) -> u64 {
        self.capacity.get("computeUnits").copied().unwrap_or(0)
    }

    pub fn sickness(&self) -> Option<&Problem> {
        self.taints.iter().find(|taint| taint.key == Taint::UNHEALTHY).map(|taint| &taint.problem)
    }

    /// One word for metrics.
    pub fn state(&self) -> &'static str {
        let taint = self.taints.iter().max_by_key(|taint| taint.key == Taint::UNHEALTHY);
        taint.map_or(if self.offered { "schedulable" } else { "ignored" }, |taint| {
            taint.key.trim_start_matches("gpudra.dev/")
        })
    }

    /// Share `index` of this device, or with `None` the one device that stands for all its shares.
    pub(crate) fn shared(&self, index: Option<u32>, count: u32) -> Self {
        let whole_memory = self.capacity.get("memory").copied().unwrap_or(0);
        let memory = (whole_memory / u64::from(count.max(1))) >> 20 << 20;
        let mut share = self.clone();
        share.name =
            index.map_or_else(|| format!("{}-shared", self.name), |index| format!("{}-share-{index}", self.name));
        share.share = Some(Share { count, memory, pooled: index.is_none() });
        share.attributes.extend([("shared", Value::Bool(true)), ("maxShares", Value::Int(count.into()))]);
        share.capacity.extend([if index.is_some() { ("memory", memory) } else { ("shares", count.into()) }]);
        // Every GPU's first share comes before any second one, so that claims spread.
        share.rank.0 = index.unwrap_or(0) + 1;
        share
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Bool(bool),
    Int(i64),
    String(String),
    Version(Version),
}

impl Value {
    /// Hardware supplies these strings, and one that is too long would void the whole slice.
    pub(crate) fn text(text: impl fmt::Display) -> Self {
        let mut text = plain_text(&text.to_string());
        text.truncate(text.floor_char_boundary(MAX_STRING));
        Self::String(text)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::String(value) => value.fmt(f),
            Self::Version(value) => value.fmt(f),
        }
    }
}

/// What tells one of a GPU's partitions from the others, whether or not it exists.
#[derive(Default)]
struct Part<'a> {
    label: &'a str,
    profile: Option<&'a str>,
    uuid: Option<&'a String>,
    address: Option<PciAddress>,
}

impl Gpu {
    pub(crate) fn whole_device(&self) -> Device {
        Device { rank: (0, usize::MAX), ..self.device(None, self.memory, self.compute_units, Some(self.handle)) }
    }

    pub(crate) fn partition_device(&self, partition: &Partition) -> Device {
        let Partition { label, profile, uuid, address, memory, compute_units, handle } = partition;
        let part = Part { label, profile: profile.as_deref(), uuid: uuid.as_ref(), address: *address };
        self.device(Some(&part), *memory, *compute_units, Some(*handle))
    }

    /// It looks the same whether or not the partition exists, so making one rewrites no slice.
    pub(crate) fn cut_device(&self, label: &str, cut: Option<&Cut>) -> Device {
        let part = Part { label, profile: cut.map(|cut| cut.profile.as_str()), ..Part::default() };
        let handle = self.partition(label).map(|partition| partition.handle);
        self.device(Some(&part), cut.and_then(|cut| cut.memory), cut.and_then(|cut| cut.compute_units), handle)
    }

    fn device(&self, part: Option<&Part>, memory: Option<u64>, units: Option<u32>, handle: Option<Handle>) -> Device {
        let gpu = self.pci.address;
        let address = part.and_then(|part| part.address).unwrap_or(gpu);
        let name = gpu.unit_name(part.map(|part| part.label));
        Device {
            unit: name.clone(),
            name,
            vendor: self.pci.vendor,
            gpu,
            address,
            partition: part.map(|part| part.label.to_owned()),
            share: None,
            handle,
            attributes: self.attributes(part, address),
            capacity: [("memory", memory.unwrap_or(0)), ("computeUnits", units.unwrap_or(0).into())].into(),
            dialect: Dialect::Native,
            translation: None,
            consumes: None,
            taints: Vec::new(),
            offered: true,
            rank: (0, 0),
            mask_step: self.mask_step(units),
        }
    }

    fn attributes(&self, part: Option<&Part>, address: PciAddress) -> BTreeMap<&'static str, Value> {
        let or_unknown = |text: &Option<String>| Value::text(text.as_deref().unwrap_or("unknown"));
        // A selector that reads a missing key aborts the whole allocation, so these are on every device.
        let always = [
            ("type", Value::text(if part.is_some() { "partition" } else { "gpu" })),
            ("shared", Value::Bool(false)),
            ("vendor", Value::text(self.pci.vendor)),
            ("arch", or_unknown(&self.arch)),
            ("productName", or_unknown(&self.product_name)),
            ("pciId", Value::text(self.pci.id)),
            ("gpu", Value::text(self.pci.address.gpu_name())),
            ("integrated", Value::Bool(self.integrated)),
            ("partitioning", Value::text(self.partitioning)),
            ("maxPartitions", Value::Int(self.max_partitions.into())),
            ("maxShares", Value::Int(1)),
            ("resource.kubernetes.io/pciBusID", Value::text(address)),
        ];
        let where_known = [
            ("uuid", part.map_or(self.uuid.as_ref(), |part| part.uuid).map(Value::text)),
            ("profile", part.and_then(|part| part.profile).map(Value::text)),
            ("driverVersion", self.driver_version.map(Value::Version)),
            ("cudaVersion", self.cuda_version.map(Value::Version)),
            ("computeCapability", self.compute_capability.map(Value::Version)),
            ("numaNode", self.pci.numa_node.map(|node| Value::Int(node.into()))),
            ("linkGroup", self.link_group.as_ref().map(Value::text)),
            // Intel's two drivers have an extended resource each.
            ("kernelDriver", self.pci.driver.as_ref().filter(|_| self.pci.vendor == Vendor::Intel).map(Value::text)),
            ("resource.kubernetes.io/pcieRoot", self.pci.pcie_root.as_ref().map(Value::text)),
        ];
        always.into_iter().chain(where_known.into_iter().filter_map(|(name, value)| Some((name, value?)))).collect()
    }
}

impl PciAddress {
    /// The device name of the GPU at this address, or of its partition with this label.
    pub fn unit_name(self, label: Option<&str>) -> String {
        let text = label.map_or_else(|| self.gpu_name(), |label| format!("{}-{label}", self.gpu_name()));
        // `+me` and `-me` are different MIG profiles.
        let text = text.replace("gb-me", "gb-nome");
        let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
        text.chars().map(plain).take(MAX_NAME).collect::<String>().trim_end_matches('-').to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::plain_gpu;

    #[test]
    fn a_gpu_that_tells_nothing_still_has_every_required_key() {
        let device = plain_gpu(7).whole_device();
        assert_eq!(device.attributes.len(), 12);
        assert_eq!(device.attributes["arch"], Value::text("unknown"));
        assert_eq!(device.capacity, [("memory", 0), ("computeUnits", 0)].into());
    }

    #[test]
    fn odd_hardware_strings_fit_the_api() {
        let gpu = Gpu { product_name: Some(format!("\x1b{}", "é".repeat(40))), ..plain_gpu(7) };
        let device = gpu.cut_device("1g.10gb+me-3", None);
        assert_eq!(device.name, "gpu-0000-07-00-0-1g-10gb-me-3");
        assert_eq!(gpu.cut_device("1g.10gb-me-3", None).name, "gpu-0000-07-00-0-1g-10gb-nome-3");
        assert_eq!(device.attributes["productName"].to_string(), format!(" {}", "é".repeat(31)));
    }
}
