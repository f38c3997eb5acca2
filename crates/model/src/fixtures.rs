//! GPUs for unit tests, described as their backends would describe them.

use std::collections::BTreeSet;

use crate::{Counters, Cut, Engines, Gpu, Handle, Partition, Partitioning, PciAddress, PciFunction, Vendor};

const GIB: u64 = 1 << 30;

/// An NVIDIA GPU of which nothing is known, and which cannot be partitioned.
pub(crate) fn plain_gpu(bus: u8) -> Gpu {
    let address = PciAddress { domain: 0, bus, device: 0, function: 0 };
    Gpu::new(PciFunction::new(address, Vendor::Nvidia, 0x2330), Handle::Nvidia { minor: None })
}

/// An AMD or Intel GPU that cannot be partitioned.
pub(crate) fn plain_drm_gpu(vendor: Vendor) -> Gpu {
    let pci = PciFunction::new(plain_gpu(1).pci.address, vendor, 0);
    Gpu::new(pci, Handle::Drm { render_minor: Some(128), kfd: vendor == Vendor::Amd })
}

pub(crate) fn labels(labels: &[&str]) -> BTreeSet<String> {
    labels.iter().map(|&label| label.to_owned()).collect()
}

/// An H100 with MIG off, and some of its profiles.
pub(crate) fn h100() -> Gpu {
    // The name, the compute slices, the memory slices, and the memory slices at which an instance can start.
    let profiles: [(&str, u32, u64, &[u64]); 5] = [
        ("1g.10gb", 1, 1, &[0, 1, 2, 3, 4, 5, 6]),
        ("2g.20gb", 2, 2, &[0, 2, 4]),
        ("3g.40gb", 3, 4, &[0, 4]),
        ("4g.40gb", 4, 4, &[0]),
        ("7g.80gb", 7, 8, &[0]),
    ];
    let memory_slices = |start, count| (start..start + count).map(|slice| (format!("memory-slice-{slice}"), 1));

    let mut gpu = Gpu { partitioning: Partitioning::Mig, max_partitions: 7, memory: Some(80 * GIB), ..plain_gpu(1) };
    gpu.counters = memory_slices(0, 8).collect();
    for (profile, compute_slices, size, starts) in profiles {
        for &start in starts {
            gpu.cuts.push(Cut {
                label: format!("{profile}-{start}"),
                profile: profile.into(),
                memory: Some(size * 10 * GIB),
                compute_units: Some(compute_slices * 16),
                uses: memory_slices(start, size).collect(),
                exists: false,
                engines: Engines::default(),
            });
        }
    }
    gpu
}

/// An H100 with MIG on and these instances.
pub(crate) fn h100_with(instances: &[&str]) -> Gpu {
    let mut gpu = h100();
    make_partitions(&mut gpu, |cut| instances.contains(&cut.label.as_str()));
    gpu
}

/// An MI300X in a memory mode, `nps1` or `nps4`, and a compute mode.
pub(crate) fn mi300x(memory_mode: &str, compute_mode: &str) -> Gpu {
    let mut gpu = plain_drm_gpu(Vendor::Amd);
    gpu.partitioning = Partitioning::Compute;
    gpu.compute_units = Some(304);
    gpu.details.memory_mode = Some(memory_mode.into());
    gpu.set_dies(8);

    let modes = if memory_mode == "nps4" { [("qpx", 4), ("cpx", 8)] } else { [("dpx", 2), ("cpx", 8)] };
    for (mode, count) in modes {
        let of_coarser_modes: Counters = gpu.counters.keys().map(|counter| (counter.clone(), 1)).collect();
        for index in 0..count {
            let label = format!("{mode}-{index}");
            let mut uses = of_coarser_modes.clone();
            uses.insert(label.clone(), 8);
            gpu.counters.insert(label.clone(), 8);
            gpu.cuts.push(Cut {
                label,
                profile: mode.into(),
                memory: None,
                compute_units: Some(304 / count),
                uses,
                exists: false,
                engines: Engines::default(),
            });
        }
    }
    if compute_mode != "spx" {
        make_partitions(&mut gpu, |cut| cut.profile == compute_mode);
    }
    gpu
}

/// An Intel GPU that can have four virtual functions, and has `functions`.
pub(crate) fn flex(functions: u32) -> Gpu {
    let mut gpu = Gpu { partitioning: Partitioning::Sriov, max_partitions: 4, ..plain_drm_gpu(Vendor::Intel) };
    if functions > 0 {
        gpu.partitions = Some((1..=functions).map(|number| partition(format!("vf-{number}"), gpu.handle)).collect());
    }
    gpu
}

fn make_partitions(gpu: &mut Gpu, is_wanted: impl Fn(&Cut) -> bool) {
    let mut partitions = Vec::new();
    for cut in gpu.cuts.iter_mut().filter(|cut| is_wanted(cut)) {
        cut.exists = true;
        partitions.push(Partition {
            profile: Some(cut.profile.clone()),
            memory: cut.memory,
            compute_units: cut.compute_units,
            ..partition(cut.label.clone(), gpu.handle)
        });
    }
    gpu.partitions = Some(partitions);
}

fn partition(label: String, handle: Handle) -> Partition {
    Partition { label, profile: None, uuid: None, address: None, memory: None, compute_units: None, handle }
}
