//! A pod whose devices are free, and which a known fault of the scheduler keeps waiting.

use gpudra_model::{Features, SchedulerFault, Version};

use super::{
    explanation::{Cause, Explanation},
    search::{Candidates, Request, Rules, Search},
};

/// A fault that follows from the slices and the claims alone.
pub(super) fn certain(search: &Search) -> Option<Explanation> {
    if search.fits(Rules::CountersForAdmin) == Some(false) {
        let message =
            format!("Admin access takes nothing away, but the scheduler {}", SchedulerFault::CHARGES_ADMIN_ACCESS);
        return Some(Cause::AllTaken.says(message, "Use the class admin.gpudra.dev, whose devices have no counters"));
    }
    if search.fits(Rules::Spacers) == Some(false) {
        let fault = SchedulerFault::PANICS_ON_SEVERAL_SHARES;
        let message = format!("The devices are free, but the scheduler {fault}, so gpudra's slices stop it short");
        let cure =
            "Make one request for each device, set `equalShares: true` in the policy, or upgrade to Kubernetes 1.35";
        return Some(Cause::TooFewDevices.says(message, cure));
    }
    None
}

/// A fault that depends on the order in which the scheduler happened to try the devices.
pub(super) fn likely(requests: &[Request], version: Option<Version>) -> Option<Explanation> {
    let constrains_counted_devices = |candidates: &Candidates| {
        !candidates.alternative.constraints.is_empty()
            && candidates.devices.iter().any(|device| device.spec.consumes_counters.is_some())
    };
    if !requests.iter().flatten().any(constrains_counted_devices) {
        return None;
    }
    let cluster = Features { version: version?, counters: true, ..Features::default() };
    let fault = SchedulerFault::KEEPS_REJECTED_COUNTERS.on(&cluster)?;
    let cure = "Drop the constraint, use a fixed layout, or upgrade Kubernetes";
    Some(Cause::ConstraintNotMet.says(format!("Free devices meet its constraint, but {fault}"), cure))
}
