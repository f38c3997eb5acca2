//! From a pod's creation to its program's first output, on a real kubelet, with a GPU claim and without.

use std::fs;

use gpudra_e2e::Release;
use gpudra_tests::{Machine, items, one_of, wait_until};
use hyper::Method;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    api::{Api, DRA},
    figures::{header, median},
    scheduler::PODS,
};

pub(crate) fn run(rounds: usize) {
    let (api, _release) = (Api::new(), Release::with(Machine::new("dgx-h100"), &json!({"rescanPeriod": "10s"})));
    let claims = format!("{DRA}/namespaces/default/resourceclaims");
    let mut mounts = 0;
    let mut start = |name: String, has_gpu: bool| {
        let container = json!({"name": "main", "image": "debian:12-slim", "command": ["sh", "-c", "echo up; trap exit TERM; sleep infinity & wait"]});
        let mut pod = json!({"metadata": {"name": name}, "spec": {"containers": [container]}});
        if has_gpu {
            api.call(
                Method::POST,
                &claims,
                &json!({"metadata": {"name": name}, "spec": {"devices": one_of("nvidia", "")}}),
            );
            pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": name}]);
            pod["spec"]["containers"][0]["resources"] = json!({"claims": [{"name": "gpu"}]});
        }
        let (mut changes, created) = (api.watch(PODS), Timestamp::now());
        api.call(Method::POST, PODS, &pod);
        changes.find(|change| change["object"]["status"]["phase"] == "Running").unwrap();
        // The status lags by up to a second, and the runtime's stamp on the log does not.
        let log = wait_until(
            "its output",
            || api.text(Method::GET, &format!("{PODS}/{name}/log?timestamps=true"), &Value::Null),
            |log| !log.is_empty(),
        );
        let started: Timestamp = log.split(' ').next().unwrap().parse().unwrap();
        mounts = mounts.max(driver_mounts());
        api.delete(&format!("{PODS}/{name}?gracePeriodSeconds=1"));
        changes.find(|change| change["type"] == "DELETED").unwrap();
        started.duration_since(created).as_secs_f64() * 1e3
    };
    let times: Vec<_> = (0..=rounds)
        .map(|round| [false, true].map(|has_gpu| start(format!("pod-{round}-{has_gpu}"), has_gpu)))
        .collect();

    // The first pair unpacks the image.
    let [without, with] = [0, 1].map(|index| median(times[1..].iter().map(|pair| pair[index])));
    header(&[&format!("Median of {rounds}"), "Without a GPU", "With one", "Ratio", "Target"]);
    println!(
        "| Pod start, {mounts} mounts and the hook | {without:.0} ms | {with:.0} ms | {:.2} × | 1.15 × |",
        with / without
    );
}

fn driver_mounts() -> usize {
    let specs = fs::read_dir("/run/cdi").unwrap().map(|spec| fs::read(spec.unwrap().path()).unwrap_or_default());
    let specs: Vec<Value> = specs.filter_map(|bytes| serde_json::from_slice(&bytes).ok()).collect();
    specs
        .iter()
        .flat_map(|spec| items(&spec["devices"]))
        .flat_map(|device| items(&device["containerEdits"]["mounts"]))
        .count()
}
