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
        let (mut clients, mut seen) = (Vec::new(), BTreeSet::new());
        for (pid, process) in sysfs::numbered(host.local("/proc"), "") {
            for (fd, link) in sysfs::numbered(process.join("fd"), "") {
                let Ok(node) = fs::read_link(link) else { continue };
                if !node.to_string_lossy().contains("/dev/dri/") || would_wake(host, &node) {
                    continue;
                }
                let info = Fields::read(process.join(format!("fdinfo/{fd}")));
                // A descriptor that was duplicated or inherited is still one client.
                let identity = info.get("drm-pdev").zip(info.get::<u64>("drm-client-id"));
                if let Some((function, _)) = identity.filter(|&identity| seen.insert(identity)) {
                    let (local, system) = (resident(&info, LOCAL_REGIONS), resident(&info, SYSTEM_REGIONS));
                    clients.push(Client { pid, function, local, system });
                }
            }
        }
        Self(clients)
    }

    /// Process ids with their bytes. An integrated GPU's memory is the system's.
    pub(crate) fn of(&self, gpu: &Gpu) -> Vec<(u32, u64)> {
        let functions = || gpu.partitions.iter().flatten().filter_map(|part| part.address).chain([gpu.pci.address]);
        let clients = self.0.iter().filter(|client| functions().any(|function| function == client.function));
        clients
            .map(|client| (client.pid, client.local.saturating_add(if gpu.integrated { client.system } else { 0 })))
            .collect()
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
    power::is_asleep(&device) && Fields::read(device.join("uevent")).get::<String>("DRIVER").as_deref() == Some("xe")
}

/// Older amdgpu has only `drm-memory-…`, and newer has both.
fn resident(info: &Fields, regions: [&str; 2]) -> u64 {
    let total = |kind: &str| {
        let names = regions.iter().flat_map(|region| ["", "0", "1"].map(|tile| format!("drm-{kind}-{region}{tile}")));
        names.filter_map(|name| bytes(&info.get::<String>(&name)?)).reduce(u64::saturating_add)
    };
    total("resident").or_else(|| total("memory")).unwrap_or(0)
}

fn bytes(amount: &str) -> Option<u64> {
    let (number, unit) = amount.split_once(' ').unwrap_or((amount, ""));
    let power = ["", "KiB", "MiB", "GiB"].iter().position(|name| *name == unit)?;
    number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

#[cfg(test)]
mod tests {
    #[test]
    fn amounts_have_a_unit_or_are_bytes() {
        assert_eq!(["7", "2 KiB", "3 MiB", "1 kB"].map(super::bytes), [Some(7), Some(2048), Some(3 << 20), None]);
    }
}
