//! Why a pod has no GPU. The chain is walked from the pod's spec to its containers, up to the first broken link.

mod absence;
mod fit;
mod matching;
mod placed;
mod placement;
mod requests;

use std::collections::{BTreeMap, BTreeSet};

use gpudra_model::plain_text;
use k8s_openapi::api::{
    core::v1::{Container, Event, Node, Pod},
    resource::v1::{DeviceClass, ResourceClaim},
};
use serde::Serialize;

use crate::{Snapshot, reports::node_of};

/// The advice where the cluster knows more than gpudra.
const DESCRIBE: &str = "Read `kubectl describe pod`";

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Cause {
    HasGpu,
    NoGpuRequested,
    NoSuchTemplate,
    NoSuchClaim,
    NoSuchClass,
    SelectorMatchesNothing,
    MissingAttribute,
    TooFewDevices,
    AllTaken,
    Tainted,
    ConstraintNotMet,
    FeatureGateOff,
    DriverNotReady,
    PrepareFailed,
    CannotTell,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub cause: Cause,
    pub message: String,
    pub cure: String,
}

/// The walk ends with the first explanation.
type Walk<T> = Result<T, Explanation>;

impl Cause {
    fn says(self, message: impl AsRef<str>, cure: impl AsRef<str>) -> Explanation {
        let sentence = |text: &str| {
            if text.is_empty() { String::new() } else { format!("{}.", plain_text(text).trim_end_matches(['.', ' '])) }
        };
        Explanation { cause: self, message: sentence(message.as_ref()), cure: sentence(cure.as_ref()) }
    }
}

pub fn why(case: &Case, snapshot: &Snapshot) -> Explanation {
    let walk = || match node_of(&case.pod) {
        Some(node) => Ok(placed::explain(case, snapshot, node, &case.pods_claims()?)),
        None => placement::explain(case, snapshot, &requests::of(case, &case.pods_claims()?)?),
    };
    walk().unwrap_or_else(|explanation| explanation)
}

impl Case {
    /// The names of the claims and of the templates that `pod` refers to.
    pub fn references(pod: &Pod) -> (Vec<&String>, Vec<&String>) {
        let in_spec = || pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten());
        let made = pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
        let for_limits = pod.status.iter().flat_map(|status| &status.extended_resource_claim_status);
        let claims = in_spec()
            .flat_map(|claim| &claim.resource_claim_name)
            .chain(made.flat_map(|claim| &claim.resource_claim_name));
        let claims = claims.chain(for_limits.map(|status| &status.resource_claim_name)).collect();
        (claims, in_spec().flat_map(|claim| &claim.resource_claim_template_name).collect())
    }

    fn pods_claims(&self) -> Walk<Vec<&ResourceClaim>> {
        let namespace = self.pod.metadata.namespace.as_deref().unwrap_or_default();
        let made = || self.pod.status.iter().flat_map(|status| status.resource_claim_statuses.iter().flatten());
        let wanted = self.pod.spec.iter().flat_map(|spec| spec.resource_claims.iter().flatten());
        let mut unmade = wanted
            .filter(|claim| made().all(|made| made.name != claim.name))
            .flat_map(|claim| &claim.resource_claim_template_name);
        if let Some(template) = unmade.clone().find(|template| !self.templates.contains(*template)) {
            let message = format!("The ResourceClaimTemplate {template} does not exist in namespace {namespace}");
            return Err(Cause::NoSuchTemplate.says(message, "Create it there, or correct its name in the pod"));
        }
        if let Some(template) = unmade.next() {
            let event =
                self.last_event("FailedResourceClaimCreation").map_or_else(String::new, |event| format!(": {event}"));
            return Err(cannot_tell(
                format!("no claim has been made from {template} yet{event}"),
                "Ask again in a moment",
            ));
        }
        let find = |name: &String| {
            let message = format!("The ResourceClaim {name} does not exist in namespace {namespace}");
            self.claims
                .get(name)
                .ok_or_else(|| Cause::NoSuchClaim.says(message, "Create it there, or correct its name in the pod"))
        };
        if let Some(phase @ ("Succeeded" | "Failed")) = self.phase() {
            return Err(Cause::NoGpuRequested
                .says(format!("The pod has ended ({phase}), and with it its claim to any GPU"), ""));
        }
        Self::references(&self.pod).0.into_iter().map(find).collect()
    }

    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()))
    }

    fn phase(&self) -> Option<&str> {
        self.pod.status.as_ref()?.phase.as_deref()
    }

    fn last_event(&self, reason: &str) -> Option<&str> {
        let events = self.events.iter().filter(|event| event.reason.as_deref() == Some(reason));
        events.max_by_key(|event| event.last_timestamp.as_ref().map(|time| time.0))?.message.as_deref()
    }
}

fn cannot_tell(what_is_known: impl AsRef<str>, advice: &str) -> Explanation {
    Cause::CannotTell.says(format!("gpudra cannot tell why: {}", what_is_known.as_ref()), advice)
}

fn asks_for_none() -> Explanation {
    Cause::NoGpuRequested
        .says("The pod asks for no GPU", "Name a claim in its resourceClaims, and in a container's resources.claims")
}
