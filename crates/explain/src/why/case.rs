//! The pod that `gpudra why` is asked about.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{
    core::v1::{Container, Event, Node, Pod, PodResourceClaim, PodResourceClaimStatus},
    resource::v1::{DeviceClass, ResourceClaim},
};

/// One pod, with what it refers to.
pub struct Case {
    pub pod: Pod,
    pub events: Vec<Event>,
    /// Those of the pod's claims that exist, by name.
    pub claims: BTreeMap<String, ResourceClaim>,
    /// Those of its templates that exist.
    pub templates: BTreeSet<String>,
    pub classes: Vec<DeviceClass>,
    /// `None` where the user may not see them.
    pub nodes: Option<Vec<Node>>,
}

impl Case {
    /// The names of the claims and of the templates that `pod` refers to.
    pub fn references(pod: &Pod) -> (Vec<&String>, Vec<&String>) {
        let named = claims_in_spec(pod).flat_map(|claim| &claim.resource_claim_name);
        let from_templates = claims_from_templates(pod).flat_map(|claim| &claim.resource_claim_name);
        let from_limits = pod.status.iter().flat_map(|status| &status.extended_resource_claim_status);
        let claims = named.chain(from_templates).chain(from_limits.map(|status| &status.resource_claim_name));
        let templates = claims_in_spec(pod).flat_map(|claim| &claim.resource_claim_template_name);
        (claims.collect(), templates.collect())
    }

    /// The templates from which no claim has been made for the pod yet.
    pub(super) fn unused_templates(&self) -> Vec<&String> {
        let is_made = |claim: &PodResourceClaim| claims_from_templates(&self.pod).any(|made| made.name == claim.name);
        let unmade = claims_in_spec(&self.pod).filter(|claim| !is_made(claim));
        unmade.flat_map(|claim| &claim.resource_claim_template_name).collect()
    }

    pub(super) fn node(&self) -> Option<&str> {
        self.pod.spec.as_ref()?.node_name.as_deref()
    }

    pub(super) fn containers(&self) -> impl Iterator<Item = &Container> {
        self.pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()))
    }

    pub(super) fn phase(&self) -> Option<&str> {
        self.pod.status.as_ref()?.phase.as_deref()
    }

    /// What the scheduler has said of the pod, if it has not placed it.
    pub(super) fn verdict(&self) -> Option<&str> {
        let mut conditions = self.pod.status.as_ref()?.conditions.iter().flatten();
        conditions.find(|condition| condition.type_ == "PodScheduled")?.message.as_deref()
    }

    pub(super) fn last_event(&self, reason: &str) -> Option<&str> {
        let events = self.events.iter().filter(|event| event.reason.as_deref() == Some(reason));
        events.max_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0))?.message.as_deref()
    }
}

fn claims_in_spec(pod: &Pod) -> impl Iterator<Item = &PodResourceClaim> {
    pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten())
}

fn claims_from_templates(pod: &Pod) -> impl Iterator<Item = &PodResourceClaimStatus> {
    pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten())
}
