//! Reads what `status` and `why` need from the API server. Only the slices are indispensable.

use anyhow::{Error, Result};
use gpudra_controller::request;
use gpudra_explain::Snapshot;
use gpudra_model::DRIVER_NAME;
use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, Resource, api::ListParams};
use serde::de::DeserializeOwned;

const PAGE: u32 = 500;

/// Of one node, or of all.
pub(crate) async fn take(client: &Client, node: Option<&str>) -> Result<Snapshot> {
    let on_node =
        ListParams { field_selector: node.map(|node| format!("spec.nodeName={node}")), ..ListParams::default() };
    let (slices, claims, events, drivers) = tokio::join!(
        list(Api::all(client.clone()), on_node.clone()),
        list(Api::all(client.clone()), ListParams::default()),
        node_events(client, node),
        list(Api::all(client.clone()), on_node.labels("app.kubernetes.io/name=gpudra")),
    );
    Ok(Snapshot { slices: slices.map_err(Error::msg)?, claims, events, drivers: drivers.ok() })
}

/// None, if the user may not see them.
pub(crate) async fn node_events(client: &Client, node: Option<&str>) -> Vec<Event> {
    let about_node = node.map(|node| format!(",involvedObject.name={node}")).unwrap_or_default();
    let ours = ListParams::default().fields(&format!("source={DRIVER_NAME}{about_node}"));
    list(Api::namespaced(client.clone(), "default"), ours).await.unwrap_or_default()
}

pub(crate) async fn list<K>(api: Api<K>, which: ListParams) -> Result<Vec<K>, String>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    let (mut page, mut all) = (which.limit(PAGE), Vec::new());
    loop {
        let listed = request(&format!("list {}", K::plural(&())), api.list(&page)).await?;
        all.extend(listed.items);
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(all);
        }
    }
}
