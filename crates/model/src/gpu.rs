use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{ParseError, PciAddress, PciFunction, Version, text::serde_as_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vendor {
    Nvidia,
    Amd,
    Intel,
}

impl Vendor {
    pub const ALL: [Self; 3] = [Self::Nvidia, Self::Amd, Self::Intel];

    pub fn pci_vendor(self) -> u16 {
        match self {
            Self::Nvidia => 0x10de,
            Self::Amd => 0x1002,
            Self::Intel => 0x8086,
        }
    }

    /// The vendor whose device plugin counts GPUs, or parts of them, as this resource. NVIDIA's NICs share its domain.
    pub fn of_resource(name: &str) -> Option<Self> {
        match name.split_once('/')? {
            ("nvidia.com", kind) if kind.starts_with("gpu") || kind.starts_with("mig-") => Some(Self::Nvidia),
            ("amd.com", kind) if kind.starts_with("gpu") || kind.contains("px_nps") => Some(Self::Amd),
            ("gpu.intel.com", "i915" | "xe") => Some(Self::Intel),
            _ => None,
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "nvidia",
            Self::Amd => "amd",
            Self::Intel => "intel",
        })
    }
}

impl FromStr for Vendor {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let vendor = Self::ALL.into_iter().find(|vendor| text.eq_ignore_ascii_case(&vendor.to_string()));
        vendor.ok_or_else(|| ParseError::new(text, "nvidia, amd or intel"))
    }
}

serde_as_text!(Vendor);

/// Amounts of what partitions compete for, by name.
pub type Counters = BTreeMap<String, u64>;

/// A physical GPU that its driver can use. `None` is a fact that the machine did not give.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub pci: PciFunction,
    pub handle: Handle,
    pub product_name: Option<String>,
    pub arch: Option<String>,
    pub uuid: Option<String>,
    pub driver_version: Option<Version>,
    pub cuda_version: Option<Version>,
    pub compute_capability: Option<Version>,
    pub integrated: bool,
    /// Equal on GPUs that NVLink or XGMI joins.
    pub link_group: Option<String>,
    /// Of the whole GPU, also while it is partitioned.
    pub memory: Option<u64>,
    pub compute_units: Option<u32>,
    pub partitioning: Partitioning,
    pub max_partitions: u32,
    /// `None` while it is whole.
    pub partitions: Option<Vec<Partition>>,
    /// The partitions that it could have. A set of them fits if together they use no more than `counters`.
    pub cuts: Vec<Cut>,
    pub counters: Counters,
    /// Whether going from whole to partitioned, or back, takes a GPU reset.
    pub switch_needs_reset: bool,
    #[serde(default)]
    pub details: Details,
}

/// What only a vendor's dialect and labels show.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// As the vendor writes it: `580.65.06`.
    pub driver_version: Option<String>,
    pub brand: Option<String>,
    pub addressing_mode: Option<String>,
    pub simds_per_unit: Option<u32>,
    /// `nps1`
    pub memory_mode: Option<String>,
}

impl Gpu {
    /// A GPU of which nothing is known yet beyond its place on the bus.
    pub fn new(pci: PciFunction, handle: Handle) -> Self {
        Self {
            pci,
            handle,
            product_name: None,
            arch: None,
            uuid: None,
            driver_version: None,
            cuda_version: None,
            compute_capability: None,
            integrated: false,
            link_group: None,
            memory: None,
            compute_units: None,
            partitioning: Partitioning::None,
            max_partitions: 0,
            partitions: None,
            cuts: Vec::new(),
            counters: Counters::new(),
            switch_needs_reset: false,
            details: Details::default(),
        }
    }

    pub fn partition(&self, label: &str) -> Option<&Partition> {
        self.partitions.iter().flatten().find(|partition| partition.label == label)
    }

    pub fn cut(&self, label: &str) -> Option<&Cut> {
        self.cuts.iter().find(|cut| cut.label == label)
    }

