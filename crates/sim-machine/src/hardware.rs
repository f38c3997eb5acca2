//! What the kernel shows of a machine: `sys`, `proc` and `dev`.

mod amd;
mod intel;
mod nvidia;

use std::path::{Path, PathBuf};

use crate::{Card, KernelState, State};
use gpudra_model::PciAddress;

use crate::tree::Tree;

/// Majors that Linux sets aside for experiments. No driver has them, so opening a node gives ENXIO if it is allowed.
const MAJORS: [(&str, u32); 5] = [("nvidia", 60), ("nvidia-uvm", 61), ("nvidia-caps", 62), ("kfd", 63), ("drm", 120)];
const VIDEO_GROUP: u32 = 44;
const RENDER_GROUP: u32 = 993;

/// Where the attributes that react to a write are stored. Their sysfs files lead there through `LIVE_LINK`, which
/// `gpudra-sim serve` points at its FUSE mount.
pub const LIVE_FILES: &str = ".sim/attributes";
pub const LIVE_LINK: &str = ".sim/live";

fn major(driver: &str) -> u32 {
    MAJORS.iter().find(|(name, _)| *name == driver).map_or(0, |&(_, major)| major)
}

/// The kernel while it probes the cards.
struct Kernel<'a> {
    state: &'a State,
    drivers: &'a KernelState,
    tree: Tree,
    drm_devices: u32,
    kfd_nodes: u32,
    pci_ids: String,
}

/// With the kernel that a description gets which says nothing of it.
pub fn files(state: &State) -> Tree {
    files_with(state, &KernelState::default())
}

pub(crate) fn files_with(state: &State, drivers: &KernelState) -> Tree {
    let mut kernel =
        Kernel { state, drivers, tree: Tree::default(), drm_devices: 0, kfd_nodes: 0, pci_ids: String::new() };
    kernel.tree.dir("dev");
    kernel.tree.text("proc/sys/kernel/random/boot_id", format!("00000000-0000-4000-8000-{:012x}", state.boots));
    let bridge = "sys/devices/pci0000:00/0000:00:00.0";
    kernel.tree.text(format!("{bridge}/class"), "0x060000");
    kernel.tree.link("sys/bus/pci/devices/0000:00:00.0", bridge);

    for card in state.probe_order() {
        kernel.probe(card);
    }
    kernel.load_nvidia_module();

    let loaded = |name: &str| !name.starts_with("nvidia") || kernel.has_nvidia_major(name);
    let majors: String =
        MAJORS.iter().filter(|(name, _)| loaded(name)).map(|(name, major)| format!("{major:3} {name}\n")).collect();
    kernel.tree.text("proc/devices", format!("Character devices:\n  1 mem\n{majors}\nBlock devices:\n  7 loop"));
    kernel.tree.text("usr/share/misc/pci.ids", &kernel.pci_ids);
    kernel.tree
}

