//! Pools that lack a slice. The scheduler fails `allocationMode: All` on such a pool, and from 1.35 takes nothing of it.

use std::collections::BTreeMap;

use gpudra_model::Pool;
use k8s_openapi::api::resource::v1::ResourceSliceSpec;

use super::explanation::{Cause, Explanation};
use crate::{catalog::newest_slices, snapshot::Snapshot};

/// Names the first incomplete one of gpudra's pools whose slices `matter`.
pub(super) fn incomplete(snapshot: &Snapshot, matter: impl Fn(&ResourceSliceSpec) -> bool) -> Option<Explanation> {
    let mut by_pool = BTreeMap::<_, Vec<_>>::new();
    for slice in newest_slices(&snapshot.slices) {
        if Pool::of(&slice.driver, &slice.pool.name).is_some() && matter(slice) {
            by_pool.entry(&slice.pool.name).or_default().push(slice.pool.resource_slice_count);
        }
    }
    by_pool.into_iter().find_map(|(pool, counts)| {
        let (present, expected) = (counts.len() as i64, *counts.first()?);
        let message =
            format!("The pool {pool} has {present} of its {expected} slices, so the scheduler cannot rely on it");
        let cure = "Ask again in a moment; if it stays so, run `gpudra doctor` in that node's gpudra pod";
        (present < expected).then(|| Cause::DriverNotReady.says(message, cure))
    })
}
