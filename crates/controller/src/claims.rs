//! Finds the claims that have a node's devices. Claims cannot be selected by node, and pods can.

use std::collections::{BTreeMap, BTreeSet};

use gpudra_model::{Dialect, Vendor};
use k8s_openapi::api::{
    core::v1,
    resource::v1::{DeviceRequestAllocationResult, ResourceClaim},
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, ListParams, Object},
};
use serde::Deserialize;

use crate::{get_object, list_objects, pool_name, request};

const PAGE: u32 = 500;

#[derive(Default)]
pub struct NodeUsers {
    pub claims: Vec<ResourceClaim>,
    /// The pods that have a vendor's GPUs from a device plugin, by namespace and name.
    pub of_device_plugins: BTreeMap<Vendor, BTreeSet<String>>,
}

/// Only what says which devices a pod has, for a node's pods can come to megabytes.
type Pod = Object<PodSpec, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Vec<ClaimName>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    resources: Resources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    resource_claim_statuses: Vec<ClaimName>,
    extended_resource_claim_status: Option<ClaimName>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimName {
    resource_claim_name: Option<String>,
}

pub fn results_of(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref());
    allocation.and_then(|allocation| allocation.devices.as_ref()?.results.as_ref()).into_iter().flatten()
}

/// The pods that an allocated claim is reserved for, as `namespace/name`.
pub fn pods_of(claim: &ResourceClaim) -> impl Iterator<Item = String> {
    let pods = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
    pods.map(|pod| format!("{}/{}", claim.namespace().unwrap_or_default(), pod.name))
}

/// The results in `claim` that are from one of gpudra's pools on `node`, each with its dialect.
pub fn results_on<'a>(
    node: &'a str,
    claim: &'a ResourceClaim,
) -> impl Iterator<Item = (Dialect, &'a DeviceRequestAllocationResult)> {
    results_of(claim).filter_map(move |result| {
        Dialect::of_driver(&result.driver).filter(|&dialect| result.pool == pool_name(node, dialect)).zip(Some(result))
    })
}

/// What the live pods of `node` use. Claims that are `known`, by namespace and name, are not fetched.
///
/// A claim is allocated a moment before its pod is bound, or longer if the binding fails. `thorough` looks for those
/// too, but only while the cluster's claims fit one page: no node may make a request that grows with the cluster.
pub async fn node_users(
    client: &Client,
    node: &str,
    known: impl Fn(&str, &str) -> bool,
    thorough: bool,
) -> Result<NodeUsers, String> {
    let live =
        ListParams::default().fields(&format!("spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"));
    let pods = Api::<Pod>::all_with(client.clone(), &ApiResource::erase::<v1::Pod>(&()));
    let (mut users, mut names) = (NodeUsers::default(), BTreeSet::new());
    for Pod { metadata, spec, status, .. } in request("list pods", list_objects(&pods, &live)).await? {
        let (namespace, status) = (metadata.namespace.unwrap_or_default(), status.unwrap_or_default());
        if status.extended_resource_claim_status.is_none() {
            let limits =
                spec.containers.iter().chain(&spec.init_containers).flat_map(|container| &container.resources.limits);
            for vendor in limits.filter(|(_, amount)| *amount != "0").filter_map(|(name, _)| Vendor::of_resource(name))
            {
                let pod = format!("{namespace}/{}", metadata.name.as_deref().unwrap_or_default());
                users.of_device_plugins.entry(vendor).or_default().insert(pod);
            }
        }
        let claims = spec
            .resource_claims
            .into_iter()
            .chain(status.resource_claim_statuses)
            .chain(status.extended_resource_claim_status);
        names.extend(claims.filter_map(|claim| Some((namespace.clone(), claim.resource_claim_name?))));
    }

    if thorough && let Some(claims) = claims_if_few(client).await? {
        let is_relevant = |claim: &ResourceClaim| {
            names.contains(&(claim.namespace().unwrap_or_default(), claim.name_any()))
                || results_on(node, claim).next().is_some()
        };
        return Ok(NodeUsers { claims: claims.into_iter().filter(is_relevant).collect(), ..users });
    }
    for (namespace, name) in names.iter().filter(|(namespace, name)| !known(namespace, name)) {
        let claims = Api::namespaced(client.clone(), namespace);
        users.claims.extend(request("get resourceclaims", get_object(&claims, name)).await?);
    }
    Ok(users)
}

async fn claims_if_few(client: &Client) -> Result<Option<Vec<ResourceClaim>>, String> {
    let claims = Api::<ResourceClaim>::all(client.clone());
    let first = request("list resourceclaims", list_objects(&claims, &ListParams::default().limit(1))).await?;
    if first.metadata.remaining_item_count.is_some_and(|more| more >= PAGE.into()) {
        return Ok(None);
    }
    let page = request("list resourceclaims", list_objects(&claims, &ListParams::default().limit(PAGE))).await?;
    Ok(page.metadata.continue_.is_none_or(|token| token.is_empty()).then_some(page.items))
}
