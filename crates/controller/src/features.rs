//! Asks the API server which optional DRA features it serves.

use gpudra_model::{DRIVER_NAME, Dialect, Features, Version};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::{Api, Client, api::PostParams};
use serde_json::json;

use crate::{
    packing::counters_stand_apart,
    request::{RequestError, bounded_request},
    slices::pool_name,
};

/// The server drops a field whose gate is off without an error, so a dry run with all such fields shows which are on.
pub async fn detect_features(client: &Client, node: &str) -> Result<Features, RequestError> {
    const ACTION: &str = "create resourceslices";
    let info = bounded_request("get the server's version", client.apiserver_version()).await?;
    let oldest = Features::default().version;
    let version = Version::from_kubernetes(&info.git_version).unwrap_or(oldest);

    let slice = slice_with_every_feature(node, version);
    let slice = slice.map_err(|error| RequestError::of_request(ACTION, kube::Error::SerdeError(error)))?;
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let accepted = bounded_request(ACTION, Api::all(client.clone()).create(&dry_run, &slice)).await?;
    let device = accepted.spec.devices.unwrap_or_default().pop().unwrap_or_default();
    Ok(Features {
        version,
        taints: device.taints.is_some(),
        counters: device.consumes_counters.is_some(),
        consumable_capacity: device.allow_multiple_allocations.is_some(),
    })
}

fn slice_with_every_feature(node: &str, version: Version) -> serde_json::Result<ResourceSlice> {
    let counters = json!({"one": {"value": "1"}});
    let device = json!({
        "name": "probe",
        "taints": [{"key": DRIVER_NAME, "effect": "NoSchedule"}],
        "consumesCounters": [{"counterSet": "set", "counters": counters}],
        "allowMultipleAllocations": true,
    });
    let pool = json!({"name": pool_name(node, Dialect::Native), "generation": 1, "resourceSliceCount": 1});
    let mut spec = json!({"driver": DRIVER_NAME, "nodeName": node, "pool": pool, "devices": [device]});
    if !counters_stand_apart(version) {
        spec["sharedCounters"] = json!([{"name": "set", "counters": counters}]);
    }
    // A refusal quotes the name. With a generated one, each retry would look like a new problem.
    serde_json::from_value(json!({"metadata": {"name": "gpudra-probe"}, "spec": spec}))
}
