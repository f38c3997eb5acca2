//! Everything that is known when `gpudra why` is asked about one pod.

use gpudra_model::Version;
use k8s_openapi::api::{
    core::v1::Pod,
    resource::v1::{ResourceClaim, ResourceClaimTemplate},
};
use kube::ResourceExt;

use super::case::Case;
use crate::snapshot::Snapshot;

#[non_exhaustive]
pub struct Inquiry<'a> {
    pub case: &'a Case,
    pub snapshot: &'a Snapshot,
    /// With the version of Kubernetes, faults that only some schedulers have can be named too.
    pub version: Option<Version>,
    /// Those of the pod's templates that exist.
    pub templates: Vec<ResourceClaimTemplate>,
    /// False if the user may not list slices or classes, so that their absence here means nothing.
    pub sees_devices: bool,
    /// The pods of its namespace. They are needed only if it shares a claim.
    pub neighbours: Vec<Pod>,
}

impl<'a> Inquiry<'a> {
    pub fn new(case: &'a Case, snapshot: &'a Snapshot) -> Self {
        Self { case, snapshot, version: None, templates: Vec::new(), sees_devices: true, neighbours: Vec::new() }
    }

    /// The neighbours that `claim` is reserved for.
    pub(super) fn users_of(&self, claim: &ResourceClaim) -> impl Iterator<Item = &Pod> {
        let users = claim.status.as_ref().and_then(|status| status.reserved_for.as_deref()).unwrap_or_default();
        self.neighbours.iter().filter(|pod| users.iter().any(|user| user.name == pod.name_any()))
    }
}
