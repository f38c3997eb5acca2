//! A pod that has a node.

use gpudra_controller::results_of;
use gpudra_model::{Pool, some_of};
use k8s_openapi::api::{
    core::v1::{ContainerStateWaiting, PodStatus},
    resource::v1::{DeviceRequestAllocationResult, ResourceClaim},
};

use super::{
    absence,
    case::Case,
    explanation::{Cause, DESCRIBE, Explanation, asks_for_none, cannot_tell},
    requests,
};
use crate::snapshot::Snapshot;

/// What the kubelet says when its call reached no driver. Its Events have no field for that.
const UNREACHED: [&str; 4] = ["is not registered", "not found in the list", "code = Unavailable", "connection refused"];

pub(super) fn explain(case: &Case, snapshot: &Snapshot, node: &str, claims: &[&ResourceClaim]) -> Explanation {
    if let Some(claim) = claims.iter().find(|claim| results_of(claim).next().is_none()) {
        let name = claim.metadata.name.as_deref().unwrap_or_default();
        let message = format!("The pod was put on {node} without the scheduler, so its claim {name} is not allocated");
        return Cause::PrepareFailed.says(message, "Use a nodeSelector in place of spec.nodeName");
    }
    let results = claims.iter().flat_map(|claim| results_of(claim));
    let (gpus, other_devices): (Vec<_>, Vec<_>) = results.partition(|it| Pool::of_driver(&it.driver).is_some());
    if gpus.is_empty() {
        return match requests::gpu_limits(case).first() {
            Some((resource, _)) => {
                cannot_tell(format!("its {resource} comes from a device plugin on {node}"), DESCRIBE)
            }
            None => asks_for_none(),
        };
    }

    let status = case.pod.status.clone().unwrap_or_default();
    // The kubelet prepares claims before it makes the sandbox, so a sandbox shows that a later prepare has passed.
    if !has_sandbox(&status)
        && let Some(event) = case.last_event("FailedPrepareDynamicResources")
    {
        return failed_prepare(snapshot, node, event, &other_devices);
    }
    if let Some(message) = waits(&status).filter_map(|wait| wait.message.as_ref()).find(|it| it.contains("CDI")) {
        let message = format!("The container runtime on {node} does not find what was prepared: {message}");
        return Cause::PrepareFailed.says(message, "Run `gpudra doctor` in that node's gpudra pod");
    }

    let gpus = some_of(gpus.iter().map(|result| &result.device));
    let is_named = case.containers().any(|it| it.resources.as_ref().is_some_and(|it| it.claims.is_some()));
    if !is_named && status.extended_resource_claim_status.is_none() {
        let message = format!("The pod holds {gpus}, and none of its containers asks for it");
        return Cause::NoGpuRequested.says(message, "Name the claim in a container's resources.claims");
    }
    if case.phase() == Some("Running") {
        return Cause::HasGpu.says(format!("The pod runs on {node} with {gpus}"), "");
    }
    let state = waits(&status).find_map(|wait| wait.reason.as_deref()).unwrap_or("Pending");
    cannot_tell(format!("it has been given {gpus} on {node}, and is in {state} with no error about that"), DESCRIBE)
}

/// `event` is the kubelet's message.
fn failed_prepare(
    snapshot: &Snapshot,
    node: &str,
    event: &str,
    other_devices: &[&DeviceRequestAllocationResult],
) -> Explanation {
    let reached_no_driver = UNREACHED.iter().any(|words| event.contains(words));
    let is_about_another_driver = other_devices.iter().any(|other| event.contains(&other.driver));
    if reached_no_driver && !is_about_another_driver {
        return absence::driver_unreachable(snapshot, node);
    }
    let from_claim_name = event.split_once("for ResourceClaim ").map(|(_, rest)| rest);
    let cause = from_claim_name.and_then(|rest| rest.split_once(": ")).map_or(event, |(_, cause)| cause);
    Cause::PrepareFailed.says(format!("The prepare on {node} failed: {cause}"), "")
}

fn has_sandbox(status: &PodStatus) -> bool {
    let mut conditions = status.conditions.iter().flatten();
    conditions.any(|condition| condition.type_ == "PodReadyToStartContainers" && condition.status == "True")
}

/// What each container that has not started waits for.
fn waits(status: &PodStatus) -> impl Iterator<Item = &ContainerStateWaiting> {
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref())
}
