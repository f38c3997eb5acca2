use std::collections::BTreeSet;

use gpudra_tests::{
    Driver, Machine, assert_contains, capture, items,
    kubectl::{self, kubectl},
    wait_until,
};
use serde_json::{Value, json};

fn versions(driver: &Driver) -> Vec<Value> {
    kubectl::slices(&driver.node).iter().map(|slice| slice["metadata"]["resourceVersion"].clone()).collect()
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_deleted_or_edited_slice_is_restored() {
    let driver = Driver::on("mixed");
    let (devices, slice) = (driver.wait_for_devices(7), format!("resourceslice 000-gpudra-{}", driver.node));
    let owner = &kubectl::get(&slice)["metadata"]["ownerReferences"][0];
    assert_eq!(owner["uid"], kubectl::get(&format!("node {}", driver.node))["metadata"]["uid"]);
    assert_eq!(owner["controller"], true);

    kubectl(&format!("delete {slice} --wait=false")).ok();
    assert_eq!(driver.wait_for_devices(7), devices);
    kubectl::patch(&slice, &json!([{"op": "replace", "path": "/spec/devices/0/capacity/memory/value", "value": "1"}]))
        .ok();
    wait_until("the edit to be undone", || kubectl::published(&driver.node), |published| *published == devices);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn nothing_is_written_when_nothing_changed() {
    // Amounts that the API server would respell: 1000 MiB, and 3000 compute units.
    let mut driver =
        Driver::on(&Machine::edited("mixed", &[("6144", "1000"), ("computeUnits: 104", "computeUnits: 3000")]));
    let before = versions(&driver);
    driver.stop();
    assert_eq!(driver.registration_sockets().len(), 0);
    driver.start();
    driver.wait_ready();
    assert_eq!(versions(&driver), before);
    assert!(!driver.log().contains("published slices"));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn odd_driver_versions_are_accepted() {
    for (machine, count, version) in [("mi300x", 8, json!("6.19.14")), ("rembrandt", 1, json!(null))] {
        let devices = Driver::on(machine).wait_for_devices(count);
        assert!(devices.values().all(|device| device["attributes"]["driverVersion"]["version"] == version));
    }
}

/// Until `accept_slices`, the API server refuses to create this one of the node's slices.
fn start_with_slice_refused(machine: &str, index: usize) -> Driver {
    let mut driver = Driver::new(Machine::new(machine));
    refuse_slice(&driver, index);
    driver.start();
    driver.wait_for_readyz(503, &["SlicesNotAccepted", "not today"]);
    driver
}

fn refuse_slice(driver: &Driver, index: usize) {
    let (node, api) = (&driver.node, "admissionregistration.k8s.io/v1");
    let rule = json!({"apiGroups": ["resource.k8s.io"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["resourceslices"]});
    let expression = format!("object.metadata.name != '{index:03}-gpudra-{node}'");
    let validation = json!({"expression": expression, "message": "not today"});
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]});
    let binding = json!({"policyName": node, "validationActions": ["Deny"]});
    for (kind, spec) in [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)] {
        kubectl::apply(&json!({"apiVersion": api, "kind": kind, "metadata": {"name": node}, "spec": spec}).to_string())
            .ok();
    }
    let slices = driver.machine.gpudra(&["devices", "-o", "slices", "--node-name", node]).ok();
    let dry_run =
        || gpudra_tests::run(gpudra_tests::tool("kubectl").args(["create", "--dry-run=server", "-f", "-"]), &slices);
    wait_until("the policy", dry_run, |output| output.stderr.contains("not today"));
}

fn accept_slices(driver: &Driver) {
    kubectl(&format!("delete validatingadmissionpolicybinding {}", driver.node)).ok();
}

