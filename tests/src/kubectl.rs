//! The cluster, through kubectl.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{Output, items, run, text, tool};

/// `arguments` are split at spaces.
pub fn kubectl(arguments: &str) -> Output {
    run(tool("kubectl").args(arguments.split(' ')), "")
}

pub fn get(what: &str) -> Value {
    kubectl(&format!("get {what} -o json")).json()
}

pub fn apply(manifest: &str) -> Output {
    run(tool("kubectl").args(["apply", "-f", "-", "-o", "json"]), manifest)
}

/// `target` may carry flags. A list is a JSON patch, and an object a merge patch.
pub fn patch(target: &str, patch: &Value) -> Output {
    let kind = if patch.is_array() { "json" } else { "merge" };
    run(tool("kubectl").arg("patch").args(target.split(' ')).args(["--type", kind, "-p", &patch.to_string()]), "")
}

/// Without those of the admin pool.
pub fn slices(node: &str) -> Vec<Value> {
    let selector = format!("spec.nodeName={node},spec.driver!=admin.gpudra.dev");
    items(&get(&format!("resourceslices --field-selector {selector}"))["items"]).cloned().collect()
}

/// The node's GPUs, partitions and shares by name.
pub fn published(node: &str) -> BTreeMap<String, Value> {
    let slices = slices(node);
    let devices = slices.iter().flat_map(|slice| items(&slice["spec"]["devices"]));
    let devices = devices.filter(|device| !text(&device["name"]).starts_with("spacer-"));
    devices.map(|device| (text(&device["name"]).to_owned(), device.clone())).collect()
}

/// The messages of the Events that a field selector picks.
pub fn events(selector: &str) -> String {
    let events = get(&format!("events -A --field-selector {selector}"));
    items(&events["items"])
        .map(|event| format!("{} {}: {}\n", text(&event["type"]), text(&event["reason"]), text(&event["message"])))
        .collect()
}
