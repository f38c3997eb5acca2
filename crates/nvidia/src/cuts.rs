//! MIG's profiles and placements, as cuts and the counters that they compete for.

use std::collections::BTreeSet;

use gpudra_model::{Counters, Cut};

use crate::{nvml::Profile, worker::GpuFacts};

/// The profile indices whose instances have the GPU's media engines.
const WITH_MEDIA_ENGINES: [u32; 2] = [7, 8];
const MAX_MEMORY_SLICES: u32 = 16;

/// How much of something an instance of a profile takes.
type Amount = fn(&Profile) -> u32;

/// What instances compete for, beside memory slices and optical flow accelerators, with the name of its counter.
const RESOURCES: [(&str, Amount); 5] = [
    ("compute-slices", |profile| profile.compute_slices),
    ("copy-engines", |profile| profile.engines.copy),
    ("decoders", |profile| profile.engines.decoders),
    ("encoders", |profile| profile.engines.encoders),
    ("jpeg-engines", |profile| profile.engines.jpeg),
];

pub(crate) fn of(gpu: &GpuFacts) -> (Vec<Cut>, Counters) {
    let mut cuts = Vec::new();
    let mut counters = Counters::new();
    let scarce: Vec<_> = RESOURCES.into_iter().filter(|(_, amount)| can_run_out(gpu, *amount)).collect();
    for (profile, instances) in &gpu.mig_profiles {
        let name = name(gpu, profile);
        let mut shared: Counters =
            scarce.iter().map(|(name, amount)| (name.to_string(), amount(profile).into())).collect();
        shared.retain(|_, amount| *amount > 0);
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

/// Whether instances that the other counters allow side by side could want more of something than the GPU has.
///
/// The scheduler pays for each counter, so one is published only where it adds something.
fn can_run_out(gpu: &GpuFacts, amount: Amount) -> bool {
    let profiles = || gpu.mig_profiles.iter().map(|(profile, _)| profile);
    // The largest profile has all that there is.
    let available = profiles().map(amount).max().unwrap_or(0);
    let accelerators = profiles().map(|profile| profile.engines.optical_flow).max().unwrap_or(0);

    // Entry N lists what the instances that fit in the first N memory slices can use together. Each total is a pair of
    // the amount in question and the number of accelerators.
    let mut before = vec![BTreeSet::from([(0_u32, 0_u32)])];
    for end in 1..=MAX_MEMORY_SLICES {
        let mut totals = before.last().cloned().unwrap_or_default();
        for profile in profiles() {
            let ending_here = profile.placements.iter().filter(|(start, size)| start.checked_add(*size) == Some(end));
            for (used, used_accelerators) in ending_here.filter_map(|&(start, _)| before.get(start as usize)).flatten()
            {
                let used = used.saturating_add(amount(profile));
                let used_accelerators = used_accelerators.saturating_add(profile.engines.optical_flow);
                if used_accelerators > accelerators {
                    continue;
                }
                if used > available {
                    return true;
                }
                totals.insert((used, used_accelerators));
            }
        }
        before.push(totals);
    }
    false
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

#[cfg(test)]
mod tests {
    use gpudra_model::{Engines, Gpu, Handle, PciAddress, PciFunction, Vendor};

    use super::*;

    /// An RTX PRO 6000 Blackwell, with the figures of NVIDIA's MIG User Guide.
    fn rtx_pro_6000() -> Gpu {
        // The name, the slices, the most instances, the decoders and as many encoders and JPEG engines, the accelerators.
        let table = [
            ("1g.24gb", 1, 4, 1, 0),
            ("1g.24gb+me.all", 1, 1, 4, 1),
            ("1g.24gb-me", 1, 4, 0, 0),
            ("2g.48gb", 2, 2, 2, 0),
            ("4g.96gb", 4, 1, 4, 1),
        ];
        let mut facts = GpuFacts::default();
        for (id, (name, slices, max_instances, media, optical_flow)) in (0..).zip(table) {
            let profile = Profile {
                index: id,
                id,
                name: Some(name.into()),
                compute_slices: slices,
                max_instances,
                multiprocessors: 46 * slices,
                memory_mib: 24192 * u64::from(slices),
                engines: Engines { copy: slices, decoders: media, encoders: media, jpeg: media, optical_flow },
                placements: (0..4 / slices).map(|place| (place * slices * 3, slices * 3)).collect(),
            };
            facts.mig_profiles.push((profile, Vec::new()));
        }
        let (cuts, counters) = of(&facts);
        let pci = PciFunction::new(PciAddress::default(), Vendor::Nvidia, 0x2bb5);
        Gpu { cuts, counters, ..Gpu::new(pci, Handle::Nvidia { minor: None }) }
    }

    #[test]
    fn an_instance_with_all_media_engines_leaves_room_only_for_those_that_need_none() {
        let gpu = rtx_pro_6000();
        let fit = |labels: &[&str]| gpu.room_beside(labels.iter().map(|label| gpu.cut(label).unwrap())).is_some();
        assert!(!fit(&["1g.24gb+me.all-0", "1g.24gb-3"]));
        assert!(!fit(&["1g.24gb+me.all-0", "2g.48gb-6"]));
        assert!(fit(&["1g.24gb+me.all-0", "1g.24gb-me-3", "1g.24gb-me-6", "1g.24gb-me-9"]));
        assert!(fit(&["1g.24gb-0", "1g.24gb-3", "2g.48gb-6"]));
        assert!(!gpu.counters.contains_key("copy-engines"), "they can never run out");
    }
}
