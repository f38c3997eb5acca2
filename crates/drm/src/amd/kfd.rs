//! The topology that the kernel's compute driver, KFD, shows to ROCm.

use std::path::Path;

use gpudra_host::{
    Host,
    sysfs::{self, Fields},
};
use gpudra_model::PciAddress;

/// The `gfx_target_version` of each APU. Current kernels have no flag that says so.
const APU_TARGETS: [u32; 17] = [
    70000, 70003, 80001, 80100, 90002, 90009, 90012, 100103, 100303, 100305, 100306, 100307, 110003, 110500, 110501,
    110502, 110503,
];
/// An APU that shares its gfx target with the discrete MI300X.
const MI300A: u16 = 0x74a0;
/// The `heap_type`s of a GPU's own memory: the part that the CPU can see, and the rest.
const FRAME_BUFFER_HEAPS: [u32; 2] = [1, 2];

/// A GPU, or one partition of it.
pub(super) struct KfdNode {
    pub(super) address: PciAddress,
    pub(super) partition_index: u32,
    /// The name by which the files of a process refer to it.
    pub(super) gpu_id: Option<u32>,
    pub(super) device_id: u16,
    pub(super) render_minor: Option<u32>,
    pub(super) compute_units: Option<u32>,
    pub(super) simds_per_unit: Option<u32>,
    pub(super) memory: Option<u64>,
    pub(super) hive_id: Option<u64>,
    pub(super) unique_id: Option<u64>,
    pub(super) dies: u8,
    gfx_version: Option<u32>,
    has_cpu_cores: bool,
}

pub(super) fn gpu_nodes(host: &Host) -> Vec<KfdNode> {
    let nodes = sysfs::numbered(host.local("/sys/class/kfd/kfd/topology/nodes"), "");
    nodes.iter().filter_map(|(_, dir)| KfdNode::read(dir)).collect()
}

impl KfdNode {
    fn read(dir: &Path) -> Option<Self> {
        let properties = Fields::read(dir.join("properties"));
        let nonzero = |key| properties.get::<u64>(key).filter(|&value| value != 0);
        let small = |key| u32::try_from(nonzero(key)?).ok();
        let simds = small("simd_count")?;
        let location: u32 = properties.get("location_id")?;
        let [slot, bus, ..] = location.to_le_bytes();
        let domain = properties.get("domain").unwrap_or(0);
        Some(Self {
            address: PciAddress { domain, bus, device: slot >> 3, function: slot & 7 },
            partition_index: (location >> 28) | (location & 7),
            gpu_id: sysfs::value(dir.join("gpu_id")),
            device_id: properties.get("device_id").unwrap_or(0),
            render_minor: small("drm_render_minor"),
            compute_units: small("simd_per_cu").map(|per_unit| simds / per_unit),
            simds_per_unit: small("simd_per_cu"),
            memory: memory(dir),
            hive_id: nonzero("hive_id"),
            unique_id: nonzero("unique_id"),
            dies: properties.get("num_xcc").unwrap_or(1),
            gfx_version: small("gfx_target_version"),
            has_cpu_cores: nonzero("cpu_cores_count").is_some(),
        })
    }

    pub(super) fn gfx_target(&self) -> Option<String> {
        self.gfx_version.map(|version| format!("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100))
    }

    pub(super) fn is_apu(&self) -> bool {
        self.has_cpu_cores
            || self.device_id == MI300A
            || self.gfx_version.is_some_and(|version| APU_TARGETS.contains(&version))
    }
}

fn memory(node: &Path) -> Option<u64> {
    sysfs::numbered(node.join("mem_banks"), "")
        .iter()
        .map(|(_, bank)| Fields::read(bank.join("properties")))
        .filter(|bank| bank.get("heap_type").is_none_or(|heap| FRAME_BUFFER_HEAPS.contains(&heap)))
        .filter_map(|bank| bank.get("size_in_bytes"))
        .reduce(u64::saturating_add)
}

/// The form that `rocminfo` prints and `ROCR_VISIBLE_DEVICES` takes.
pub(super) fn uuid(unique_id: u64) -> Option<String> {
    (unique_id != 0).then(|| format!("GPU-{unique_id:016x}"))
}
