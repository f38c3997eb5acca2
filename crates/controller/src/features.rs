//! Asks the API server which optional DRA features it serves.

use gpudra_model::{DRIVER_NAME, Dialect, Features, Version};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::{Api, Client, api::PostParams};
use serde_json::json;

use crate::{packing::counters_stand_apart, pool_name, request};

/// A field whose gate is off vanishes without an error, so a dry run with all of them shows which are on.
pub async fn probe(client: &Client, node: &str) -> Result<Features, String> {
    let info = request("get the server's version", client.apiserver_version()).await?;
    let version = Version::from_vendor(info.git_version.trim_start_matches('v')).unwrap_or(Features::default().version);

    let counters = json!({"one": {"value": "1"}});
    let sets = (!counters_stand_apart(version)).then(|| json!([{"name": "set", "counters": counters}]));
    let device = json!({
        "name": "probe",
        "taints": [{"key": DRIVER_NAME, "effect": "NoSchedule"}],
        "consumesCounters": [{"counterSet": "set", "counters": counters}],
        "allowMultipleAllocations": true,
    });
    let pool = json!({"name": pool_name(node, Dialect::Native), "generation": 1, "resourceSliceCount": 1});
    let spec =
        json!({"driver": DRIVER_NAME, "nodeName": node, "pool": pool, "devices": [device], "sharedCounters": sets});
    let slice: ResourceSlice =
        serde_json::from_value(json!({"metadata": {"generateName": "gpudra-probe-"}, "spec": spec}))
            .map_err(|error| error.to_string())?;

    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let kept = request("create resourceslices", Api::all(client.clone()).create(&dry_run, &slice)).await?;
    let device = kept.spec.devices.into_iter().flatten().next().unwrap_or_default();
    Ok(Features {
        version,
        taints: device.taints.is_some(),
        counters: device.consumes_counters.is_some(),
        consumable_capacity: device.allow_multiple_allocations.is_some(),
    })
}
