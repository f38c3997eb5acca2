//! Finds GPUs that would be offered twice, if gpudra published them now.

use std::collections::BTreeSet;

use gpudra_model::{Dialect, Vendor};
use k8s_openapi::api::resource::v1::{Device, ResourceSlice};

/// The vendors whose GPUs are already in this node's slices under another driver or pool than gpudra is to use for
/// them. gpudra must not offer those GPUs until such slices are gone, or one GPU could be allocated twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overlap {
    /// In slices of the vendor's own driver.
    pub by_rivals: BTreeSet<Vendor>,
    /// In gpudra's own slices, from before a change of dialect.
    pub by_ourselves: BTreeSet<Vendor>,
}

impl Overlap {
    /// `dialects` are the vendors whose GPUs gpudra is to offer in their own dialect.
    pub(crate) fn find<'a>(slices: impl Iterator<Item = &'a ResourceSlice>, dialects: &BTreeSet<Vendor>) -> Self {
        let mut overlap = Self::default();
        for ResourceSlice { spec, .. } in slices {
            let devices = spec.devices.as_deref().unwrap_or_default();
            match Dialect::of_pool(&spec.driver, &spec.pool.name) {
                None => {
                    if let Some(Dialect::Of(vendor)) = Dialect::of_driver(&spec.driver)
                        && !devices.is_empty()
                    {
                        overlap.by_rivals.insert(vendor);
                    }
                }
                Some(Dialect::Of(vendor)) => {
                    if !dialects.contains(&vendor) {
                        overlap.by_ourselves.insert(vendor);
                    }
                }
                Some(Dialect::Native) => {
                    let vendors = devices.iter().filter_map(vendor_of);
                    overlap.by_ourselves.extend(vendors.filter(|vendor| dialects.contains(vendor)));
                }
            }
        }
        overlap
    }
}

fn vendor_of(native_device: &Device) -> Option<Vendor> {
    let attribute = native_device.attributes.as_ref()?.get("vendor")?;
    attribute.string.as_ref()?.parse().ok()
}
