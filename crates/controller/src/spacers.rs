//! Devices that nobody can have, which keep the scheduler of 1.34 from crashing (kubernetes#133705).
//!
//! With consumable capacity on, that scheduler checks the nth device of a request against the nth device of its slice,
//! and panics if the slice is shorter. A spacer at that position fails the check, so the scheduler backs off and never
//! looks further. The request is then served from another slice, or waits.

use gpudra_model::{Features, SchedulerFault};
use k8s_openapi::{
    api::resource::v1::{CapacityRequestPolicy, Device, DeviceCapacity},
    apimachinery::pkg::api::resource::Quantity,
};

/// The API's limit on the devices of one claim.
const MAX_DEVICES_OF_A_CLAIM: usize = 32;
const PREFIX: &str = "spacer-";

pub fn is_spacer(device: &Device) -> bool {
    device.name.starts_with(PREFIX)
}

/// Lengthens the slices of one pool, as far as a request can get in them.
pub(crate) fn add_spacers(slices: &mut [&mut Vec<Device>], features: &Features) {
    let has_pooled_device =
        || slices.iter().any(|devices| devices.iter().any(|device| device.allow_multiple_allocations.is_some()));
    // In a single slice of exclusive devices, a request runs out of devices before it gets to the end.
    if !SchedulerFault::PANICS_ON_SEVERAL_SHARES.affects(features) || (slices.len() < 2 && !has_pooled_device()) {
        return;
    }
    let longest = slices.iter().map(|devices| devices.len()).max().unwrap_or(0);
    let length = MAX_DEVICES_OF_A_CLAIM.min(longest + 1);
    for (slice_index, devices) in slices.iter_mut().enumerate() {
        let Some(model) = devices.first().cloned() else { continue };
        let positions = devices.len()..length;
        devices.extend(positions.map(|position| spacer(format!("{PREFIX}{slice_index}-{position}"), &model)));
    }
}

/// It has the keys of a real device, because a selector that reads a missing key fails the whole allocation. Every claim
/// would take more than there is of one further capacity.
fn spacer(name: String, model: &Device) -> Device {
    let one_by_default = CapacityRequestPolicy { default: Some(Quantity("1".into())), ..Default::default() };
    let none_to_be_had = DeviceCapacity { value: Quantity("0".into()), request_policy: Some(one_by_default) };
    let mut capacity = model.capacity.clone().unwrap_or_default();
    capacity.insert("spacer".into(), none_to_be_had);
    Device {
        name,
        attributes: model.attributes.clone(),
        capacity: Some(capacity),
        allow_multiple_allocations: Some(true),
        ..Default::default()
    }
}
