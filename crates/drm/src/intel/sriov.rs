//! Virtual functions: how many a card can have, making them, and their turns on its engines.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Mutex,
};

use gpudra_host::{Host, PciGpu, sysfs};
use gpudra_model::{Gpu, PciAddress, Problem, Reason, lock};
use rustix::io::Errno;

use crate::device_file;

/// A function's turn, and how long it may take to give way. Both are what xe picks by itself in Linux 7.2.
const TIME_SLICE: [(&str, u32); 2] = [("exec_quantum_ms", 16), ("preempt_timeout_us", 16_000)];
/// The folders that Intel's own builds of i915 add to a card for SR-IOV.
const I915_FOLDERS: [&str; 2] = ["iov", "prelim_iov"];

#[derive(Default)]
pub(super) struct Sriov {
    /// What the kernel has refused. Nothing but a write tells it.
    refusals: Mutex<BTreeMap<PciAddress, Limit>>,
}

#[derive(Clone)]
pub(super) struct Limit {
    pub(super) most: u32,
    /// Set where that is fewer than `sriov_totalvfs`.
    pub(super) cause: Option<String>,
}

impl Sriov {
    /// How many usable functions can be made on a card.
    pub(super) fn limit(&self, pci: &PciGpu) -> Limit {
        let total = sysfs::value(pci.dir.join("sriov_totalvfs")).unwrap_or(0);
        let none_because = |cause: &str| Limit { most: 0, cause: Some(cause.into()) };
        let has_functions = sysfs::value::<u32>(pci.dir.join("sriov_numvfs")).is_some_and(|count| count > 0);
        if total == 0 {
            Limit { most: 0, cause: None }
        } else if pci.function.driver.as_deref() == Some("i915") && !has_functions && i915_folders(&pci.dir).is_empty()
        {
            // The count is the hardware's, and the PCI core shows it whatever the driver can do.
            none_because("Linux's i915 has no SR-IOV, which takes xe or Intel's build of i915")
        } else if sysfs::value(pci.dir.join("sriov_drivers_autoprobe")) == Some(0) {
            none_because("its sriov_drivers_autoprobe is 0, so that virtual functions get no driver")
        } else {
            lock(&self.refusals).get(&pci.function.address).cloned().unwrap_or(Limit { most: total, cause: None })
        }
    }

    /// A driver that takes a card afresh may allow what the last one refused.
    pub(super) fn forget_all_but(&self, cards: &[PciGpu]) {
        lock(&self.refusals).retain(|address, _| cards.iter().any(|pci| pci.function.address == *address));
    }

    pub(super) fn set_count(&self, host: &Host, gpu: &Gpu, count: u32) -> Result<(), Problem> {
        let file = device_file(host, gpu, "sriov_numvfs");
        let current = sysfs::value(&file).unwrap_or(0);
        // The kernel goes from one count to another only through zero.
        if current != count && current > 0 {
            sysfs::write(&file, "0")?;
        }
        if current != count && count > 0 {
            self.enable(gpu.pci.address, &file, count)?;
        }
        for number in 1..=count {
            limit_turns(host, gpu, number);
        }
        Ok(())
    }

    fn enable(&self, gpu: PciAddress, file: &Path, count: u32) -> Result<(), Problem> {
        let Err(error) = sysfs::try_write(file, &count.to_string()) else {
            lock(&self.refusals).retain(|address, limit| *address != gpu || limit.most >= count);
            return Ok(());
        };
        let (most, meaning) = match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::NODEV) => (0, "its driver has no SR-IOV"),
            Some(Errno::NOMEM) => (count - 1, "the firmware has left too little address space"),
            Some(Errno::INVAL | Errno::RANGE | Errno::NOSPC) => (count - 1, "its driver cannot divide it so"),
            _ => return Err(sysfs::write_failure(file, &count.to_string(), &error)),
        };
        let cause = format!("the kernel refused {count} virtual functions ({error}): {meaning}");
        lock(&self.refusals).insert(gpu, Limit { most, cause: Some(cause.clone()) });
        Err(Problem::new(Reason::LayoutImpossible, cause))
    }
}

/// Functions share the engines in time, and by default a turn has no end, so one that is busy can starve the rest.
///
/// A limit that is set already stays. The driver drops these with the functions, so there is nothing to undo.
fn limit_turns(host: &Host, gpu: &Gpu, number: u32) {
    for folder in schedule_folders(host, gpu, number) {
        for (name, value) in TIME_SLICE {
            let file = folder.join(name);
            if sysfs::value(&file) == Some(0_u32)
                && let Err(problem) = sysfs::write(&file, &value.to_string())
            {
                // The functions work without it, which is better than a card that is out of service.
                tracing::warn!(gpu = gpu.pci.address.gpu_name(), "one function can starve the rest: {}", problem.cause);
            }
        }
    }
}

/// Where the driver keeps one function's time slice: in sysfs from Linux 6.19 on, and before that for each GT.
fn schedule_folders(host: &Host, gpu: &Gpu, number: u32) -> Vec<PathBuf> {
    let (device, function) = (device_file(host, gpu, ""), format!("vf{number}"));
    let profile = device.join("sriov_admin").join(&function).join("profile");
    if profile.exists() {
        return vec![profile];
    }
    let debugfs = host.local(format!("/sys/kernel/debug/dri/{}", gpu.pci.address));
    let mut folders: Vec<_> = sysfs::numbered(debugfs, "gt").into_iter().map(|(_, gt)| gt.join(&function)).collect();
    for folder in i915_folders(&device) {
        let function = folder.join(&function);
        // A card with one GT may leave its number out.
        folders.push(function.join("gt"));
        folders.extend(sysfs::numbered(function, "gt").into_iter().map(|(_, gt)| gt));
    }
    folders
}

fn i915_folders(device: &Path) -> Vec<PathBuf> {
    let cards = sysfs::numbered(device.join("drm"), "card");
    cards.iter().flat_map(|(_, card)| I915_FOLDERS.map(|name| card.join(name))).filter(|dir| dir.exists()).collect()
}
