//! MIG's profiles and placements, as cuts and the counters that they compete for.

use gpudra_model::{Counters, Cut};

use crate::{nvml::Profile, worker::GpuFacts};

/// The profile indices whose instances have the GPU's media engines.
const WITH_MEDIA_ENGINES: [u32; 2] = [7, 8];
const MAX_MEMORY_SLICES: u32 = 16;

pub(crate) fn of(gpu: &GpuFacts) -> (Vec<Cut>, Counters) {
    let (mut cuts, mut counters) = (Vec::new(), Counters::new());
    let counts_compute = can_run_out_of_compute(gpu);
    for (profile, instances) in &gpu.mig_profiles {
        let name = name(gpu, profile);
        let mut shared = Counters::new();
        shared.extend(counts_compute.then(|| ("compute-slices".into(), profile.compute_slices.into())));
        if profile.engines.optical_flow > 0 {
            shared.insert("flow-accelerators".into(), profile.engines.optical_flow.into());
        } else if (profile.max_instances as usize) < profile.placements.len() {
            let limit = format!("profile-{}", profile.id);
            counters.insert(limit.clone(), profile.max_instances.into());
            shared.insert(limit, 1);
        }
        for &(start, size) in &profile.placements {
            let slices = (start..start.saturating_add(size).min(MAX_MEMORY_SLICES))
                .map(|slice| (format!("memory-slice-{slice}"), 1));
            let uses: Counters = slices.chain(shared.clone()).collect();
            // The largest profile uses all that there is.
            for (counter, &amount) in &uses {
                counters.entry(counter.clone()).and_modify(|most| *most = amount.max(*most)).or_insert(amount);
            }
            cuts.push(Cut {
                label: format!("{name}-{start}"),
                profile: name.clone(),
                memory: profile.memory_mib.checked_mul(1 << 20),
                compute_units: Some(profile.multiprocessors),
                uses,
                exists: instances.contains(&start),
                engines: profile.engines,
            });
        }
    }
    (cuts, counters)
}

/// On the GPUs so far, instances that do not overlap always have their compute slices too. The scheduler pays for each
/// counter, so that one is published only where it adds something.
fn can_run_out_of_compute(gpu: &GpuFacts) -> bool {
    let profiles = || gpu.mig_profiles.iter().map(|(profile, _)| profile);
    // For each memory slice, the most compute slices that instances ending before it can have together.
    let mut most = vec![0_u32];
    for end in 1..=MAX_MEMORY_SLICES {
        let ending_here =
            profiles().flat_map(|profile| profile.placements.iter().map(move |&(start, size)| (profile, start, size)));
        let totals = ending_here.filter(|&(_, start, size)| start.checked_add(size) == Some(end));
        let totals = totals
            .filter_map(|(profile, start, _)| Some(most.get(start as usize)?.saturating_add(profile.compute_slices)));
        most.push(totals.chain(most.last().copied()).max().unwrap_or(0));
    }
    most.last().copied() > profiles().map(|profile| profile.compute_slices).max()
}

/// The profile id and the start that a cut's label stands for.
pub(crate) fn placement(gpu: &GpuFacts, label: &str) -> Option<(u32, u32)> {
    let (wanted, start) = label.rsplit_once('-')?;
    let (profile, _) = gpu.mig_profiles.iter().find(|(profile, _)| name(gpu, profile) == wanted)?;
    Some((profile.id, start.parse().ok()?))
}

pub(crate) fn profile_at(gpu: &GpuFacts, start: u32) -> Option<String> {
    gpu.mig_profiles.iter().find(|(_, instances)| instances.contains(&start)).map(|(profile, _)| name(gpu, profile))
}

/// NVIDIA names a profile after its eighths of the GPU's nominal memory.
fn name(gpu: &GpuFacts, profile: &Profile) -> String {
    profile.name.clone().unwrap_or_else(|| {
        let total_mib = (gpu.memory.unwrap_or(0) >> 20).max(1);
        let gigabytes =
            profile.memory_mib.saturating_mul(8).div_ceil(total_mib).saturating_mul(total_mib.div_ceil(1024)) / 8;
        let media = if WITH_MEDIA_ENGINES.contains(&profile.index) { "+me" } else { "" };
        format!("{}g.{gigabytes}gb{media}", profile.compute_slices)
    })
}