/// 17 GPUs of eight partitions each, which take two slices.
fn machine_with_136_devices() -> String {
    let addresses: Vec<_> = (1..=17).map(|bus| format!("0000:{bus:02x}:00.0")).collect();
    let amd = json!({"gfxTargetVersion": 90402, "computeUnits": 304, "simdsPerUnit": 4, "mode": "cpx"});
    json!({"gpus": [{"addresses": addresses, "pciId": "1002:74a1", "amd": amd}]}).to_string()
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_rejected_slice_means_not_ready_until_it_is_accepted() {
    let driver = start_with_slice_refused("rembrandt", 0);
    assert_contains(&driver.http("/metrics").1, &["gpudra_ready 0", "gpudra_problems{reason=\"SlicesNotAccepted\""]);
    accept_slices(&driver);
    driver.wait_ready();
    driver.wait_for_devices(1);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_new_instance_names_the_slice_that_would_be_refused_and_is_ready_once_only_its_name_is_taken() {
    let old = Driver::on("rembrandt");
    old.wait_for_devices(1);
    refuse_slice(&old, 0);
    let old_sockets = old.registration_sockets();
    let mut new = old.second_instance();
    new.spawn();
    new.wait_for_readyz(503, &["SlicesNotAccepted", &format!("\"000-gpudra-{}\"", old.node), "not today"]);
    accept_slices(&old);
    new.register(&old_sockets);
    new.wait_ready();
}

#[test]
#[ignore = "needs a cluster: make test"]
fn an_interrupted_pool_is_finished_and_not_begun_again() {
    let driver = start_with_slice_refused(&machine_with_136_devices(), 1);
    let before = versions(&driver);
    accept_slices(&driver);
    driver.wait_ready();
    driver.wait_for_devices(136);
    assert_eq!(versions(&driver)[..1], before);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn an_interrupted_pool_is_begun_again_if_its_devices_change() {
    let driver = start_with_slice_refused(&machine_with_136_devices(), 1);
    let generation = || kubectl::slices(&driver.node)[0]["spec"]["pool"]["generation"].as_i64().unwrap();
    let before = generation();
    driver.set_policy("gpus: [{match: {pciAddress: '11:00.0'}, ignore: true}]");
    driver.wait_ready();
    driver.wait_for_devices(128);
    assert!(generation() > before);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_pool_splits_at_the_limit_and_joins_again() {
    let driver = Driver::on(&machine_with_136_devices());
    let shape = || {
        let size = |slice: &Value| {
            json!([items(&slice["spec"]["devices"]).count(), slice["spec"]["pool"]["resourceSliceCount"]])
        };
        json!(kubectl::slices(&driver.node).iter().map(size).collect::<Vec<_>>())
    };
    assert_eq!(shape(), json!([[128, 2], [8, 2]]));
    driver.set_policy("gpus: [{match: {pciAddress: '11:00.0'}, ignore: true}]");
    wait_until("one slice", shape, |shape| *shape == json!([[128, 1]]));
    driver.set_policy("gpus: [{ignore: true}]");
    wait_until("no slice", shape, |shape| *shape == json!([]));
    assert_eq!(driver.wait_ready(), "ready\n");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_scheduler_can_allocate_all_63_partitions_of_a_real_mi300x_node() {
    let Some(machine) = capture("amd-mi300x-8-cpx") else { return };
    let mut driver = Driver::new(machine);
    driver.start();
    let published = driver.wait_for_devices(63);
    // A claim holds 32 devices at most.
    let claim = |count| json!({"requests": [{"name": "parts", "exactly": {"deviceClassName": "partition.gpudra.dev", "count": count}}]});
    let allocated: BTreeSet<_> = [32, 31].into_iter().flat_map(|count| driver.place(&claim(count)).devices).collect();
    assert_eq!(allocated, published.into_keys().collect());
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_api_server_accepts_what_devices_prints() {
    for (machine, count) in [("mixed", 7), ("k80", 1), ("empty", 0)] {
        let node = format!("printed-{machine}");
        kubectl::apply(&Machine::new(machine).gpudra(&["devices", "-o", "slices", "--node-name", &node]).ok()).ok();
        assert_eq!(kubectl::published(&node).len(), count);
    }
}
