//! The objects that every explanation starts from.

use k8s_openapi::api::{
    core::v1::{Event, Pod},
    resource::v1::{ResourceClaim, ResourceSlice},
};

/// The cluster at one moment.
pub struct Snapshot {
    pub slices: Vec<ResourceSlice>,
    /// Of all namespaces. The error is a sentence for the user, which says why they could not be listed.
    pub claims: Result<Vec<ResourceClaim>, String>,
    /// gpudra's Events about Nodes.
    pub events: Vec<Event>,
    /// gpudra's own pods, where the user may see them.
    pub drivers: Option<Vec<Pod>>,
}
