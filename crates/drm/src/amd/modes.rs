//! Compute modes, each of which cuts the whole GPU into equal partitions.

use gpudra_model::{Cut, Engines, Gpu, Handle, Partition};

use super::kfd::{KfdNode, uuid};

pub(super) fn partitions(nodes: &[KfdNode], mode: Option<String>) -> Vec<Partition> {
    let profile = mode.or_else(|| nodes.iter().all(|node| node.dies == 1).then(|| "cpx".to_owned()));
    // Older drivers give every partition the GPU's id, which then identifies none of them.
    let own_id = |id: &u64| nodes.iter().filter(|node| node.unique_id == Some(*id)).count() == 1;
    // The index in the address keeps a partition's name when a sibling is missing. Older kernels do not set it.
    let indexed = nodes.is_sorted_by(|a, b| a.partition_index < b.partition_index);
    let partition = |(position, node): (u32, &KfdNode)| Partition {
        label: format!(
            "{}-{}",
            profile.as_deref().unwrap_or("part"),
            if indexed { node.partition_index } else { position }
        ),
        profile: profile.clone(),
        uuid: node.unique_id.filter(own_id).and_then(uuid),
        address: None,
        memory: node.memory,
        compute_units: node.compute_units,
        handle: Handle::Drm { render_minor: node.render_minor, kfd: true },
    };
    (0..).zip(nodes).map(partition).collect()
}

/// Later drivers list only the modes that the memory mode allows. Linux 6.12 lists all, and gives that away by listing
/// SPX where memory is split. Its rules are those of `__aqua_vanjaram_is_valid_mode`.
fn valid_modes(gpu: &Gpu, available: &str) -> String {
    let available = available.to_lowercase();
    let allowed: &[&str] = match gpu.details.memory_mode.as_deref() {
        _ if !available.contains("spx") => return available,
        Some("nps2") => &["dpx"],
        // The MI300A has three ranges of memory in NPS4.
        Some("nps4") if gpu.integrated => &["tpx"],
        Some("nps4") => &["qpx", "cpx"],
        _ => return available,
    };
    available.split(", ").filter(|mode| allowed.contains(mode)).collect::<Vec<_>>().join(", ")
}

/// Partitions of one mode go together, and those of two modes do not. So each partition has a counter that it uses up,
/// and of which every partition of a finer mode takes one.
pub(super) fn add_cuts(gpu: &mut Gpu, available: &str) {
    let (dies, available) = (gpu.max_partitions, valid_modes(gpu, available));
    let modes = [("dpx", 2), ("tpx", 3), ("qpx", 4), ("cpx", dies)];
    for (mode, count) in modes.into_iter().filter(|&(mode, count)| available.contains(mode) && (2..=8).contains(&count))
    {
        let coarser: Vec<_> = gpu.counters.keys().map(|name| (name.clone(), 1)).collect();
        for label in (0..count).map(|index| format!("{mode}-{index}")) {
            let own = (label.clone(), u64::from(dies.max(count)));
            gpu.counters.extend([own.clone()]);
            gpu.cuts.push(Cut {
                profile: mode.into(),
                memory: gpu.memory.map(|memory| memory / u64::from(count)),
                compute_units: gpu.compute_units.map(|units| units / count),
                uses: coarser.iter().cloned().chain([own]).collect(),
                exists: gpu.partition(&label).is_some(),
                engines: Engines::default(),
                label,
            });
        }
    }
}
