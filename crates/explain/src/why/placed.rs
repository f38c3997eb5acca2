//! A pod that has a node.

use gpudra_controller::results_of;
use gpudra_model::{Dialect, some_of};
use k8s_openapi::api::{core::v1::ContainerStatus, resource::v1::ResourceClaim};

use super::{Case, Cause, DESCRIBE, Explanation, absence, asks_for_none, cannot_tell, requests};
use crate::Snapshot;

/// What the kubelet says when its call reached no driver.
const UNREACHED: [&str; 4] = ["is not registered", "not found in the list", "code = Unavailable", "connection refused"];

pub(super) fn explain(case: &Case, snapshot: &Snapshot, node: &str, claims: &[&ResourceClaim]) -> Explanation {
    if let Some(claim) = claims.iter().find(|claim| results_of(claim).next().is_none()) {
        let name = claim.metadata.name.as_deref().unwrap_or_default();
        let message = format!("The pod was put on {node} without the scheduler, so its claim {name} is not allocated");
        return Cause::PrepareFailed.says(message, "Use a nodeSelector in place of spec.nodeName");
    }
    let results = claims.iter().flat_map(|claim| results_of(claim));
    let gpus: Vec<_> =
        results.filter(|result| Dialect::of_driver(&result.driver).is_some()).map(|result| &result.device).collect();
    if gpus.is_empty() {
        return match requests::limits(case).first() {
            Some((resource, _)) => {
                cannot_tell(format!("its {resource} comes from a device plugin on {node}"), DESCRIBE)
            }
            None => asks_for_none(),
        };
    }

    let status = case.pod.status.clone().unwrap_or_default();
    let containers: Vec<_> =
        [status.init_container_statuses, status.container_statuses].into_iter().flatten().flatten().collect();
    let waiting = |container: &ContainerStatus| container.state.as_ref()?.waiting.clone();
    // The kubelet prepares claims before it makes the sandbox.
    let has_sandbox =
        status.conditions.iter().flatten().any(|is| is.type_ == "PodReadyToStartContainers" && is.status == "True");
    if let Some(event) = case.last_event("FailedPrepareDynamicResources").filter(|_| !has_sandbox) {
        let mut others = claims
            .iter()
            .flat_map(|claim| results_of(claim))
            .filter(|result| Dialect::of_driver(&result.driver).is_none());
        return match UNREACHED.iter().any(|words| event.contains(words))
            && !others.any(|other| event.contains(&other.driver))
        {
            true => absence::unreached(snapshot, node),
            false => {
                let cause = event
                    .split_once("for ResourceClaim ")
                    .and_then(|(_, rest)| rest.split_once(": "))
                    .map_or(event, |split| split.1);
                Cause::PrepareFailed.says(format!("The prepare on {node} failed: {cause}"), "")
            }
        };
    }
    if let Some(message) =
        containers.iter().filter_map(|container| waiting(container)?.message).find(|message| message.contains("CDI"))
    {
        let message = format!("The container runtime on {node} does not find what was prepared: {message}");
        return Cause::PrepareFailed.says(message, "Run `gpudra doctor` in that node's gpudra pod");
    }

    let is_used = case
        .containers()
        .any(|container| container.resources.as_ref().is_some_and(|resources| resources.claims.is_some()));
    match containers.iter().find_map(|container| waiting(container)?.reason) {
        _ if !is_used && status.extended_resource_claim_status.is_none() => Cause::NoGpuRequested.says(
            format!("The pod holds {}, and none of its containers asks for it", some_of(gpus)),
            "Name the claim in a container's resources.claims",
        ),
        _ if case.phase() == Some("Running") => {
            Cause::HasGpu.says(format!("The pod runs on {node} with {}", some_of(gpus)), "")
        }
        reason => {
            let state = reason.unwrap_or_else(|| "Pending".into());
            cannot_tell(
                format!("it has been given {} on {node}, and is in {state} with no error about that", some_of(gpus)),
                DESCRIBE,
            )
        }
    }
}