impl Kernel<'_> {
    fn probe(&mut self, card: &Card) {
        let id = card.spec.pci_id;
        if let Some(name) = &card.spec.name {
            let vendor = format!("{:04x}  Vendor\n", id.vendor);
            let at = self.pci_ids.find(&vendor).unwrap_or_else(|| {
                self.pci_ids.insert_str(0, &vendor);
                0
            });
            self.pci_ids.insert_str(at + vendor.len(), &format!("\t{:04x}  {name}\n", id.device));
        }

        // A card that has gone keeps its numbers, as it does until the next boot.
        let drm_index = self.next_drm_index();
        if card.spec.amd.is_some() {
            return self.probe_amd(card, drm_index);
        }
        let Some(dir) = self.pci_function(card, card.address) else { return };
        match card.kernel_driver() {
            Some("nvidia") => self.probe_nvidia(card),
            Some("xe" | "i915") => self.probe_intel(card, &dir, drm_index),
            _ => {}
        }
        self.card_drm_device(card, &dir, drm_index);
        if card.kernel_driver() == Some("xe") && self.drivers.drm.card(card.address).reset_failed {
            // A wedged card fails its ioctls in a way of its own, which takes a file that `gpudra-sim serve` answers for.
            self.live_attribute(card, Path::new("dev/dri"), &format!("renderD{}", 128 + drm_index), "");
        }
    }

    fn live_attribute(&mut self, card: &Card, dir: &Path, name: &str, value: impl std::fmt::Display) {
        self.tree.text(format!("{LIVE_FILES}/{}@{name}", card.address), value);
        self.tree.link(dir.join(name), format!("{LIVE_LINK}/{}@{name}", card.address));
    }

    /// A file whose value the driver gets from the card. Reading it does something only while that sleeps or is reset.
    fn sensor(&mut self, card: &Card, path: PathBuf, value: impl std::fmt::Display) {
        let kept = self.drivers.drm.card(card.address);
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let dir = path.parent().unwrap_or(&path);
        if kept.resetting {
            self.live_attribute(card, dir, &name, "");
        } else if kept.put_to_sleep || kept.reset_failed || card.mode.is_some() {
            // On a card with modes it is always served, so that a reset shows here before it shows anywhere else.
            self.live_attribute(card, dir, &name, value);
        } else {
            self.tree.text(path, value);
        }
    }

    /// The power state, the sensor and the client statistics that AMD's and Intel's drivers have in common.
    fn drm_usage(&mut self, card: &Card, dir: &Path, drm_index: u32, region: &str) {
        let is_asleep = self.drivers.drm.card(card.address).is_asleep();
        self.tree.text(dir.join("power/runtime_status"), if is_asleep { "suspended" } else { "active" });
        self.sensor(card, dir.join("hwmon/hwmon0/temp1_input"), card.load.celsius() * 1000);
        for &(pid, mib) in &card.load.processes {
            let (fd, address) = (3 + drm_index, card.address);
            self.tree.literal_link(format!("proc/{pid}/fd/{fd}"), format!("/dev/dri/renderD{}", 128 + drm_index));
            let info = format!("drm-client-id:\t{pid}\ndrm-pdev:\t{address}\ndrm-resident-{region}:\t{mib} MiB");
            let path = PathBuf::from(format!("proc/{pid}/fdinfo/{fd}"));
            match card.kernel_driver() {
                // xe's `show_run_ticks` reads a clock of the card.
                Some("xe") => self.sensor(card, path, info),
                _ => self.tree.text(path, info),
            }
        }
    }

    fn next_drm_index(&mut self) -> u32 {
        self.drm_devices += 1;
        self.drm_devices - 1
    }

    /// The sysfs folder of `card`, or of one of its virtual functions.
    fn pci_function(&mut self, card: &Card, address: PciAddress) -> Option<PathBuf> {
        if !card.is_on_bus() {
            return None;
        }
        let (id, PciAddress { domain, bus, .. }) = (card.spec.pci_id, card.address);
        let root = format!("{domain:04x}:{:02x}", bus & 0xf0);
        let bridge = if bus == 0 { String::new() } else { format!("{root}:01.0/") };
        let dir = PathBuf::from(format!("sys/devices/pci{root}/{bridge}{address}"));
        let class = if card.mode.is_some() { 0x12_0000 } else { 0x03_0000 };
        let driver = card.kernel_driver().map_or(String::new(), |driver| format!("DRIVER={driver}\n"));
        for (name, text) in [
            ("vendor", format!("{:#06x}", id.vendor)),
            ("device", format!("{:#06x}", id.device)),
            ("class", format!("{class:#08x}")),
            ("revision", "0x00".into()),
            ("numa_node", card.spec.numa_node.map_or(-1, i64::from).to_string()),
            (
                "uevent",
                format!(
                    "{driver}PCI_CLASS={class:X}\nPCI_ID={}\nPCI_SLOT_NAME={address}",
                    id.to_string().to_uppercase()
                ),
            ),
        ] {
            self.tree.text(dir.join(name), text);
        }
        self.tree.link(format!("sys/bus/pci/devices/{address}"), &dir);
        if let Some(driver) = card.kernel_driver() {
            self.tree.link(dir.join("driver"), format!("sys/bus/pci/drivers/{driver}"));
            self.tree.link(format!("sys/bus/pci/drivers/{driver}/{address}"), &dir);
        }
        Some(dir)
    }

    fn card_drm_device(&mut self, card: &Card, dir: &Path, index: u32) {
        if card.kernel_driver().is_some_and(|driver| !driver.contains("vfio")) {
            self.drm_device(dir, index);
        }
    }

    fn drm_device(&mut self, parent: &Path, index: u32) {
        for (name, minor, group) in [("card", index, VIDEO_GROUP), ("renderD", 128 + index, RENDER_GROUP)] {
            let name = format!("{name}{minor}");
            let dir = parent.join("drm").join(&name);
            self.tree.text(dir.join("dev"), format!("{}:{minor}", major("drm")));
            self.tree.link(dir.join("device"), parent);
            self.tree.link(format!("sys/class/drm/{name}"), dir);
            self.tree.node(format!("dev/dri/{name}"), major("drm"), minor, Some(group));
        }
    }
}
