//! Joins a GPU's PCI attributes and its KFD nodes into one description.

use gpudra_host::{
    Host, PciGpu,
    sysfs::{self, ReadError},
};
use gpudra_model::{Details, Gpu, Handle, Partitioning, PciFunction, Version};

use super::{
    kfd::{self, KfdNode},
    modes,
};

/// What amdgpu shows in a GPU's PCI folder.
#[derive(Default)]
pub(super) struct Attributes {
    pub(super) product_name: Option<String>,
    /// The compute mode, in lower case: `spx`.
    pub(super) mode: Option<String>,
    /// The compute modes as the kernel lists them, unless it lists only SPX.
    available_modes: Option<String>,
    memory_mode: Option<String>,
    unique_id: Option<u64>,
    vram: Option<u64>,
    render_minor: Option<u32>,
}

impl Attributes {
    /// A file that is missing is a feature that the GPU lacks. One that cannot be read is an error.
    pub(super) fn read(pci: &PciGpu) -> Result<Self, ReadError> {
        let text = |name: &str| sysfs::try_text(pci.dir.join(name));
        let mode = text("current_compute_partition")?.map(|mode| mode.to_lowercase());
        Ok(Self {
            product_name: text("product_name")?,
            // The driver says UNKNOWN for a mode that it has no name for.
            mode: mode.filter(|mode| mode.ends_with("px")),
            available_modes: text("available_compute_partition")?.filter(|modes| modes != "SPX"),
            memory_mode: text("current_memory_partition")?.map(|mode| mode.to_lowercase()),
            unique_id: text("unique_id")?.and_then(|id| u64::from_str_radix(&id, 16).ok()),
            vram: sysfs::try_value(pci.dir.join("mem_info_vram_total"))?,
            render_minor: pci.render_minor,
        })
    }
}

/// Either source may be all that there is: old cards have no KFD node, and a sandbox may show only KFD.
pub(super) fn describe(host: &Host, function: PciFunction, attributes: Attributes, nodes: &[KfdNode]) -> Gpu {
    let first = nodes.first();
    let handle =
        Handle::Drm { render_minor: attributes.render_minor.or_else(|| first?.render_minor), kfd: first.is_some() };
    let unique_id = attributes.unique_id.or_else(|| first?.unique_id);
    // On an APU the banks are what ROCm can allocate, and the VRAM is only the firmware's carve-out.
    let memory_in_banks = nodes.iter().filter_map(|node| node.memory).reduce(u64::saturating_add);
    let details = Details {
        driver_version: sysfs::text(host.local("/sys/module/amdgpu/version")),
        simds_per_unit: first.and_then(|node| node.simds_per_unit),
        memory_mode: attributes.memory_mode,
        ..Details::default()
    };
    let mut gpu = Gpu {
        product_name: attributes.product_name,
        arch: first.and_then(KfdNode::gfx_target),
        uuid: unique_id.and_then(kfd::uuid),
        driver_version: details.driver_version.as_deref().and_then(Version::from_vendor),
        integrated: first.is_some_and(KfdNode::is_apu),
        link_group: first.and_then(|node| node.hive_id).map(|hive| hive.to_string()),
        memory: memory_in_banks.or(attributes.vram),
        compute_units: nodes.iter().filter_map(|node| node.compute_units).reduce(u32::saturating_add),
        details,
        ..Gpu::new(function, handle)
    };

    let is_partitioned = nodes.len() > 1 || modes::has_partitions(attributes.mode.as_deref());
    if is_partitioned {
        gpu.partitions = Some(modes::partitions(nodes, attributes.mode));
    }
    if is_partitioned || attributes.available_modes.is_some() {
        gpu.partitioning = Partitioning::Compute;
    }
    gpu.set_dies(kfd::dies(nodes));
    if gpu.partitioning == Partitioning::Compute {
        modes::add_cuts(&mut gpu, &attributes.available_modes.unwrap_or_default());
    }
    gpu
}
