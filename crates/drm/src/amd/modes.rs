//! Compute modes, each of which cuts the whole GPU into equal partitions.

use gpudra_model::{Counters, Cut, Engines, Gpu, Handle, Partition};

use super::kfd::{KfdNode, uuid};

/// The kernel's `MAX_XCP`.
const MAX_PARTITIONS: u32 = 8;

pub(super) fn has_partitions(mode: Option<&str>) -> bool {
    mode.is_some_and(|mode| mode != "spx")
}

pub(super) fn partitions(nodes: &[KfdNode], mode: Option<String>) -> Vec<Partition> {
    let profile = match mode {
        None if nodes.iter().all(|node| node.dies == 1) => Some("cpx".to_owned()),
        mode => mode,
    };
    let prefix = profile.as_deref().unwrap_or("part");
    // Older drivers give every partition the GPU's id, which then identifies none of them.
    let is_unique = |id: &u64| nodes.iter().filter(|node| node.unique_id == Some(*id)).count() == 1;
    // The index in the address keeps a partition's name when a sibling is missing. Older kernels do not set it.
    let has_indices = nodes.is_sorted_by(|a, b| a.partition_index < b.partition_index);

    let mut partitions = Vec::new();
    for (position, node) in (0..).zip(nodes) {
        let index = if has_indices { node.partition_index } else { position };
        partitions.push(Partition {
            label: format!("{prefix}-{index}"),
            profile: profile.clone(),
            uuid: node.unique_id.filter(is_unique).and_then(uuid),
            address: None,
            memory: node.memory,
            compute_units: node.compute_units,
            handle: Handle::Drm { render_minor: node.render_minor, kfd: true },
        });
    }
    partitions
}

/// Whether the GPU can go into `mode`, given the kernel's list of `available` modes in lower case.
///
/// Later drivers list only the modes that the memory mode allows. Linux 6.12 lists all of them, which shows in that it
/// lists SPX even where memory is split. Its rules are those of `__aqua_vanjaram_is_valid_mode`.
fn is_valid(gpu: &Gpu, available: &str, mode: &str) -> bool {
    if !available.contains(mode) {
        return false;
    }
    if !available.contains("spx") {
        return true;
    }
    match gpu.details.memory_mode.as_deref() {
        Some("nps2") => mode == "dpx",
        // The MI300A has three ranges of memory in NPS4.
        Some("nps4") if gpu.integrated => mode == "tpx",
        Some("nps4") => mode == "qpx" || mode == "cpx",
        _ => true,
    }
}

/// Adds the cuts of each mode that the GPU can go into, from the coarsest to the finest.
pub(super) fn add_cuts(gpu: &mut Gpu, available: &str) {
    let available = available.to_lowercase();
    let dies = gpu.max_partitions;
    for (mode, count) in [("dpx", 2), ("tpx", 3), ("qpx", 4), ("cpx", dies)] {
        if is_valid(gpu, &available, mode) && (2..=MAX_PARTITIONS).contains(&count) {
            add_mode(gpu, mode, count);
        }
    }
}

/// Cuts of one mode go together, and those of two modes do not. To say so, each cut has a counter of its own that it
/// uses up. It also takes one from the counter of every cut of a coarser mode.
fn add_mode(gpu: &mut Gpu, mode: &str, count: u32) {
    let of_coarser_modes: Counters = gpu.counters.keys().map(|name| (name.clone(), 1)).collect();
    // A counter must be large enough for all cuts of the finest mode.
    let size = u64::from(gpu.max_partitions.max(count));
    for index in 0..count {
        let label = format!("{mode}-{index}");
        gpu.counters.insert(label.clone(), size);
        let mut uses = of_coarser_modes.clone();
        uses.insert(label.clone(), size);
        gpu.cuts.push(Cut {
            profile: mode.into(),
            memory: gpu.memory.map(|memory| memory / u64::from(count)),
            compute_units: gpu.compute_units.map(|units| units / count),
            uses,
            exists: gpu.partition(&label).is_some(),
            engines: Engines::default(),
            label,
        });
    }
}
