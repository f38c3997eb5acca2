//! The nodes of the topology that the kernel's compute driver, KFD, shows to ROCm.

use std::{collections::BTreeMap, path::Path};

use gpudra_host::{
    Host,
    sysfs::{self, Fields, ReadError},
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

/// The GPU that each node belongs to, by the node's `gpu_id`.
pub(super) type GpuIds = BTreeMap<u32, PciAddress>;

/// A whole GPU, or one partition of it.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct KfdNode {
    address: PciAddress,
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

impl KfdNode {
    /// `None` for a CPU's node, and for one that has just been removed.
    pub(super) fn read(dir: &Path) -> Result<Option<Self>, ReadError> {
        let properties = Fields::try_read(dir.join("properties"))?;
        // The kernel writes 0 for what it does not know.
        let nonzero_u64 = |key| properties.get::<u64>(key).filter(|&value| value != 0);
        let nonzero_u32 = |key| properties.get::<u32>(key).filter(|&value| value != 0);
        let Some(simds) = nonzero_u32("simd_count") else { return Ok(None) };
        let Some(location) = properties.get::<u32>("location_id") else { return Ok(None) };
        let [slot, bus, ..] = location.to_le_bytes();
        let domain = properties.get("domain").unwrap_or(0);
        let simds_per_unit = nonzero_u32("simd_per_cu");
        Ok(Some(Self {
            address: PciAddress { domain, bus, device: slot >> 3, function: slot & 7 },
            // Drivers put the index either in the top four bits or in the function's.
            partition_index: (location >> 28) | (location & 7),
            gpu_id: sysfs::value(dir.join("gpu_id")),
            device_id: properties.get("device_id").unwrap_or(0),
            render_minor: nonzero_u32("drm_render_minor"),
            compute_units: simds_per_unit.map(|per_unit| simds / per_unit),
            simds_per_unit,
            memory: memory(dir)?,
            hive_id: nonzero_u64("hive_id"),
            unique_id: nonzero_u64("unique_id"),
            dies: properties.get("num_xcc").unwrap_or(1),
            gfx_version: nonzero_u32("gfx_target_version"),
            has_cpu_cores: nonzero_u32("cpu_cores_count").is_some(),
        }))
    }

    /// The GPU that this node belongs to.
    ///
    /// The function bits of its address are a partition's index, but a virtual function's are real. So the PCI function
    /// that has its render node decides. The render nodes of further partitions belong to no PCI function.
    pub(super) fn gpu(&self, host: &Host) -> PciAddress {
        self.function_of_render_node(host).unwrap_or(PciAddress { function: 0, ..self.address })
    }

    fn function_of_render_node(&self, host: &Host) -> Option<PciAddress> {
        let link = host.local(format!("/sys/class/drm/renderD{}/device", self.render_minor?));
        sysfs::link_name(link)?.parse().ok()
    }

    /// The version 90402 is `gfx942`, and 90010 is `gfx90a`.
    pub(super) fn gfx_target(&self) -> Option<String> {
        let version = self.gfx_version?;
        let major = version / 10000;
        let minor = version / 100 % 100;
        let stepping = version % 100;
        Some(format!("gfx{major}{minor:x}{stepping:x}"))
    }

    pub(super) fn is_apu(&self) -> bool {
        self.has_cpu_cores
            || self.device_id == MI300A
            || self.gfx_version.is_some_and(|version| APU_TARGETS.contains(&version))
    }
}

fn memory(node: &Path) -> Result<Option<u64>, ReadError> {
    let mut sizes = Vec::new();
    for (_, dir) in sysfs::try_numbered(node.join("mem_banks"), "")? {
        let bank = Fields::try_read(dir.join("properties"))?;
        let is_own = bank.get("heap_type").is_none_or(|heap| FRAME_BUFFER_HEAPS.contains(&heap));
        if is_own && let Some(size) = bank.get("size_in_bytes") {
            sizes.push(size);
        }
    }
    Ok(sizes.into_iter().reduce(u64::saturating_add))
}

/// A GPU's nodes have the same number of dies together in every compute mode.
pub(super) fn dies(nodes: &[KfdNode]) -> u32 {
    nodes.iter().map(|node| u32::from(node.dies)).sum()
}

/// The form that `rocminfo` prints and `ROCR_VISIBLE_DEVICES` takes.
pub(super) fn uuid(unique_id: u64) -> Option<String> {
    (unique_id != 0).then(|| format!("GPU-{unique_id:016x}"))
}
