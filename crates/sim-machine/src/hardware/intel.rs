use std::path::Path;

use crate::{Card, Fault};
use gpudra_model::PciAddress;

use super::Kernel;

impl Kernel<'_> {
    pub(super) fn probe_intel(&mut self, card: &Card, dir: &Path, drm_index: u32) {
        let memory = u64::from(card.spec.memory_mib) << 20;
        self.intel_memory(card, dir, drm_index, memory);
        let (region, idle) = match card.kernel_driver() {
            Some("xe") => ("vram0", "tile0/gt0/gtidle/idle_residency_ms".into()),
            _ => ("local0", format!("drm/card{drm_index}/gt/gt0/rc6_residency_ms")),
        };
        self.drm_usage(card, dir, drm_index, region);
        // Files cannot count, so these stand still.
        self.tree.text(dir.join(idle), 0);
        self.tree.text(dir.join("hwmon/hwmon0/energy1_input"), 0);
        if card.has(Fault::Wedged) {
            self.tree.text(dir.join("survivability_mode"), "Runtime");
        }
        if let Some(intel) = card.spec.intel.as_ref().filter(|intel| intel.max_vfs > 0) {
            self.tree.text(dir.join("sriov_totalvfs"), intel.max_vfs);
            self.live_attribute(card, dir, "sriov_numvfs", card.vfs);
        }
        for number in 1..=card.vfs {
            let address = PciAddress { device: number >> 3, function: number & 7, ..card.address };
            let Some(function) = self.pci_function(card, address) else { return };
            let drm_index = self.next_drm_index();
            self.drm_device(&function, drm_index);
            self.intel_memory(card, &function, drm_index, memory / u64::from(card.vfs));
            self.tree.link(function.join("physfn"), dir);
            self.tree.link(dir.join(format!("virtfn{}", number - 1)), function);
        }
    }

    /// A simulated node answers no ioctl, so the size is where some real drivers also put it.
    fn intel_memory(&mut self, card: &Card, dir: &Path, drm_index: u32, bytes: u64) {
        match card.kernel_driver() {
            _ if bytes == 0 => {}
            Some("xe") => self.tree.text(dir.join("tile0/physical_vram_size_bytes"), format!("{bytes:#x}")),
            _ => self.tree.text(dir.join(format!("drm/card{drm_index}/lmem_total_bytes")), bytes),
        }
    }
}
