//! What `gpudra status` and `gpudra why` say, as pure functions of the cluster's objects.

mod market;
mod reports;
mod selector;
mod status;
mod taint_rules;
mod why;

use k8s_openapi::api::{
    core::v1::{Event, Pod},
    resource::v1::{ResourceClaim, ResourceSlice},
};

pub use self::{
    status::{GpuStatus, NodeStatus, Part, status},
    taint_rules::TaintRule,
    why::{Case, Cause, Explanation, why},
};

/// The cluster at one moment.
pub struct Snapshot {
    pub slices: Vec<ResourceSlice>,
    /// Of all namespaces. The error says why the user may not see them.
    pub claims: Result<Vec<ResourceClaim>, String>,
    /// gpudra's Events about Nodes.
    pub events: Vec<Event>,
    /// gpudra's own pods, where the user may see them.
    pub drivers: Option<Vec<Pod>>,
}
