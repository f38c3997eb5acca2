//! What an allocated claim has, and for whom.

use gpudra_model::{Dialect, Pool, Taint};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, DeviceTaint, DeviceToleration, ResourceClaim};
use kube::ResourceExt;

use crate::slices::{api_taint, name_of_pool};

/// One result for each device that the claim was given. A claim that is not allocated has none.
pub fn results_of(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref());
    let results = allocation.and_then(|allocation| allocation.devices.as_ref()?.results.as_deref());
    results.unwrap_or_default().iter()
}

/// The pods that an allocated claim is reserved for, as `namespace/name`. A PodGroup comes as
/// `namespace/podgroups/name`.
pub fn pods_of(claim: &ResourceClaim) -> impl Iterator<Item = String> {
    let namespace = claim.namespace().unwrap_or_default();
    let users = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    users.map(move |user| match user.resource.as_str() {
        "podgroups" => format!("{namespace}/podgroups/{}", user.name),
        _ => format!("{namespace}/{}", user.name),
    })
}

/// The results in `claim` that are from one of gpudra's pools of GPUs on `node`, each with its dialect.
pub fn results_on<'a>(
    node: &'a str,
    claim: &'a ResourceClaim,
) -> impl Iterator<Item = (Dialect, &'a DeviceRequestAllocationResult)> {
    results_in_pools(node, claim).filter_map(|(pool, result)| Some((pool.dialect()?, result)))
}

/// The results in `claim` that are from any of gpudra's pools on `node`, each with its pool.
pub fn results_in_pools<'a>(
    node: &'a str,
    claim: &'a ResourceClaim,
) -> impl Iterator<Item = (Pool, &'a DeviceRequestAllocationResult)> {
    results_of(claim).filter_map(move |result| {
        let pool = Pool::of_driver(&result.driver)?;
        (result.pool == name_of_pool(node, pool)).then_some((pool, result))
    })
}

/// Whether one of `tolerations` covers a taint of gpudra's own.
pub fn tolerates(tolerations: &[DeviceToleration], taint: &Taint) -> bool {
    tolerates_published(tolerations, &api_taint(taint))
}

/// It follows the scheduler's rule, in which an empty key or effect matches any.
pub fn tolerates_published(tolerations: &[DeviceToleration], taint: &DeviceTaint) -> bool {
    let is_empty_or = |field: &Option<String>, text| field.as_deref().is_none_or(|own| own.is_empty() || own == text);
    tolerations.iter().any(|toleration| {
        let matches_value = toleration.operator.as_deref() == Some("Exists")
            || toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
        is_empty_or(&toleration.key, &taint.key) && is_empty_or(&toleration.effect, &taint.effect) && matches_value
    })
}
