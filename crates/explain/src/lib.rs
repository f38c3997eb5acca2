//! What `gpudra status` and `gpudra why` say, as pure functions of the cluster's objects.

mod market;
mod reports;
mod selector;
mod status;
mod why;

use k8s_openapi::api::{
    core::v1::{Event, Pod},
    resource::v1::{ResourceClaim, ResourceSlice},
};

pub use self::{
    status::{GpuStatus, NodeStatus, Part, status},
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

/// The first few, and how many more there are.
fn some_of(items: impl IntoIterator<Item: AsRef<str>>) -> String {
    const SHOWN: usize = 5;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.as_ref().to_owned()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
