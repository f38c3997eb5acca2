//! The memory of each process that has a GPU open, from the kernel's DRM client statistics in `/proc/PID/fdinfo`.

use std::{collections::BTreeSet, fs, path::Path};

use gpudra_host::{
    Host,
    sysfs::{self, Fields},
};
use gpudra_model::{Gpu, PciAddress};

use crate::power;

/// Regions of a card's own memory: amdgpu's, xe's and i915's.
const LOCAL_REGIONS: [&str; 2] = ["vram", "local"];
const SYSTEM_REGIONS: [&str; 2] = ["gtt", "system"];

pub(crate) struct Clients(Vec<Client>);

struct Client {
    pid: u32,
    function: PciAddress,
    local: u64,
    system: u64,
}

impl Clients {
    pub(crate) fn find(host: &Host) -> Self {
        let mut clients = Vec::new();
        let mut seen = BTreeSet::new();
        for (pid, process) in sysfs::numbered(host.local("/proc"), "") {
            for (fd, link) in sysfs::numbered(process.join("fd"), "") {
                // The process may have closed the descriptor since, or ended.
                let Ok(node) = fs::read_link(link) else { continue };
                if !node.to_string_lossy().contains("/dev/dri/") || would_wake(host, &node) {
                    continue;
                }
                let info = Fields::read(process.join(format!("fdinfo/{fd}")));
                let Some(function) = info.get::<PciAddress>("drm-pdev") else { continue };
                let Some(id) = info.get::<u64>("drm-client-id") else { continue };
                // A descriptor that was duplicated or inherited is still one client.
                if seen.insert((function, id)) {
                    let local = resident(&info, LOCAL_REGIONS);
                    let system = resident(&info, SYSTEM_REGIONS);
                    clients.push(Client { pid, function, local, system });
                }
            }
        }
        Self(clients)
    }

    /// The ids of the processes on a GPU or its partitions, each with its bytes of the GPU's memory.
    pub(crate) fn of(&self, gpu: &Gpu) -> Vec<(u32, u64)> {
        let mut functions = vec![gpu.pci.address];
        functions.extend(gpu.partitions.iter().flatten().filter_map(|partition| partition.address));
        let mut processes = Vec::new();
        for client in self.0.iter().filter(|client| functions.contains(&client.function)) {
            // An integrated GPU's memory is the system's.
            let bytes = if gpu.integrated { client.local.saturating_add(client.system) } else { client.local };
            processes.push((client.pid, bytes));
        }
        processes
    }
}

/// xe reads a clock of the card for a client's statistics, and resumes the card to do so.
fn would_wake(host: &Host, node: &Path) -> bool {
    let name = node.file_name().unwrap_or_default().to_string_lossy();
    // In a container, `by-path/pci-ADDRESS-render` is a node and not a link.
    let device = match name.strip_prefix("pci-").and_then(|rest| rest.rsplit_once('-')) {
        Some((address, _)) => host.local(format!("/sys/bus/pci/devices/{address}")),
        None => host.local(format!("/sys/class/drm/{name}/device")),
    };
    if !power::is_asleep(&device) {
        return false;
    }
    let driver = Fields::read(device.join("uevent")).get::<String>("DRIVER");
    driver.as_deref() == Some("xe")
}

/// Older amdgpu has only `drm-memory-…`, and newer has both.
fn resident(info: &Fields, regions: [&str; 2]) -> u64 {
    total(info, "resident", regions).or_else(|| total(info, "memory", regions)).unwrap_or(0)
}

/// The sum of the fields `drm-<kind>-<region>`, where a region's name may end in the number of its tile.
fn total(info: &Fields, kind: &str, regions: [&str; 2]) -> Option<u64> {
    let mut amounts = Vec::new();
    for region in regions {
        for tile in ["", "0", "1"] {
            if let Some(amount) = info.get::<String>(&format!("drm-{kind}-{region}{tile}")) {
                amounts.push(amount);
            }
        }
    }
    amounts.iter().filter_map(|amount| bytes(amount)).reduce(u64::saturating_add)
}

fn bytes(amount: &str) -> Option<u64> {
    let (number, unit) = amount.split_once(' ').unwrap_or((amount, ""));
    let factor = match unit {
        "" => 1,
        "KiB" => 1 << 10,
        "MiB" => 1 << 20,
        "GiB" => 1 << 30,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(factor)
}

#[cfg(test)]
mod tests {
    #[test]
    fn amounts_have_a_unit_or_are_bytes() {
        assert_eq!(["7", "2 KiB", "3 MiB", "1 kB"].map(super::bytes), [Some(7), Some(2048), Some(3 << 20), None]);
    }
}
