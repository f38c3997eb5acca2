use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use gpudra_model::{PciAddress, Usage, Version};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::nvml::{ComputeMode, Fabric, Profile, Result};

/// The first line that a worker gets.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Briefing {
    /// The device nodes of the GPUs that it must not open.
    pub(crate) hidden_nodes: Vec<PathBuf>,
    /// What an earlier worker last read, for the queries that fail from now on.
    pub(crate) known: BTreeMap<PciAddress, GpuFacts>,
}

/// Something to ask the worker, with the type of its answer.
pub(crate) trait Question: Into<Request> {
    type Answer: Serialize + DeserializeOwned;
}

macro_rules! questions {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* } -> $answer:ty;)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum Request {
            $($name($name),)*
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
            pub(crate) struct $name { $(pub(crate) $field: $type),* }

            impl Question for $name {
                type Answer = $answer;
            }

            impl From<$name> for Request {
                fn from(question: $name) -> Self {
                    Self::$name(question)
                }
            }
        )*
    };
}

questions! {
    /// Ask it once the worker has said `Loaded`.
    Start {} -> SystemFacts;
    /// For machines whose PCI bus is hidden.
    Locate { index: u32 } -> Location;
    /// Also starts the watch for the GPU's XIDs.
    Inspect { gpu: PciAddress } -> GpuFacts;
    IsComputing { gpu: PciAddress } -> bool;
    Measure { gpu: PciAddress } -> Usage;
    Change { gpu: PciAddress, change: GpuChange } -> ();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum GpuChange {
    Mig(bool),
    Exclusive(bool),
    Create { profile_id: u32, start: u32 },
    Destroy { profile_id: u32, start: u32 },
}

/// From the worker.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// NVML's init has ended, well or badly.
    Loaded,
    Reply {
        id: u64,
        answer: Result<serde_json::Value>,
    },
    Xid {
        gpu: PciAddress,
        xid: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SystemFacts {
    pub(crate) driver_version: Option<String>,
    pub(crate) cuda_version: Option<Version>,
    pub(crate) gpu_count: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Location {
    pub(crate) address: PciAddress,
    pub(crate) device_id: u16,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct GpuFacts {
    pub(crate) uuid: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) minor: Option<u32>,
    pub(crate) memory: Option<u64>,
    pub(crate) architecture: Option<u32>,
    pub(crate) brand: Option<u32>,
    pub(crate) addressing_mode: Option<u32>,
    pub(crate) compute_capability: Option<Version>,
    pub(crate) cuda_cores: Option<u32>,
    pub(crate) is_vgpu: bool,
    pub(crate) is_persistent: Option<bool>,
    pub(crate) compute_mode: Option<ComputeMode>,
    pub(crate) nvlinks: BTreeSet<NvlinkEnd>,
    /// `None` on a GPU without MIG.
    pub(crate) mig_enabled: Option<bool>,
    pub(crate) max_mig_devices: Option<u32>,
    pub(crate) mig_devices: Vec<MigFacts>,
    /// Each with the starts of its instances.
    pub(crate) mig_profiles: Vec<(Profile, Vec<u32>)>,
    pub(crate) health: HealthFacts,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HealthFacts {
    pub(crate) uncorrected_errors: Option<u64>,
    pub(crate) remap_pending: bool,
    pub(crate) retirement_pending: bool,
    pub(crate) remap_failed: bool,
    pub(crate) recovery_action: u32,
    pub(crate) fabric: Fabric,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum NvlinkEnd {
    /// All of a machine's NVSwitches, which form one fabric.
    Switch,
    Gpu(PciAddress),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MigFacts {
    pub(crate) gpu_instance: u32,
    pub(crate) compute_instance: u32,
    pub(crate) start: Option<u32>,
    pub(crate) uuid: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) memory: Option<u64>,
    pub(crate) multiprocessors: Option<u32>,
}
