//! Switches compute modes, and tells which processes stand in the way.
//!
//! The kernel refuses while a process that can see the GPU has `/dev/kfd` open. Before Linux 6.17 it refuses while any
//! process on the node has.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    sync::atomic::{AtomicBool, Ordering},
};

use gpudra_host::{Host, sysfs};
use gpudra_model::{Gpu, PciAddress, Problem, Reason, Version, some_of};

use crate::device_file;

const FIRST_KERNEL_PER_GPU: Version = Version::new(6, 17, 0);
/// AMD's own builds take changes ahead of the kernel whose number they bear. From this one on, gpudra tries and sees.
const FIRST_PACKAGE_WORTH_A_TRY: Version = Version::new(6, 14, 0);

/// The GPU that each KFD node belongs to, by the node's `gpu_id`.
pub(super) type Owners = BTreeMap<u32, PciAddress>;

#[derive(Default)]
pub(super) struct Switch {
    /// The driver has refused a switch that only other GPUs' processes stood against.
    proved_node_wide: AtomicBool,
}

/// A process that has `/dev/kfd` open.
pub(super) struct Process {
    pid: u32,
    name: String,
    /// The GPUs that its cgroup lets it see.
    gpus: BTreeSet<PciAddress>,
    /// It sees each of several GPUs, as a daemon of the host or a privileged pod does.
    is_unconfined: bool,
}

pub(super) fn processes(host: &Host, owners: &Owners) -> Vec<Process> {
    let all_gpus: BTreeSet<_> = owners.values().copied().collect();
    let mut processes = Vec::new();
    for (pid, dir) in sysfs::numbered(host.local("/sys/class/kfd/kfd/proc"), "") {
        let nodes = sysfs::numbered(dir, "vram_");
        let gpus: BTreeSet<_> = nodes.iter().filter_map(|(id, _)| owners.get(id).copied()).collect();
        let name = sysfs::text(host.local(format!("/proc/{pid}/comm"))).unwrap_or_else(|| "a process".into());
        processes.push(Process { pid, name, is_unconfined: gpus.len() > 1 && gpus == all_gpus, gpus });
    }
    processes
}

impl Switch {
    /// Says so if a switch of `gpu` would be refused even after its own claims have ended.
    pub(super) fn obstacle(&self, host: &Host, gpu: PciAddress, processes: &[Process]) -> Option<Problem> {
        // Process ids are left out. Each new one would make this another problem, with an Event of its own.
        let names: BTreeSet<_> = self.outsiders(host, gpu, processes).map(|process| &process.name).collect();
        if names.is_empty() {
            return None;
        }
        let cause = format!("it keeps its compute mode while /dev/kfd is open in {}", some_of(names));
        Some(Problem::new(Reason::ModeSwitchBlocked, cause).on(gpu))
    }

    pub(super) fn set_mode(&self, host: &Host, gpu: &Gpu, mode: &str, owners: &Owners) -> Result<(), Problem> {
        let (file, mode) = (device_file(host, gpu, "current_compute_partition"), mode.to_uppercase());
        let Err(error) = sysfs::try_write(&file, &mode) else { return Ok(()) };
        let mut problem = sysfs::write_failure(&file, &mode, &error);
        if error.kind() != ErrorKind::ResourceBusy {
            return Err(problem);
        }

        let (address, processes) = (gpu.pci.address, processes(host, owners));
        let sees_it = |process: &&Process| process.gpus.contains(&address);
        if !processes.is_empty() && !processes.iter().any(|process| sees_it(&process)) {
            // One of this GPU's may have ended just now. It is then gone for good, and a second try passes.
            if sysfs::try_write(&file, &mode).is_ok() {
                return Ok(());
            }
            self.proved_node_wide.store(true, Ordering::Relaxed);
        }
        let is_node_wide = self.is_node_wide(host);
        let holders: Vec<_> = processes
            .iter()
            .filter(|process| is_node_wide || sees_it(process))
            .map(|process| format!("{} ({})", process.name, process.pid))
            .collect();
        if !holders.is_empty() {
            problem.cause = format!("{}; /dev/kfd is open in {}", problem.cause, some_of(holders));
        }
        if self.outsiders(host, address, &processes).next().is_some() {
            problem.reason = Reason::ModeSwitchBlocked;
        }
        Err(problem)
    }

    /// The processes that block a switch of `gpu`, and that are not its own claims'.
    fn outsiders<'a>(&self, host: &Host, gpu: PciAddress, all: &'a [Process]) -> impl Iterator<Item = &'a Process> {
        let is_node_wide = !all.is_empty() && self.is_node_wide(host);
        all.iter().filter(move |process| process.is_unconfined || (is_node_wide && !process.gpus.contains(&gpu)))
    }

    fn is_node_wide(&self, host: &Host) -> bool {
        let version = |path| Version::from_vendor(&sysfs::text(host.local(path))?);
        let is_old = match version("/sys/module/amdgpu/version") {
            Some(package) => package < FIRST_PACKAGE_WORTH_A_TRY,
            None => version("/proc/sys/kernel/osrelease").is_some_and(|kernel| kernel < FIRST_KERNEL_PER_GPU),
        };
        is_old || self.proved_node_wide.load(Ordering::Relaxed)
    }
}
