use std::path::{Path, PathBuf};

use crate::{AmdGpu, Card, Fault};

use super::{Kernel, RENDER_GROUP, major};

const KFD: &str = "sys/devices/virtual/kfd/kfd";
const DIES: u32 = 8;

impl Kernel<'_> {
    pub(super) fn probe_amd(&mut self, card: &Card, drm_index: u32) {
        // Seven partition devices exist in every mode. Only those with a KFD node are live.
        let spares = if card.mode.is_some() { DIES - 1 } else { 0 };
        let drm_indices: Vec<_> = [drm_index].into_iter().chain((0..spares).map(|_| self.next_drm_index())).collect();
        let Some(dir) = self.pci_function(card, card.address) else { return };
        self.card_drm_device(card, &dir, drm_index);
        let (Some("amdgpu"), Some(amd)) = (card.kernel_driver(), &card.spec.amd) else { return };

        self.load_amdgpu_module();
        self.amdgpu_attributes(card, amd, &dir);
        self.drm_usage(card, &dir, drm_index, if amd.apu { "gtt" } else { "vram" });
        for &index in &drm_indices[1..] {
            self.drm_device(&PathBuf::from(format!("sys/devices/platform/amdgpu_xcp_{index}")), index);
        }
        let count = AmdGpu::MODES.iter().find(|(mode, _)| Some(*mode) == card.mode.as_deref()).map_or(1, |mode| mode.1);
        for (partition, &drm_index) in (0..count).zip(&drm_indices) {
            self.kfd_node(card, amd, (partition, count), drm_index);
        }
    }

    fn load_amdgpu_module(&mut self) {
        if let Some(version) = &self.state.machine.amdgpu_version {
            self.tree.text("sys/module/amdgpu/version", version);
        }
        self.tree.text(format!("{KFD}/dev"), format!("{}:0", major("kfd")));
        self.tree.text(format!("{KFD}/topology/nodes/0/properties"), "cpu_cores_count 16\nsimd_count 0");
        self.tree.link("sys/class/kfd/kfd", KFD);
        self.tree.node("dev/kfd", major("kfd"), 0, Some(RENDER_GROUP));
    }

    fn amdgpu_attributes(&mut self, card: &Card, amd: &AmdGpu, dir: &Path) {
        self.tree.text(dir.join("mem_info_vram_total"), u64::from(card.spec.memory_mib) << 20);
        self.tree.text(dir.join("mem_info_gtt_total"), u64::from(amd.gtt_mib) << 20);
        let (in_vram, in_gtt) = if amd.apu { (0, card.load.memory()) } else { (card.load.memory(), 0) };
        self.tree.text(dir.join("mem_info_vram_used"), in_vram);
        self.tree.text(dir.join("mem_info_gtt_used"), in_gtt);
        self.tree.text(dir.join("gpu_busy_percent"), card.load.percent);
        self.tree.text(dir.join("hwmon/hwmon0/power1_average"), card.load.watts() * 1_000_000);
        if !amd.apu {
            self.tree.text(dir.join("product_name"), card.spec.name.as_deref().unwrap_or_default());
            self.tree.text(dir.join("unique_id"), format!("{:016x}", unique_id(card, amd)));
            self.tree.text(dir.join("ras/umc_err_count"), format!("ue: {}\nce: 3", u8::from(card.has(Fault::Ecc))));
        }
        if let Some(mode) = &card.mode {
            self.live_attribute(card, dir, "current_compute_partition", mode.to_uppercase());
            self.tree.text(dir.join("available_compute_partition"), "SPX, DPX, QPX, CPX");
            self.tree.text(dir.join("current_memory_partition"), "NPS1");
        }
    }

    fn kfd_node(&mut self, card: &Card, amd: &AmdGpu, (partition, count): (u32, u32), drm_index: u32) {
        self.kfd_nodes += 1;
        let (dir, address) = (format!("{KFD}/topology/nodes/{}", self.kfd_nodes), card.address);
        let location = u32::from(address.bus) << 8 | u32::from(address.device << 3 | address.function) | partition;
        let properties: [(&str, u64); 12] = [
            ("cpu_cores_count", 0),
            ("simd_count", u64::from(amd.compute_units / count) * u64::from(amd.simds_per_unit)),
            ("simd_per_cu", amd.simds_per_unit.into()),
            ("gfx_target_version", amd.gfx_target_version.into()),
            ("vendor_id", card.spec.pci_id.vendor.into()),
            ("device_id", card.spec.pci_id.device.into()),
            ("location_id", location.into()),
            ("domain", address.domain.into()),
            ("drm_render_minor", (128 + drm_index).into()),
            ("hive_id", amd.hive),
            ("unique_id", unique_id(card, amd)),
            ("num_xcc", card.mode.as_ref().map_or(1, |_| DIES / count).into()),
        ];
        self.tree.text(format!("{dir}/properties"), properties.map(|(key, value)| format!("{key} {value}")).join("\n"));
        let mib = if amd.apu { card.spec.memory_mib.max(amd.gtt_mib) } else { card.spec.memory_mib };
        let bank = format!("heap_type 1\nsize_in_bytes {}", (u64::from(mib) << 20) / u64::from(count));
        self.tree.text(format!("{dir}/mem_banks/0/properties"), bank);
    }
}

fn unique_id(card: &Card, amd: &AmdGpu) -> u64 {
    if amd.apu { 0 } else { 0xa3d0 << 48 | card.serial() }
}
