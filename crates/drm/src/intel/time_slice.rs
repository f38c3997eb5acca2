//! The turns that virtual functions take on a card's engines.

use std::path::{Path, PathBuf};

use gpudra_host::{Host, sysfs};
use gpudra_model::PciAddress;

/// A function's turn, and how long it may take to give way. Both are what xe picks by itself in Linux 7.2.
const TIME_SLICE: [(&str, u32); 2] = [("exec_quantum_ms", 16), ("preempt_timeout_us", 16_000)];
/// The folders that Intel's own builds of i915 add to a card for SR-IOV.
const I915_FOLDERS: [&str; 2] = ["iov", "prelim_iov"];

/// By default a turn has no end, so a function that is busy can starve the rest.
///
/// A limit that is set already stays. The driver drops these with the functions, so there is nothing to undo.
pub(super) fn limit_turns(host: &Host, gpu: PciAddress, number: u32) {
    for folder in schedule_folders(host, gpu, number) {
        for (name, value) in TIME_SLICE {
            let file = folder.join(name);
            if sysfs::value(&file) == Some(0_u32)
                && let Err(problem) = sysfs::write(&file, &value.to_string())
            {
                // The functions work without it, which is better than a card that is out of service.
                tracing::warn!(gpu = gpu.gpu_name(), "one function can starve the rest: {}", problem.cause);
            }
        }
    }
}

/// Where the driver keeps one function's time slice: in sysfs from Linux 6.19 on, and before that for each GT.
fn schedule_folders(host: &Host, gpu: PciAddress, number: u32) -> Vec<PathBuf> {
    let device = host.pci_dir(gpu);
    let function = format!("vf{number}");
    let profile = device.join("sriov_admin").join(&function).join("profile");
    if profile.exists() {
        return vec![profile];
    }

    let mut folders = Vec::new();
    for (_, gt) in sysfs::numbered(host.local(format!("/sys/kernel/debug/dri/{gpu}")), "gt") {
        folders.push(gt.join(&function));
    }
    for folder in i915_folders(&device) {
        let function = folder.join(&function);
        // A card with one GT may leave its number out.
        folders.push(function.join("gt"));
        for (_, gt) in sysfs::numbered(function, "gt") {
            folders.push(gt);
        }
    }
    folders
}

/// Linux's own i915 has none of these.
pub(super) fn i915_folders(device: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for (_, card) in sysfs::numbered(device.join("drm"), "card") {
        folders.extend(I915_FOLDERS.map(|name| card.join(name)));
    }
    folders.retain(|folder| folder.exists());
    folders
}
