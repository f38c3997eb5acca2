//! A physical GPU, as its vendor's backend describes it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{PciAddress, PciFunction, Version};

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

    /// Whether this GPU has its vendor's means of partitioning.
    pub(crate) fn can_be_partitioned(&self) -> bool {
        self.partitioning == self.rules().partitioning()
    }

    /// The profiles of its cuts, in the backend's order.
    pub(crate) fn profiles(&self) -> Vec<&str> {
        let mut profiles: Vec<&str> = self.cuts.iter().map(|cut| cut.profile.as_str()).collect();
        profiles.dedup();
        profiles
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
