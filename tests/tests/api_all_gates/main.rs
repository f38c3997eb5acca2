//! `gpudra run` on a cluster with every DRA feature gate, of which consumable capacity matters here.

use std::collections::BTreeMap;

use gpudra_tests::{Driver, Machine, assert_contains, one_of, request_of, sharing};
use serde_json::{Value, json};

fn share_with(memory: &str) -> Value {
    let mut devices = one_of("shared", "");
    devices["requests"][0]["exactly"]["capacity"] = json!({"requests": {"memory": memory}});
    devices
}

#[test]
#[ignore = "needs a cluster: make test"]
fn each_80gi_gpu_takes_two_30gi_claims_and_no_third() {
    let driver = Driver::with_policy(Machine::new("dgx-h100"), "gpus: [{shares: 4}]");
    let mut claims_on = BTreeMap::<String, u32>::new();
    for _ in 0..16 {
        let mut workload = driver.place(&share_with("30Gi"));
        assert!(driver.prepare(&workload.claim).unwrap()[0].share_id.is_some());
        *claims_on.entry(workload.devices.remove(0)).or_default() += 1;
    }
    assert_eq!(Vec::from_iter(claims_on.into_values()), [2; 8]);
    assert!(driver.schedule(&share_with("30Gi")).is_err());
    // What is left is one nominal part, which is what a claim that names no amount takes.
    driver.place(&one_of("shared", ""));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_claim_can_ask_for_shares_on_distinct_gpus() {
    let driver = Driver::with_policy(Machine::new("dgx-h100"), "gpus: [{shares: 4}]");
    let requests =
        ["a", "b", "c"].map(|name| json!({"name": name, "exactly": {"deviceClassName": "shared.gpudra.dev"}}));
    let mut workload =
        driver.place(&json!({"requests": requests, "constraints": [{"distinctAttribute": "gpudra.dev/gpu"}]}));
    assert_eq!(driver.prepare(&workload.claim).unwrap().len(), 3);
    workload.devices.sort();
    workload.devices.dedup();
    assert_eq!(workload.devices.len(), 3);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_count_of_shares_and_the_claimed_memory_both_bind() {
    let driver = Driver::with_policy(
        Machine::new("dgx-h100"),
        "gpus: [{match: {pciAddress: '1b:00.0'}, shares: 2}, {ignore: true}]",
    );
    let mut devices = share_with("1Gi");
    devices["config"] = json!([sharing(&json!({"strategy": "MPS", "memoryLimit": "2Gi"}))]);
    assert_contains(&driver.prepare(&driver.place(&devices).claim).unwrap_err(), &["memoryLimit is 2Gi", "1Mi to 1Gi"]);
    driver.place(&share_with("1Gi"));
    assert!(driver.schedule(&share_with("1Gi")).is_err());
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_request_for_two_pooled_shares_waits_with_its_cause_and_two_equal_ones_are_given() {
    let two = request_of("shared.gpudra.dev", &json!({"count": 2}));
    let pooled = Driver::with_policy(Machine::new("dgx-h100"), "gpus: [{shares: 4}]");
    assert_contains(&pooled.why_not(&two), &["kubernetes#133705", "equalShares"]);
    let equal = Driver::with_policy(Machine::new("dgx-h100"), "gpus: [{shares: 4, equalShares: true}]");
    assert_eq!(equal.place(&two).devices.len(), 2);
}
