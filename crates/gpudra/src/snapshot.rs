//! Reads what `status` and `why` need from the API server. Only the slices are indispensable.

use anyhow::{Error, Result};
use gpudra_controller::request;
use gpudra_explain::{Snapshot, TaintRule};
use gpudra_model::DRIVER_NAME;
use k8s_openapi::api::core::v1::Event;
use kube::{
    Api, Client,
    api::{ApiResource, GroupVersionKind, ListParams, NotUsed, Object},
};

use crate::cluster::{OWN_PODS, list};

/// Of one node, or of all.
pub(crate) async fn take(client: &Client, node: Option<&str>) -> Result<Snapshot> {
    let on_node =
        ListParams { field_selector: node.map(|node| format!("spec.nodeName={node}")), ..ListParams::default() };
    let (slices, claims, events, drivers) = tokio::join!(
        list(Api::all(client.clone()), on_node.clone()),
        list(Api::all(client.clone()), ListParams::default()),
        node_events(client, node),
        list(Api::all(client.clone()), on_node.labels(OWN_PODS)),
    );
    let mut slices = slices.map_err(Error::msg)?;
    taint_rules(client).await.iter().for_each(|rule| rule.apply(&mut slices));
    Ok(Snapshot { slices, claims, events, drivers: drivers.ok() })
}

/// None, where the cluster has no such API or the user may not list them.
async fn taint_rules(client: &Client) -> Vec<TaintRule> {
    for version in ["v1", "v1beta2", "v1alpha3"] {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("resource.k8s.io", version, "DeviceTaintRule"));
        let rules = Api::<Object<TaintRule, NotUsed>>::all_with(client.clone(), &kind);
        if let Ok(rules) = request("list devicetaintrules", rules.list(&ListParams::default())).await {
            return rules.into_iter().map(|rule| rule.spec).collect();
        }
    }
    Vec::new()
}

/// None, if the user may not see them.
pub(crate) async fn node_events(client: &Client, node: Option<&str>) -> Vec<Event> {
    let about_node = node.map(|node| format!(",involvedObject.name={node}")).unwrap_or_default();
    let ours = ListParams::default().fields(&format!("source={DRIVER_NAME}{about_node}"));
    list(Api::namespaced(client.clone(), "default"), ours).await.unwrap_or_default()
}
