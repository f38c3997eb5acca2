//! Names the GPUs that gpudra cannot serve, so that their node is never taken for one without GPUs.

use gpudra_host::{Host, sysfs};
use gpudra_model::{Attention, Findings, PciAddress, PciFunction, Problem, Reason, Vendor};

/// Adds what shows without NVML. `findings` has what is on the PCI bus.
///
/// GPUs of no vendor's backend are reported by this one, since those of WSL and Jetson are the commonest.
pub(crate) fn check_host(host: &Host, attention: &dyn Fn(&PciFunction) -> Attention, findings: &mut Findings) {
    let mut problems = host.unsupported_gpus();
    if problems.is_empty() && findings.gpus.is_empty() && is_tegra(host) {
        let cause = "this is a Tegra (Jetson) system, whose GPU is not on a PCI bus; gpudra does not support it";
        problems.push(Problem::new(Reason::UnsupportedGpu, cause));
    }
    // Where a sandbox hides the whole bus, NVML's list is served instead.
    if host.shows_pci_bus() {
        for address in kernel_drivers_gpus(host) {
            let is_on_bus =
                findings.gpus.contains_key(&address) || host.local(format!("/sys/bus/pci/devices/{address}")).exists();
            if !is_on_bus {
                let cause = "NVIDIA's kernel driver lists it, and the PCI bus does not";
                problems.push(Problem::new(Reason::UnsupportedGpu, cause).on(address));
            }
        }
    }
    problems.retain(|problem| would_look_at(problem.gpu.unwrap_or_default(), attention));
    findings.problems.extend(problems);
}

/// Whether a GPU at this address would be looked at, if the PCI bus showed one.
pub(crate) fn would_look_at(address: PciAddress, attention: &dyn Fn(&PciFunction) -> Attention) -> bool {
    attention(&PciFunction::new(address, Vendor::Nvidia, 0)) != Attention::None
}

/// Adds a problem if NVML counts more GPUs than `findings` accounts for.
pub(crate) fn check_count(listed: u32, findings: &mut Findings) {
    let present = findings.gpus.len();
    let is_explained = |problem: &Problem| problem.reason == Reason::UnsupportedGpu || problem.gpu.is_none();
    if listed as usize > present && !findings.problems.iter().any(is_explained) {
        let cause = format!("NVML lists {listed} GPUs, and the PCI bus has {present} of NVIDIA's");
        findings.problems.push(Problem::new(Reason::UnsupportedGpu, cause));
    }
}

/// By the same two files as NVIDIA's container toolkit.
fn is_tegra(host: &Host) -> bool {
    let family = sysfs::text(host.local("/sys/devices/soc0/family")).unwrap_or_default();
    family.to_lowercase().starts_with("tegra") || host.resolve("/etc/nv_tegra_release").is_some()
}

fn kernel_drivers_gpus(host: &Host) -> Vec<PciAddress> {
    sysfs::names(host.local("/proc/driver/nvidia/gpus")).iter().filter_map(|name| name.parse().ok()).collect()
}
