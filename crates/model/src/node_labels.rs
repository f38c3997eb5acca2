//! The Node labels of NVIDIA's GPU Feature Discovery and AMD's labeller, on which existing node selectors rely.

use std::collections::BTreeMap;

use crate::{Gpu, Partitioning, Vendor};

const MAX_LABEL: usize = 63;
/// Every label starts with one of these. The chart's admission policy has the same list.
pub const NODE_LABEL_PREFIXES: [&str; 5] =
    ["nvidia.com/gpu.", "nvidia.com/cuda.", "nvidia.com/mig.capable", "amd.com/gpu.", "beta.amd.com/gpu."];

type Facts = Vec<(&'static str, Option<String>)>;

pub(crate) fn node_labels(gpus: &[&Gpu]) -> BTreeMap<String, String> {
    let of = |vendor| gpus.iter().copied().filter(|gpu| gpu.pci.vendor == vendor).collect::<Vec<_>>();
    let all = nvidia(&of(Vendor::Nvidia)).into_iter().chain(amd(&of(Vendor::Amd)));
    all.map(|(key, value)| (key, label_text(&value))).filter(|(_, value)| !value.is_empty()).collect()
}

/// A label holds one model, so on a mixed node they speak of the most numerous.
fn nvidia(gpus: &[&Gpu]) -> Vec<(String, String)> {
    let count = |gpu: &Gpu| gpus.iter().filter(|other| other.product_name == gpu.product_name).count();
    let Some(gpu) = gpus.iter().rev().max_by_key(|gpu| count(gpu)) else { return Vec::new() };
    let driver = |part| Some(gpu.details.driver_version.as_ref()?.split('.').nth(part)?.to_owned());
    let (capability, cuda) = (gpu.compute_capability, gpu.cuda_version);
    let (cuda_major, cuda_minor) = (cuda.map(|cuda| cuda.major.to_string()), cuda.map(|cuda| cuda.minor.to_string()));
    let facts: Facts = vec![
        ("gpu.present", Some("true".into())),
        ("gpu.product", gpu.product_name.as_ref().map(|name| name.replace(' ', "-"))),
        ("gpu.count", Some(count(gpu).to_string())),
        ("gpu.memory", gpu.memory.map(|bytes| (bytes >> 20).to_string())),
        ("gpu.family", gpu.arch.as_ref().map(|arch| if arch == "ada" { "ada-lovelace".into() } else { arch.clone() })),
        ("gpu.compute.major", capability.map(|version| version.major.to_string())),
        ("gpu.compute.minor", capability.map(|version| version.minor.to_string())),
        ("mig.capable", Some((gpu.partitioning == Partitioning::Mig).to_string())),
        ("cuda.driver-version.full", gpu.details.driver_version.clone()),
        ("cuda.driver-version.major", driver(0)),
        ("cuda.driver-version.minor", driver(1)),
        ("cuda.driver-version.revision", driver(2)),
        ("cuda.driver.major", driver(0)),
        ("cuda.driver.minor", driver(1)),
        ("cuda.driver.rev", driver(2)),
        ("cuda.runtime-version.full", cuda.map(|cuda| format!("{}.{}", cuda.major, cuda.minor))),
        ("cuda.runtime-version.major", cuda_major.clone()),
        ("cuda.runtime-version.minor", cuda_minor.clone()),
        ("cuda.runtime.major", cuda_major),
        ("cuda.runtime.minor", cuda_minor),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((format!("nvidia.com/{name}"), value?))).collect()
}

/// A fact on which all GPUs agree is `KEY=VALUE`. Otherwise, and always under `beta`, each value is `KEY.VALUE=COUNT`.
fn amd(gpus: &[&Gpu]) -> Vec<(String, String)> {
    let mut counts = BTreeMap::<_, BTreeMap<_, u32>>::new();
    for (name, value) in gpus.iter().flat_map(|gpu| amd_facts(gpu)).filter_map(|(name, value)| Some((name, value?))) {
        *counts.entry(name).or_default().entry(value).or_default() += 1;
    }
    let mut labels = Vec::new();
    for (name, values) in counts {
        let is_beta_too = !name.contains("version") && !name.contains("partition");
        for domain in ["amd.com"].into_iter().chain(is_beta_too.then_some("beta.amd.com")) {
            for (value, count) in &values {
                labels.extend((values.len() == 1).then(|| (format!("{domain}/gpu.{name}"), value.clone())));
                if values.len() > 1 || domain != "amd.com" {
                    labels
                        .push((format!("{domain}/{}", label_text(&format!("gpu.{name}.{value}"))), count.to_string()));
                }
            }
        }
    }
    labels
}

fn amd_facts(gpu: &Gpu) -> Facts {
    let can_partition = gpu.partitioning == Partitioning::Compute;
    let mode = gpu.partitions.iter().flatten().find_map(|partition| partition.profile.as_deref()).unwrap_or("spx");
    let simds = gpu.compute_units.zip(gpu.details.simds_per_unit).map(|(units, each)| units.saturating_mul(each));
    vec![
        ("device-id", Some(format!("{:04x}", gpu.pci.id.device))),
        ("product-name", gpu.product_name.as_ref().map(|name| name.replace(' ', "_"))),
        ("family", gpu.arch.as_deref().and_then(amd_family).map(str::to_owned)),
        ("vram", gpu.memory.map(|bytes| format!("{}G", bytes.saturating_add(1 << 29) >> 30))),
        ("cu-count", gpu.compute_units.map(|units| units.to_string())),
        ("simd-count", simds.map(|simds| simds.to_string())),
        ("driver-version", gpu.details.driver_version.clone()),
        ("compute-partitioning-supported", Some(can_partition.to_string())),
        ("memory-partitioning-supported", Some(gpu.details.memory_mode.is_some().to_string())),
        ("compute-memory-partition", gpu.details.memory_mode.as_ref().map(|memory| format!("{mode}_{memory}"))),
    ]
}

/// The kernel's `AMDGPU_FAMILY_…` for a gfx target.
fn amd_family(arch: &str) -> Option<&'static str> {
    let target = arch.strip_prefix("gfx")?;
    Some(match (target, &target[..target.floor_char_boundary(target.len().saturating_sub(1))]) {
        ("801" | "810", _) => "CZ",
        ("902" | "909" | "90c", _) => "RV",
        ("1033", _) => "VGH",
        ("1035", _) => "YC",
        ("1036", _) => "GC_10_3_6",
        ("1037", _) => "GC_10_3_7",
        ("1103", _) => "GC_11_0_1",
        (_, "80") => "VI",
        (_, "90" | "94" | "95") => "AI",
        (_, "101" | "103") => "NV",
        (_, "110") => "GC_11_0_0",
        (_, "115") => "GC_11_5_0",
        (_, "120") => "GC_12_0_0",
        _ => return None,
    })
}

/// What is valid in a label's name and in its value. One bad label would void them all.
fn label_text(text: &str) -> String {
    let valid: String =
        text.chars().filter(|&c| c.is_ascii_alphanumeric() || "-_.".contains(c)).take(MAX_LABEL).collect();
    valid.trim_matches(['-', '_', '.']).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::plain_gpu;

    #[test]
    fn unlike_amd_gpus_are_counted_by_value_and_odd_names_are_made_valid() {
        let [first, second] = [12, 104].map(|units| {
            let mut gpu = Gpu { compute_units: Some(units), product_name: Some("[A \"b\"]\n".into()), ..plain_gpu(1) };
            gpu.pci.vendor = Vendor::Amd;
            gpu
        });
        let labels = node_labels(&[&first, &second, &second]);
        let value = |key: &str| labels.get(&format!("amd.com/gpu.{key}")).map(String::as_str);
        assert_eq!(
            ["cu-count", "cu-count.12", "cu-count.104", "product-name"].map(value),
            [None, Some("1"), Some("2"), Some("A_b")]
        );
        assert!(labels.keys().all(|key| NODE_LABEL_PREFIXES.iter().any(|prefix| key.starts_with(prefix))));
    }
}
