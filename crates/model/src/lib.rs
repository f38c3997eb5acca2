//! gpudra's vocabulary. Plain data and pure functions: no I/O, no async, no Kubernetes types.

mod backend;
mod claim_options;
mod cluster;
mod compute_mode;
mod deprecated;
mod device;
mod dialect;
#[cfg(test)]
mod fixtures;
mod gpu;
mod handover;
mod health;
mod hindrance;
mod inventory;
mod limits;
mod node_labels;
mod observation;
mod offer;
mod pci;
mod plan;
mod policy;
mod problem;
mod quantity;
mod setup;
mod text;
mod usage;
mod version;
mod xid;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backend::{Access, Attention, DeviceNode, Findings, Mount, SignalSink, VendorBackend};
pub use claim_options::{ClaimConfig, ClaimOptions, Interval, Sharing};
pub use cluster::{CORDON_PREFIX, Cluster, Features, RELEASE_ANNOTATION, UNCORDON_PREFIX};
pub use deprecated::{Backend, Hardware, Reading, Survey};
pub use device::{Device, Share, Taint, Value};
pub use dialect::{Dialect, Surface};
pub use gpu::{Counters, Cut, Details, Engines, Gpu, Handle, Partition, Partitioning, Vendor};
pub use handover::{Obstacle, Obstacles};
pub use health::HealthLog;
pub use inventory::{Inputs, Inventory};
pub use limits::Limits;
pub use node_labels::NODE_LABEL_PREFIXES;
pub use observation::{Answer, Observation, Signal, Symptom};
pub use pci::{PciAddress, PciFunction, PciId};
pub use plan::{Layout, Plan};
pub use policy::Policy;
pub use problem::{Problem, Reason, cause_chain};
pub use quantity::Quantity;
pub use setup::{Commitment, Setup, Step};
pub use text::{ParseError, plain_text, some_of};
pub use usage::Usage;
pub use version::Version;

/// The name under which the kubelet and the scheduler know this driver, unless it speaks a [`Dialect`].
pub const DRIVER_NAME: &str = "gpudra.dev";

/// Locks `mutex` even after a thread has panicked with it: one claim's failure must not stop every other.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
