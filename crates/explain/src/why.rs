//! Why a pod has no GPU. The checks go from the pod's spec to its containers, and the first that fails is the answer.

mod absence;
mod case;
mod classes;
mod explanation;
mod matching;
mod node_selection;
mod pending;
mod placed;
mod pools;
mod requests;
mod scheduler_faults;
mod search;
#[cfg(test)]
mod tests;

use gpudra_model::Version;
use k8s_openapi::api::resource::v1::ResourceClaim;

use self::explanation::{OrExplained, cannot_tell};
pub use self::{
    case::Case,
    explanation::{Cause, Explanation},
};
use crate::snapshot::Snapshot;

pub fn why(case: &Case, snapshot: &Snapshot) -> Explanation {
    why_on_version(case, snapshot, None)
}

/// With the `version` of Kubernetes, it can also name the faults that only some schedulers have.
pub fn why_on_version(case: &Case, snapshot: &Snapshot, version: Option<Version>) -> Explanation {
    match explain(case, snapshot, version) {
        Ok(explanation) | Err(explanation) => explanation,
    }
}

fn explain(case: &Case, snapshot: &Snapshot, version: Option<Version>) -> OrExplained<Explanation> {
    let claims = claims_of(case)?;
    match case.node() {
        Some(node) => Ok(placed::explain(case, snapshot, node, &claims)),
        None => pending::explain(case, snapshot, &requests::unallocated(case, &claims)?, version),
    }
}

/// The pod's claims, if all of them exist and the pod still needs them.
fn claims_of(case: &Case) -> OrExplained<Vec<&ResourceClaim>> {
    let namespace = case.pod.metadata.namespace.as_deref().unwrap_or_default();
    let missing = |cause: Cause, kind: &str, name: &str| {
        let message = format!("The {kind} {name} does not exist in namespace {namespace}");
        cause.says(message, "Create it there, or correct its name in the pod")
    };

    let unused_templates = case.unused_templates();
    if let Some(template) = unused_templates.iter().find(|template| !case.templates.contains(**template)) {
        return Err(missing(Cause::NoSuchTemplate, "ResourceClaimTemplate", template));
    }
    if let Some(template) = unused_templates.first() {
        let known = match case.last_event("FailedResourceClaimCreation") {
            Some(event) => format!("no claim has been made from {template} yet: {event}"),
            None => format!("no claim has been made from {template} yet"),
        };
        return Err(cannot_tell(known, "Ask again in a moment"));
    }
    if let Some(phase @ ("Succeeded" | "Failed")) = case.phase() {
        let message = format!("The pod has ended ({phase}), and with it its claim to any GPU");
        return Err(Cause::NoGpuRequested.says(message, ""));
    }
    let (names, _) = Case::references(&case.pod);
    let find = |name: &String| case.claims.get(name).ok_or_else(|| missing(Cause::NoSuchClaim, "ResourceClaim", name));
    names.into_iter().map(find).collect()
}
