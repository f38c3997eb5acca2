//! Finds the GPU that a user means, for `cordon` and `uncordon`.

use std::collections::BTreeSet;

use gpudra_controller::{ProblemEvent, own_devices};
use gpudra_model::{CORDON_PREFIX, PciAddress};
use k8s_openapi::{
    api::{
        core::v1::Event,
        resource::v1::{Device, ResourceSlice},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GpuLookupError {
    #[error("gpudra knows no GPU on node {node}; see whether its pod there is Ready")]
    NoGpus { node: String },
    #[error("node {node} has no GPU {text:?}; it has {}", known.join(", "))]
    NoSuchGpu { node: String, text: String, known: Vec<String> },
}

/// `text` is a GPU's name, PCI address or UUID, or the name of one of its devices. `slices` and `events` are the node's.
///
/// A GPU that is not in the slices is still known by its cordon, or by the Events about it.
pub fn find_gpu(
    text: &str,
    node: &ObjectMeta,
    slices: &[ResourceSlice],
    events: &[Event],
) -> Result<PciAddress, GpuLookupError> {
    let published = own_devices(slices).filter_map(|device| PciAddress::from_device_name(&device.name));
    let annotations = node.annotations.iter().flatten();
    let cordoned = annotations.filter_map(|(key, _)| PciAddress::from_device_name(key.strip_prefix(CORDON_PREFIX)?));
    let in_events = events.iter().filter_map(|event| ProblemEvent::read(event)?.problem.gpu);
    let known: BTreeSet<_> = published.chain(cordoned).chain(in_events).collect();

    let device_name = own_devices(slices).find(|device| has_uuid(device, text)).map_or(text, |device| &device.name);
    let wanted = text.parse().ok().or_else(|| PciAddress::from_device_name(device_name));
    let node = node.name.clone().unwrap_or_default();
    match wanted {
        Some(gpu) if known.contains(&gpu) => Ok(gpu),
        _ if known.is_empty() => Err(GpuLookupError::NoGpus { node }),
        _ => {
            let known = known.into_iter().map(PciAddress::gpu_name).collect();
            Err(GpuLookupError::NoSuchGpu { node, text: text.into(), known })
        }
    }
}

fn has_uuid(device: &Device, wanted: &str) -> bool {
    let uuid = device.attributes.as_ref().and_then(|attributes| attributes.get("uuid")?.string.as_ref());
    uuid.is_some_and(|uuid| uuid.eq_ignore_ascii_case(wanted))
}
