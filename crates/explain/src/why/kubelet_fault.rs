//! A kubelet with kubernetes#135901 stops at the first of a pod's claims that it has prepared for another pod.

use gpudra_model::Version;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    explanation::{Cause, Explanation},
    inquiry::Inquiry,
};

/// For a pod on `node`. It may hang, or run without the devices of the claims that were skipped.
pub(super) fn explain(inquiry: &Inquiry, node: &str) -> Option<Explanation> {
    let version = kubelet_version(inquiry, node)?;
    if version >= Version::new(1, 34, 4) && version != Version::new(1, 35, 0) {
        return None;
    }

    let pod = &inquiry.case.pod;
    let entries = pod.spec.as_ref()?.resource_claims.as_deref()?;
    entries.array_windows().find_map(|[shared, later]| {
        let claim = inquiry.case.claims.get(shared.resource_claim_name.as_ref()?)?;
        let other = inquiry.users_of(claim).find(|other| may_have_come_first(other, pod, node))?;
        let message = format!(
            "The pod may lack the devices of its claim {}, because it shares the claim {} with {} on its node, and a \
             kubelet of {version} prepares no claim after one that is prepared already (kubernetes#135901)",
            later.name,
            shared.name,
            other.name_any()
        );
        let cure =
            format!("Put {} last in the pod's resourceClaims, or upgrade the kubelet to 1.34.4 or 1.35.1", shared.name);
        Some(Cause::KubeletFault.says(message, cure))
    })
}

/// A tenant may not read the kubelet's version, which is usually the API server's.
fn kubelet_version(inquiry: &Inquiry, name: &str) -> Option<Version> {
    let node = inquiry.case.nodes.iter().flatten().find(|node| node.name_any() == name);
    let info = node.and_then(|node| node.status.as_ref()?.node_info.as_ref());
    info.and_then(|info| Version::from_kubernetes(&info.kubelet_version)).or(inquiry.version)
}

/// The first pod on a node gets all its claims. Start times are in whole seconds, so two equal ones leave the order open.
fn may_have_come_first(other: &Pod, pod: &Pod, node: &str) -> bool {
    let start_of = |pod: &Pod| pod.status.as_ref()?.start_time.clone();
    let is_later = start_of(other).zip(start_of(pod)).is_some_and(|(its_start, own_start)| its_start > own_start);
    let is_on_the_node = other.spec.as_ref().and_then(|spec| spec.node_name.as_deref()) == Some(node);
    other.metadata.name != pod.metadata.name && is_on_the_node && !is_later
}
