//! Objects that the API server accepts from any tenant, and that a strict JSON reader refuses.

use gpudra_tests::{
    Claim, Driver, assert_contains, binary,
    kubectl::{self, kubectl},
    run, text, wait_until,
};
use serde_json::json;

use crate::{AMD, INTEL, NVIDIA, OTHER_NVIDIA};

/// Stands in a manifest for JSON that `serde_json` could not hold.
const PLACEHOLDER: &str = "\"RAW\"";
const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";

fn nested(key: &str) -> String {
    format!("{}{{}}{}", format!("{{\"{key}\":").repeat(130), "}".repeat(130))
}

/// `--raw` sends the bytes as they are, where kubectl would otherwise decode and mend them.
fn send(driver: &Driver, verb: &str, path: &str, manifest: &serde_json::Value, raw: &[u8]) {
    let manifest = manifest.to_string();
    let parts: Vec<_> = manifest.split(PLACEHOLDER).map(str::as_bytes).collect();
    let file = driver.machine.scratch_file("manifest.json", parts.join(raw));
    kubectl(&format!("{verb} --raw {path} -f {}", file.display())).ok();
}

/// A claim that is allocated `device`, with `parameters` for the driver `addressee`.
fn claim_with(driver: &Driver, name: &str, device: &str, addressee: &str, parameters: &[u8]) -> Claim {
    let opaque = json!({"driver": addressee, "parameters": "RAW"});
    let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": "gpu.gpudra.dev"}}]);
    let mut claim = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
        "spec": {"devices": {"requests": requests, "config": [{"opaque": opaque}]}},
    });
    send(driver, "create", CLAIMS, &claim, parameters);
    let field = |field| kubectl(&format!("get resourceclaim {name} -o jsonpath={{.metadata.{field}}}")).ok();
    claim["metadata"]["resourceVersion"] = json!(field("resourceVersion"));
    let config = json!([{"source": "FromClaim", "opaque": opaque}]);
    claim["status"] = json!({"allocation": {"devices": {"results": [driver.result("gpu", device)], "config": config}}});
    send(driver, "replace", &format!("{CLAIMS}/{name}/status"), &claim, parameters);
    Claim { namespace: "default".into(), name: name.into(), uid: field("uid") }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn unreadable_parameters_fail_their_own_claim_by_name_and_only_if_they_are_for_gpudra() {
    let driver = Driver::on("mixed");
    let deep = nested("a");
    for (kind, parameters, cause) in [
        ("deep", deep.as_bytes(), "recursion limit"),
        ("surrogate", br#"{"a":"\ud800"}"#, "hex escape"),
        ("latin", b"{\"apiVersion\":\"caf\xe9\"}", "caf\u{fffd}"),
    ] {
        let ours = claim_with(&driver, &format!("{kind}-ours"), NVIDIA, "gpudra.dev", parameters);
        let theirs = claim_with(&driver, &format!("{kind}-theirs"), AMD, "nic.example.com", parameters);
        let answers = driver.try_prepare(&[ours.clone(), theirs.clone()]).unwrap();
        assert!(answers[1].is_ok(), "{answers:?}");
        assert_contains(answers[0].as_ref().unwrap_err(), &["the options in the claim", cause, &ours.name]);
        driver.unprepare(&theirs).unwrap();
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn an_unreadable_claim_and_pod_stop_neither_the_node_nor_the_commands() {
    let mut driver = Driver::on("mixed");
    let claim = claim_with(&driver, "unreadable", INTEL, "nic.example.com", nested("a").as_bytes());
    let managed =
        json!({"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": "RAW"});
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "unreadable", "managedFields": [managed]},
        "spec": {
            "nodeName": driver.node, "containers": [{"name": "main", "image": "none"}],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": claim.name}],
        },
    });
    send(&driver, "create", "/api/v1/namespaces/default/pods", &pod, nested("f:a").as_bytes());
    assert_contains(&kubectl("get --raw /api/v1/namespaces/default/pods/unreadable").ok(), &[&nested("f:a")]);
    let uid = kubectl::get("pod unreadable")["metadata"]["uid"].take();
    let user = json!({"status": {"reservedFor": [{"resource": "pods", "name": "unreadable", "uid": text(&uid)}]}});
    kubectl::patch("resourceclaim unreadable --subresource status", &user).ok();

    let gpudra = |arguments: &[&str]| run(binary("gpudra").args(arguments), "");
    assert_contains(&gpudra(&["status", &driver.node]).ok(), &["default/unreadable"]);
    assert_contains(&gpudra(&["why", "unreadable", "-o", "json"]).ok(), &["\"cause\""]);
    assert_contains(&gpudra(&["check-uninstall"]).error(), &["still have its devices"]);

    driver.restart();
    driver.wait_ready();
    driver.set_policy("gpus: [{match: {pciAddress: '31:00.0'}, shares: 2}]");
    let is_shared = |names: &Vec<String>| names.iter().filter(|name| name.starts_with(OTHER_NVIDIA)).count() == 2;
    wait_until("the shares", || driver.schedulable(), is_shared);
}
