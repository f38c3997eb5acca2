//! `gpu.amd.com`

use super::{Surface, device_id, text};
use crate::{Device, Gpu, Partitioning, Value};

pub(super) fn surface(device: &Device, gpu: &Gpu) -> Surface {
    let own = |name| device.attributes.get(name).cloned();
    let mode = own("profile").or_else(|| text("spx")).filter(|_| gpu.partitioning == Partitioning::Compute);
    let profile = mode.zip(gpu.details.memory_mode.as_ref()).map(|(mode, memory)| format!("{mode}_{memory}"));
    let mut surface = Surface::with([
        ("type", text(if device.partition.is_some() { "amdgpu-partition" } else { "amdgpu" })),
        ("deviceID", device_id(gpu)),
        ("productName", own("productName").and_then(|name| text(name.to_string().replace(' ', "_")))),
        ("partitionProfile", profile.map(Value::text)),
        ("driverVersion", own("driverVersion")),
        ("numaNode", own("numaNode")),
    ]);
    let simds = device.compute_units() * u64::from(gpu.details.simds_per_unit.unwrap_or(0));
    surface.capacity.extend([("computeUnits", device.compute_units()), ("simdUnits", simds)]);
    surface
}
