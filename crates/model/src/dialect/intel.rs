//! `gpu.intel.com`

use super::{Surface, device_id, text};
use crate::{Device, Gpu, Value};

const MILLICORES: u32 = 1000;

pub(super) fn surface(device: &Device, gpu: &Gpu) -> Surface {
    let (model, family) = model_and_family(gpu.pci.id.device).unwrap_or(("Unknown", "Unknown"));
    let mut surface = Surface::with([
        ("type", text(if device.partition.is_some() { "vf" } else { "gpu" })),
        ("model", text(model)),
        ("family", text(family)),
        ("driver", gpu.pci.driver.as_ref().map(Value::text)),
        ("pciId", device_id(gpu)),
        ("health", text(if device.sickness().is_some() { "Unhealthy" } else { "Healthy" })),
        ("sriov", Some(Value::Bool(device.partition.is_none() && gpu.max_partitions > 0))),
        ("pciAddress", text(device.address)),
        ("pciRoot", gpu.pci.pcie_root.as_ref().and_then(|root| text(root.trim_start_matches("pci0000:")))),
    ]);
    let parts = device.share.filter(|share| !share.pooled).map_or(1, |share| share.count);
    surface.capacity.insert("millicores", (MILLICORES / parts).into());
    surface
}

fn model_and_family(device: u16) -> Option<(&'static str, &'static str)> {
    Some(match device {
        0x56a0 => ("A770", "Arc A-Series"),
        0x56a1 => ("A750", "Arc A-Series"),
        0x56a2 => ("A580", "Arc A-Series"),
        0x56a5 => ("A380", "Arc A-Series"),
        0x56a6 => ("A310", "Arc A-Series"),
        0x56b1 => ("A40/A50", "Arc Pro A-Series"),
        0x56b3 => ("A60", "Arc Pro A-Series"),
        0xe20b => ("B580", "Arc B-Series"),
        0xe20c => ("B570", "Arc B-Series"),
        0xe211 => ("B60", "Arc Pro B-Series"),
        0xe212 => ("B50", "Arc Pro B-Series"),
        0x56c0 => ("Flex 170", "Data Center Flex"),
        0x56c1 => ("Flex 140", "Data Center Flex"),
        0x0b69 | 0x0bd0 | 0x0bd5 => ("Max 1550", "Data Center Max"),
        0x0bd6 => ("Max 1450", "Data Center Max"),
        0x0bd9..=0x0bdb => ("Max 1100", "Data Center Max"),
        0xa7a0 => ("Raptor Lake-P", "Iris Xe"),
        _ => return None,
    })
}
