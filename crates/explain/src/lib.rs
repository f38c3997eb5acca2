//! What `gpudra status` and `gpudra why` say, as pure functions of the cluster's objects.

mod catalog;
mod gpu_lookup;
mod reports;
mod selector;
mod snapshot;
mod status;
mod taint_rules;
mod why;

pub use self::{
    gpu_lookup::{GpuLookupError, find_gpu},
    snapshot::Snapshot,
    status::{GpuStatus, NodeStatus, Part, status},
    taint_rules::TaintRule,
    why::{Case, Cause, Explanation, why, why_on_version},
};
