//! Why a pod has no GPU. The checks go from the pod's spec to its containers, and the first that fails is the answer.

mod absence;
mod case;
mod channels;
mod classes;
mod dropped;
mod explanation;
mod inquiry;
mod kubelet_fault;
mod matching;
mod node_selection;
mod other_classes;
mod pending;
mod placed;
mod pools;
mod requests;
mod scheduler_faults;
mod search;
mod sickness;
#[cfg(test)]
mod tests;
mod verdict;
mod workload;

use k8s_openapi::api::resource::v1::ResourceClaim;

use self::explanation::{OrExplained, cannot_tell};
pub use self::{
    case::Case,
    explanation::{Cause, Explanation},
    inquiry::Inquiry,
    workload::{Family, Workload},
};

impl Inquiry<'_> {
    pub fn explain(&self) -> Explanation {
        match self.check() {
            Ok(explanation) | Err(explanation) => explanation,
        }
    }

    fn check(&self) -> OrExplained<Explanation> {
        let case = self.case;
        if let Some(explanation) = placed::refused_by_the_hook(case) {
            return Ok(explanation);
        }
        let claims = claims_of(case)?;
        if let Some(node) = case.node() {
            return Ok(placed::explain(self, node, &claims));
        }
        requests::check_limits(case, &claims)?;
        if let Some(explanation) = verdict::before_any_device(case) {
            return Ok(explanation);
        }
        if !self.sees_devices {
            return Ok(verdict::without_devices(case));
        }
        let unallocated = requests::unallocated(case, &claims)?;
        if let Some(explanation) = channels::out_of_reach(case, self.snapshot, &claims, &unallocated) {
            return Ok(explanation);
        }
        pending::explain(case, self.snapshot, &unallocated, self.version)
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
        let failure = case.last_event("FailedResourceClaimCreation");
        if let Some(explanation) = failure.and_then(verdict::exceeded_quota) {
            return Err(explanation);
        }
        let known = match failure {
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
