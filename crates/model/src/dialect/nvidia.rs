//! `gpu.nvidia.com`

use super::{Surface, text};
use crate::{Cut, Device, Engines, Gpu, Value};

const MEMORY_SLICES: [&str; 8] = [
    "memorySlice0",
    "memorySlice1",
    "memorySlice2",
    "memorySlice3",
    "memorySlice4",
    "memorySlice5",
    "memorySlice6",
    "memorySlice7",
];

pub(super) fn surface(device: &Device, gpu: &Gpu) -> Surface {
    let own = |name| device.attributes.get(name).cloned();
    let mut surface = Surface::with([
        ("type", text(if device.partition.is_some() { "mig" } else { "gpu" })),
        ("uuid", own("uuid")),
        ("parentUUID", device.partition.as_ref().and(gpu.uuid.as_ref()).map(Value::text)),
        ("profile", own("profile")),
        ("productName", own("productName")),
        ("brand", text(gpu.details.brand.as_deref().unwrap_or("Unknown"))),
        ("architecture", text(architecture(gpu.arch.as_deref().unwrap_or("unknown")))),
        ("cudaComputeCapability", own("computeCapability")),
        ("driverVersion", own("driverVersion")),
        ("cudaDriverVersion", own("cudaVersion")),
        ("addressingMode", gpu.details.addressing_mode.as_ref().map(Value::text)),
        ("resource.kubernetes.io/numaNode", own("numaNode")),
    ]);

    let is_on_demand = device.consumes.as_ref().is_some_and(|(_, uses)| !uses.contains_key("shares"));
    let cuts: Vec<_> = match &device.partition {
        Some(label) => gpu.cut(label).into_iter().collect(),
        None if is_on_demand => gpu.cuts.iter().collect(),
        None => return surface,
    };
    let most = |count: fn(&Engines) -> u32| cuts.iter().map(|cut| count(&cut.engines).into()).max().unwrap_or(0);
    surface.capacity.extend([
        ("multiprocessors", device.compute_units()),
        ("copyEngines", most(|engines| engines.copy)),
        ("decoders", most(|engines| engines.decoders)),
        ("encoders", most(|engines| engines.encoders)),
        ("jpegEngines", most(|engines| engines.jpeg)),
        ("ofaEngines", most(|engines| engines.optical_flow)),
    ]);
    surface.capacity.extend(cuts.iter().filter(|_| !is_on_demand).flat_map(|cut| memory_slices(cut)));
    surface
}

fn memory_slices(cut: &Cut) -> impl Iterator<Item = (&'static str, u64)> {
    let is_used = |&(index, _): &(usize, _)| cut.uses.contains_key(&format!("memory-slice-{index}"));
    MEMORY_SLICES.into_iter().enumerate().filter(is_used).map(|(_, name)| (name, 1))
}

fn architecture(arch: &str) -> String {
    match arch.split_at_checked(1) {
        Some((first, rest)) if arch != "ada" => first.to_uppercase() + rest,
        _ => "Ada Lovelace".into(),
    }
}
