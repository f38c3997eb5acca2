//! Names the GPUs that gpudra cannot serve, so that their node is never taken for one without GPUs.

use gpudra_host::{Host, sysfs};
use gpudra_model::{PciAddress, PciFunction, Problem, Reason, Survey, Vendor};

/// Adds what shows without NVML. `survey` has what is on the PCI bus.
///
/// GPUs of no vendor's backend are reported by this one, since those of WSL and Jetson are the commonest.
pub(crate) fn check_host(host: &Host, wanted: &dyn Fn(&PciFunction) -> bool, survey: &mut Survey) {
    let mut problems = host.unsupported_gpus();
    if problems.is_empty() && survey.present.is_empty() && is_tegra(host) {
        let cause = "this is a Tegra (Jetson) system, whose GPU is not on a PCI bus; gpudra does not support it";
        problems.push(Problem::new(Reason::UnsupportedGpu, cause));
    }
    // Where a sandbox hides the whole bus, NVML's list is served instead.
    if host.shows_pci_bus() {
        for address in kernel_drivers_gpus(host) {
            let is_on_bus = survey.present.iter().any(|gpu| gpu.address == address)
                || host.local(format!("/sys/bus/pci/devices/{address}")).exists();
            if !is_on_bus {
                let cause = "NVIDIA's kernel driver lists it, and the PCI bus does not";
                problems.push(Problem::new(Reason::UnsupportedGpu, cause).on(address));
            }
        }
    }
    problems.retain(|problem| wanted(&PciFunction::new(problem.gpu.unwrap_or_default(), Vendor::Nvidia, 0)));
    survey.problems.extend(problems);
}

/// Adds a problem if NVML counts more GPUs than `survey` accounts for.
pub(crate) fn check_count(listed: u32, survey: &mut Survey) {
    let present = survey.present.len();
    let is_explained = |problem: &Problem| problem.reason == Reason::UnsupportedGpu || problem.gpu.is_none();
    if listed as usize > present && !survey.problems.iter().any(is_explained) {
        let cause = format!("NVML lists {listed} GPUs, and the PCI bus has {present} of NVIDIA's");
        survey.problems.push(Problem::new(Reason::UnsupportedGpu, cause));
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
