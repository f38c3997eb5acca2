//! The Node labels of the vendors' own labellers, on which existing node selectors rely.

use std::collections::BTreeMap;

use crate::{Gpu, Vendor};

const MAX_LABEL: usize = 63;
/// Every label starts with one of these. The chart's admission policy has the same list.
pub const NODE_LABEL_PREFIXES: [&str; 5] =
    ["nvidia.com/gpu.", "nvidia.com/cuda.", "nvidia.com/mig.capable", "amd.com/gpu.", "beta.amd.com/gpu."];

pub(crate) fn node_labels(gpus: &[&Gpu]) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    for vendor in Vendor::ALL {
        let vendors_gpus: Vec<&Gpu> = gpus.iter().copied().filter(|gpu| gpu.pci.vendor == vendor).collect();
        for (key, value) in vendor.rules().node_labels(&vendors_gpus) {
            let value = label_text(&value);
            if !value.is_empty() {
                labels.insert(key, value);
            }
        }
    }
    labels
}

/// Keeps what is valid in a label's name and in its value. One bad label would make the API server refuse them all.
pub(crate) fn label_text(text: &str) -> String {
    const PUNCTUATION: [char; 3] = ['-', '_', '.'];
    let is_valid = |c: &char| c.is_ascii_alphanumeric() || PUNCTUATION.contains(c);
    let valid: String = text.chars().filter(is_valid).take(MAX_LABEL).collect();
    valid.trim_matches(PUNCTUATION).to_owned()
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
