//! What a device plugin leaves on a Node when it is removed.

use gpudra_model::{Problem, Reason, Vendor, Version};
use k8s_openapi::api::core::v1::Node;

/// From this version on, the scheduler lets a DRA driver serve a resource that the Node lists at 0 (kubernetes#133784).
const HARMLESS_FROM: Version = Version::new(1, 35, 0);

/// A resource that a Node lists at 0, so that the scheduler gives pods with that limit no GPU of gpudra's there.
#[non_exhaustive]
pub struct Leftover<'a> {
    pub resource: &'a str,
    pub vendor: Vendor,
    pub problem: Problem,
}

/// It takes the kubelet's version for the scheduler's.
pub fn left_over_resources(node: &Node) -> impl Iterator<Item = Leftover<'_>> {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let version = info.and_then(|info| Version::from_kubernetes(&info.kubelet_version));
    let is_harmful = version.is_none_or(|version| version < HARMLESS_FROM);
    let name = node.metadata.name.as_deref().unwrap_or_default();

    let allocatable = node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
    allocatable.filter(move |(_, amount)| is_harmful && amount.0 == "0").filter_map(move |(resource, _)| {
        let cause = format!("a device plugin has left {resource}: 0 on node {name}, so that limit gets no GPU there");
        let problem = Problem::new(Reason::ResourceLeftOver, cause);
        Some(Leftover { resource, vendor: Vendor::of_resource(resource)?, problem })
    })
}
