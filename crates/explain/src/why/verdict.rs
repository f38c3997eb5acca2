//! What the scheduler and the controllers have said of a pod. Only their messages tell it.

use gpudra_model::SchedulerFault;

use super::{
    case::Case,
    explanation::{Cause, Explanation, cannot_tell},
    requests::gpu_limits,
};

const NO_DEVICE: &str = "cannot allocate all claims";
const MISCOUNTED_ALLOCATIONS: &str = "is smaller than number of claim";

/// `refusal` is a message that may quote the API server's refusal to create something.
pub(super) fn exceeded_quota(refusal: &str) -> Option<Explanation> {
    let (_, details) = refusal.split_once("exceeded quota: ")?;
    let (name, amounts) = details.split_once(", ").unwrap_or((details, ""));
    let message = format!("The namespace's ResourceQuota {name} has no room for it ({amounts})");
    Some(Cause::QuotaExceeded.says(message, "End a pod that counts against it, or ask your administrator to raise it"))
}

/// A cause that needs no look at the devices. The scheduler makes the claim for a resource limit, and so meets its quota.
pub(super) fn before_any_device(case: &Case) -> Option<Explanation> {
    let gates = case.pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten());
    if let Some(gate) = gates.map(|gate| &gate.name).next() {
        let message = format!("The pod waits at the scheduling gate {gate}");
        return Some(Cause::NotAboutGpus.says(message, "Ask whoever has set that gate, such as a queue"));
    }
    let verdict = case.verdict()?;
    if verdict.contains(MISCOUNTED_ALLOCATIONS) {
        let message = format!("The scheduler {}", SchedulerFault::FAILS_ON_A_SHARED_CHANNEL);
        return Some(Cause::SchedulerFault.says(message, "Upgrade Kubernetes to 1.35.6, 1.36.2 or later"));
    }
    exceeded_quota(verdict)
}

pub(super) fn is_refused_for_its_claims(case: &Case) -> bool {
    case.verdict().is_some_and(|verdict| verdict.contains(NO_DEVICE))
}

/// If the scheduler has ruled out any node for something other than devices.
pub(super) fn other_cause(case: &Case, finding: &str) -> Option<Explanation> {
    let verdict = without_preemption(case.verdict()?);
    let (_, reasons) = verdict.split_once("nodes are available: ")?;
    let limits = gpu_limits(case);
    let is_about_devices = |reason: &str| {
        let names_a_limit = limits.iter().any(|(resource, _)| reason.contains(resource));
        names_a_limit || ["claim", "device"].iter().any(|word| reason.to_lowercase().contains(word))
    };
    // Each reason starts with the number of nodes. A volume's claim is no device.
    let mut reasons = reasons.split(", ").filter(|reason| reason.starts_with(|c: char| c.is_ascii_digit()));
    let has_other = verdict.contains("PersistentVolumeClaim")
        || reasons.any(|reason| !is_about_devices(reason.split(". ").next().unwrap_or(reason)));
    has_other.then(|| Cause::NotAboutGpus.says(finding, what_it_says(case)))
}

/// For a user who may not see the cluster's devices or classes.
pub(super) fn without_devices(case: &Case) -> Explanation {
    const MORE: &str = "With the ClusterRole gpudra-viewer, gpudra can tell you more";
    let verdict = without_preemption(case.verdict().unwrap_or_default());
    if let Some((_, rest)) = verdict.split_once("device class ")
        && let Some((class, _)) = rest.split_once(" does not exist")
    {
        let cure = "Ask your administrator which classes there are";
        return Cause::NoSuchClass.says(format!("The DeviceClass {class} does not exist"), cure);
    }
    if is_refused_for_its_claims(case) {
        let message =
            "The scheduler finds no free device that matches: others have them, they are sick, or there are none";
        return Cause::NoFreeDevice.says(message, format!("{MORE}. {}", what_it_says(case)));
    }
    other_cause(case, "The pod does not wait for a GPU")
        .unwrap_or_else(|| quote_scheduler(case, &format!("you may not see the cluster's devices. {MORE}")))
}

/// For a pod whose cause gpudra has not found. `finding` is what it does know.
pub(super) fn quote_scheduler(case: &Case, finding: &str) -> Explanation {
    cannot_tell(finding, &what_it_says(case))
}

pub(super) fn what_it_says(case: &Case) -> String {
    match case.verdict() {
        Some(verdict) => format!("The scheduler says: {}", without_preemption(verdict)),
        None => "The scheduler has not looked at it yet".into(),
    }
}

fn without_preemption(message: &str) -> &str {
    message.split_once(" preemption:").map_or(message, |(verdict, _)| verdict).trim_end_matches(',')
}
