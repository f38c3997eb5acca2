//! Tells a pod that has a GPU from a device plugin from one that only has the limit.
//!
//! A pod that names its node passes by the scheduler, and the kubelet runs it without a resource that the Node does not
//! list. Any tenant can make such a pod, so it must not take the node's GPUs out of service.

use std::{collections::BTreeSet, path::Path, time::Duration};

use gpudra_controller::{NodeUsers, bounded_request};
use gpudra_host::Host;
use gpudra_model::{Vendor, cause_chain};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::time::timeout;

use crate::pod_resources::list_plugin_pods;

const KUBELET_PATIENCE: Duration = Duration::from_secs(5);

/// Takes out of `users` the pods whose limits have given them nothing. While that cannot be told, they all stay.
///
/// `host` is the node's own `/`.
pub async fn drop_idle_limits(users: &mut NodeUsers, client: &Client, node: &str, host: &Host, kubelet_dir: &Path) {
    if users.of_device_plugins.is_empty() {
        return;
    }
    let evidence = async {
        let node = bounded_request("get the node", Api::<Node>::all(client.clone()).get(node)).await?;
        let holders = timeout(KUBELET_PATIENCE, list_plugin_pods(host, kubelet_dir)).await??;
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>((node, holders))
    };
    match evidence.await {
        Ok((node, holders)) => keep_holders(users, &node, &holders),
        Err(error) => tracing::warn!("every pod with a GPU limit is taken to hold a GPU: {}", cause_chain(&*error)),
    }
}

/// A pod that the kubelet has not started yet may still get a resource that the Node lists.
fn keep_holders(users: &mut NodeUsers, node: &Node, holders: &BTreeSet<(Vendor, String)>) {
    let capacity = node.status.iter().flat_map(|status| status.capacity.iter().flatten());
    let listed: BTreeSet<_> = capacity.filter_map(|(resource, _)| Vendor::of_resource(resource)).collect();
    users.of_device_plugins.retain(|&vendor, pods| {
        pods.retain(|pod| listed.contains(&vendor) || holders.contains(&(vendor, pod.clone())));
        !pods.is_empty()
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_limit_counts_if_the_node_lists_its_resource_or_the_kubelet_has_given_a_device() {
        let pods = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect::<BTreeSet<_>>();
        let of_device_plugins = Vendor::ALL.map(|vendor| (vendor, pods(&["a/one", "a/two"]))).into();
        let mut users = NodeUsers { of_device_plugins, claims: Vec::new() };
        let node = serde_json::from_value(json!({"status": {"capacity": {"amd.com/gpu": "0"}}})).unwrap();

        keep_holders(&mut users, &node, &[(Vendor::Nvidia, "a/two".to_owned())].into());
        let expected = [(Vendor::Nvidia, pods(&["a/two"])), (Vendor::Amd, pods(&["a/one", "a/two"]))];
        assert_eq!(users.of_device_plugins, expected.into());
    }
}