    /// What is left of the counters beside `cuts`, or `None` if those do not fit together.
    pub fn room_beside<'a>(&self, cuts: impl IntoIterator<Item = &'a Cut>) -> Option<Counters> {
        let mut room = self.counters.clone();
        for (name, amount) in cuts.into_iter().flat_map(|cut| &cut.uses) {
            let left = room.get_mut(name)?;
            *left = left.checked_sub(*amount)?;
        }
        Some(room)
    }

    /// The counters that can be left unpublished, because another always runs out first.
    pub(crate) fn implied_counters(&self) -> Vec<&String> {
        let mut implied = Vec::new();
        for (name, limit) in self.counters.iter().rev() {
            let runs_out_first = |(other, its_limit): &(&String, &u64)| {
                let used = |cut: &Cut, counter| u128::from(cut.uses.get(counter).copied().unwrap_or(0));
                self.cuts
                    .iter()
                    .all(|cut| used(cut, name) * u128::from(**its_limit) <= used(cut, *other) * u128::from(*limit))
            };
            if self
                .counters
                .iter()
                .filter(|(other, _)| *other != name && !implied.contains(other))
                .any(|other| runs_out_first(&other))
            {
                implied.push(name);
            }
        }
        implied
    }

    /// The cuts, smallest first, and of one size those first that rule out the fewest larger ones.
    ///
    /// The scheduler pays for each device that it passes over. So cuts that only add an engine to another, as
    /// `1g.10gb+me` does, come just before the largest.
    pub(crate) fn cuts_for_first_fit(&self) -> Vec<&Cut> {
        let size = |cut: &Cut| (cut.compute_units, cut.memory, cut.uses.len());
        let blocks = |cut: &Cut| {
            self.cuts.iter().filter(|other| size(other) > size(cut) && self.room_beside([cut, other]).is_none()).count()
        };
        let is_variant = |cut: &Cut| {
            let is_alike = |other: &&Cut| (other.compute_units, other.memory) == (cut.compute_units, cut.memory);
            self.cuts.iter().filter(is_alike).any(|other| size(other) < size(cut))
        };
        let (mut cuts, largest) = (Vec::from_iter(&self.cuts), self.cuts.iter().map(size).max());
        cuts.sort_by_cached_key(|cut| (Some(size(cut)) == largest, is_variant(cut), size(cut), blocks(cut)));
        cuts
    }
}

/// How a GPU can be cut up, whether or not it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Partitioning {
    None,
    Mig,
    Compute,
    Sriov,
}

impl fmt::Display for Partitioning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Mig => "mig",
            Self::Compute => "compute",
            Self::Sriov => "sriov",
        })
    }
}

/// A partition that a GPU could have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cut {
    /// The label of the partition that it gives.
    pub label: String,
    pub profile: String,
    pub memory: Option<u64>,
    pub compute_units: Option<u32>,
    /// It uses up at least one counter, which is what keeps shares of the whole GPU out.
    pub uses: Counters,
    /// Whether the hardware has it now, usable or not.
    pub exists: bool,
    #[serde(default)]
    pub engines: Engines,
}

/// What a MIG profile has beside its multiprocessors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Engines {
    pub copy: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg: u32,
    pub optical_flow: u32,
}

/// A partition that a GPU has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// Tells it from its siblings, as in `1g.10gb-3`. It ends the device's name.
    pub label: String,
    pub profile: Option<String>,
    pub uuid: Option<String>,
    /// Set where the partition is a PCI function of its own.
    pub address: Option<PciAddress>,
    pub memory: Option<u64>,
    pub compute_units: Option<u32>,
    pub handle: Handle,
}

/// The numbers by which the kernel knows a device. They hold for one boot at most, so no claim stores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Handle {
    Nvidia { minor: Option<u32> },
    Mig { minor: Option<u32>, gpu_instance: u32, compute_instance: u32 },
    Drm { render_minor: Option<u32>, kfd: bool },
}
