//! What an allocated claim has, and for whom.

use gpudra_model::Dialect;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kube::ResourceExt;

use crate::slices::pool_name;

/// One result for each device that the claim was given. A claim that is not allocated has none.
pub fn results_of(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref());
    let results = allocation.and_then(|allocation| allocation.devices.as_ref()?.results.as_deref());
    results.unwrap_or_default().iter()
}

/// The pods that an allocated claim is reserved for, as `namespace/name`.
pub fn pods_of(claim: &ResourceClaim) -> impl Iterator<Item = String> {
    let namespace = claim.namespace().unwrap_or_default();
    let pods = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    pods.map(move |pod| format!("{namespace}/{}", pod.name))
}

/// The results in `claim` that are from one of gpudra's pools on `node`, each with its dialect.
pub fn results_on<'a>(
    node: &'a str,
    claim: &'a ResourceClaim,
) -> impl Iterator<Item = (Dialect, &'a DeviceRequestAllocationResult)> {
    results_of(claim).filter_map(move |result| {
        let dialect = Dialect::of_driver(&result.driver)?;
        (result.pool == pool_name(node, dialect)).then_some((dialect, result))
    })
}
