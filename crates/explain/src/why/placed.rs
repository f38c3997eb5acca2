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
    channels, dropped,
    explanation::{Cause, DESCRIBE, Explanation, asks_for_none, cannot_tell},
    inquiry::Inquiry,
    kubelet_fault, requests, sickness,
};

/// What the kubelet says when its call reached no driver. Its Events have no field for that.
const UNREACHED: [&str; 4] = ["is not registered", "not found in the list", "code = Unavailable", "connection refused"];

/// How the memory hook's message starts. The runtime quotes it in the middle of its own.
const HOOK_REFUSAL: &str = "gpudra cannot limit";
/// Why a container waits, where that has nothing to do with its devices.
const OTHER_WAITS: [&str; 5] =
    ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError"];

/// A container that did not start because its memory could not be limited. Its pod may have ended for that.
pub(super) fn refused_by_the_hook(case: &Case) -> Option<Explanation> {
    let status = case.pod.status.as_ref()?;
    for container in status.init_container_statuses.iter().chain(&status.container_statuses).flatten() {
        let Some(state) = container.state.as_ref().filter(|state| state.running.is_none()) else { continue };
        let last_end = state.terminated.as_ref().or_else(|| container.last_state.as_ref()?.terminated.as_ref());
        let failed_start = last_end.filter(|end| end.reason.as_deref() == Some("StartError"));
        let of_wait = state.waiting.iter().flat_map(|wait| &wait.message);
        for message in failed_start.iter().flat_map(|end| &end.message).chain(of_wait) {
            if let Some(refusal) = message.find(HOOK_REFUSAL).and_then(|start| message[start..].lines().next()) {
                let refusal = refusal.trim_end_matches(": unknown");
                return Some(
                    Cause::PrepareFailed.says(format!("Container {} did not start: {refusal}", container.name), ""),
                );
            }
        }
    }
    None
}

pub(super) fn explain(inquiry: &Inquiry, node: &str, claims: &[&ResourceClaim]) -> Explanation {
    let case = inquiry.case;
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
        return failed_prepare(inquiry, node, event, &other_devices);
    }
    if let Some(message) = waits(&status).filter_map(|wait| wait.message.as_ref()).find(|it| it.contains("CDI")) {
        let message = format!("The container runtime on {node} does not find what was prepared: {message}");
        return Cause::PrepareFailed.says(message, "Run `gpudra doctor` in that node's gpudra pod");
    }

    let trouble = sickness::explain(inquiry, node, &gpus)
        .or_else(|| kubelet_fault::explain(inquiry, node))
        .or_else(|| channels::useless(inquiry, claims));
    if let Some(explanation) = trouble {
        return explanation;
    }
    let gpus = some_of(gpus.iter().map(|result| &result.device));
    let is_named = case.containers().any(|it| it.resources.as_ref().is_some_and(|it| it.claims.is_some()));
    if !is_named && status.extended_resource_claim_status.is_none() {
        let message = format!("The pod holds {gpus}, and none of its containers asks for it");
        return Cause::NoGpuRequested.says(message, "Name the claim in a container's resources.claims");
    }
    let dropped = dropped::capacity_requests(claims, &inquiry.templates);
    if !dropped.is_empty() {
        let message = format!(
            "The pod has {gpus} on {node}, whatever its size: the API server has dropped its request for {}, because the \
             feature gate DRAConsumableCapacity was off",
            some_of(dropped)
        );
        let cure = "Select devices by their capacity instead, or have that gate turned on and create the claim again";
        return Cause::FeatureGateOff.says(message, cure);
    }
    if let Some(reason) = waits(&status).filter_map(|wait| wait.reason.as_deref()).find(|it| OTHER_WAITS.contains(it)) {
        return Cause::NotAboutGpus
            .says(format!("The pod has {gpus} on {node}, and a container is in {reason}"), DESCRIBE);
    }
    if case.phase() == Some("Running") {
        return Cause::HasGpu.says(format!("The pod runs on {node} with {gpus}"), "");
    }
    let state = waits(&status).find_map(|wait| wait.reason.as_deref()).unwrap_or("Pending");
    cannot_tell(format!("it has been given {gpus} on {node}, and is in {state} with no error about that"), DESCRIBE)
}

/// `event` is the kubelet's message.
fn failed_prepare(
    inquiry: &Inquiry,
    node: &str,
    event: &str,
    other_devices: &[&DeviceRequestAllocationResult],
) -> Explanation {
    let reached_no_driver = UNREACHED.iter().any(|words| event.contains(words));
    let is_about_another_driver = other_devices.iter().any(|other| event.contains(&other.driver));
    if reached_no_driver && !is_about_another_driver {
        return match inquiry.sees_devices {
            true => absence::driver_unreachable(inquiry.snapshot, node),
            false => absence::unreachable_for_no_known_reason(node),
        };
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
