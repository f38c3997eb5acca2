//! From the PCI bus to the device nodes.

use std::collections::BTreeSet;

use gpudra_model::{Inputs, Inventory, Limits, PciAddress, Problem, Reason, Vendor};
use gpudra_nvidia::ComputeCheck;

use super::Finding;
use crate::machine::Machine;

pub(super) fn check(machine: &Machine, inputs: &Inputs, inventory: &Inventory, knows_cluster: bool) -> Vec<Finding> {
    let present: Vec<_> =
        Vendor::ALL.iter().filter_map(|&vendor| inputs.survey(vendor)).flat_map(|survey| &survey.present).collect();
    let counts =
        Vendor::ALL.map(|vendor| format!("{} {vendor}", present.iter().filter(|pci| pci.vendor == vendor).count()));
    let mut findings = vec![Finding::ok("pci", format!("GPUs on the bus: {}", counts.join(", ")))];

    let usable = inventory.devices.iter().filter(|device| device.handle.is_some());
    let of_nodes: BTreeSet<_> = usable
        .filter_map(|device| {
            Some(machine.backend(device.vendor).access(device, &Limits::default()).err()?.on(device.gpu))
        })
        .collect();
    // A library that found no driver is no fault on a node that has no GPU for it.
    let has_nvidia = present.iter().any(|pci| pci.vendor == Vendor::Nvidia) || !machine.host.shows_pci_bus();
    let counts = |problem: &&Problem| match problem.reason {
        Reason::FeatureMissing => knows_cluster,
        Reason::KernelDriverMissing | Reason::LibraryMissing => problem.gpu.is_some() || has_nvidia,
        _ => true,
    };
    let problems: Vec<_> = inventory.problems.iter().chain(&of_nodes).filter(counts).collect();
    let failures_of = |check| {
        let own = problems.iter().filter(move |problem| link_of(problem.reason) == check);
        own.map(move |problem| Finding::of(check, problem))
    };
    findings.extend(failures_of("pci"));

    let drivers: BTreeSet<_> = present.iter().filter_map(|pci| pci.driver.as_deref()).collect();
    let (answering, files) = (inventory.gpus.len(), inventory.driver_files(Vendor::Nvidia).len());
    let if_any = |count: usize, good: String, why_not: &str| if count > 0 { Ok(good) } else { Err(why_not.to_owned()) };
    for (check, otherwise) in [
        ("kernel driver", if_any(drivers.len(), Vec::from_iter(drivers).join(", "), "there is no GPU")),
        (
            "libraries",
            if_any(
                files,
                format!("NVML answers, and containers get {files} driver files"),
                "no NVIDIA GPU has its driver",
            ),
        ),
        ("device nodes", if_any(answering, format!("present for {answering} GPUs"), "no GPU answers")),
        ("health", if_any(answering, format!("no fault on {answering} GPUs"), "no GPU answers")),
    ] {
        let before = findings.len();
        findings.extend(failures_of(check));
        if findings.len() == before {
            findings
                .push(otherwise.map_or_else(|why| Finding::skipped(check, why), |detail| Finding::ok(check, detail)));
        }
    }
    findings.extend(failures_of("policy"));
    findings
}

fn link_of(reason: Reason) -> &'static str {
    use Reason::*;
    match reason {
        UnsupportedGpu => "pci",
        KernelDriverMissing | WrongKernelDriver | DriverReleased => "kernel driver",
        LibraryMissing | DriverVersionMismatch | NvmlFailed => "libraries",
        DeviceNodeMissing | DeviceNodeNotCreated => "device nodes",
        FewerGpusThanExpected
        | LayoutImpossible
        | SwitchNeedsReset
        | ForeignPartitions
        | FeatureMissing
        | NoPartitions => "policy",
        _ => "health",
    }
}

pub(super) fn compute(machine: &Machine, inventory: &Inventory, held: &BTreeSet<PciAddress>) -> Vec<Finding> {
    let mut units = BTreeSet::new();
    let devices = inventory.devices.iter().filter(|device| device.vendor == Vendor::Nvidia && device.handle.is_some());
    let findings: Vec<_> = devices
        .filter(|device| units.insert(&device.unit))
        .map(|device| {
            let (unit, is_held) = (&device.unit, held.contains(&device.gpu));
            match if is_held {
                ComputeCheck::Skipped("it is busy with a claim".into())
            } else {
                machine.nvidia.check_compute(device)
            } {
                ComputeCheck::Passed => {
                    Finding::ok("compute", format!("{unit}: made a CUDA context and copied memory both ways"))
                }
                ComputeCheck::Skipped(why) => Finding::skipped("compute", format!("{unit}: {why}")),
                ComputeCheck::Failed(cause) => {
                    Finding::failed("compute", Reason::ComputeFailed, format!("{unit}: {cause}"))
                }
            }
        })
        .collect();
    if findings.is_empty() { vec![Finding::skipped("compute", "no NVIDIA GPU answers")] } else { findings }
}
