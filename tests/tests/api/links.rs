//! Requests for several GPUs, on a node where only some are linked.

use gpudra_tests::{Driver, Machine, items, kubectl, request_of, text, wait_until};
use serde_json::json;

const TWO_PAIRS: &str = r#"
description: Two pairs of A100s, each with a bridge
nvidiaDriver: {version: "580.65.06", cudaVersion: "13.0"}
gpus:
  - addresses: ["0000:01:00.0", "0000:03:00.0"]
    pciId: "10de:20f1"
    name: NVIDIA A100-PCIE-40GB
    memoryMiB: 40960
    nvidia: {computeCapability: "8.0", cudaCores: 6912, nvlink: bridge}
  - addresses: ["0000:02:00.0", "0000:04:00.0"]
    pciId: "10de:20f1"
    name: NVIDIA A100-PCIE-40GB
    memoryMiB: 40960
    nvidia: {computeCapability: "8.0", cudaCores: 6912, nvlink: bridge}
"#;

#[test]
#[ignore = "needs a cluster: make test"]
fn two_gpus_come_from_the_pair_that_is_free() {
    let mut driver = Driver::new(Machine::new(TWO_PAIRS));
    // The order must follow a claim without the help of a rescan.
    driver.arguments.push("--rescan-period=1h".into());
    driver.start();
    driver.wait_ready();
    let buses = || {
        let slice = kubectl::slices(&driver.node).remove(0);
        items(&slice["spec"]["devices"]).map(|device| text(&device["name"])[9..11].to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(buses(), ["01", "03", "02", "04"]);

    let single = driver.place(&request_of("gpu.gpudra.dev", &json!({})));
    driver.prepare(&single.claim).unwrap();
    wait_until("the free pair to come first", buses, |buses| *buses == ["02", "04", "01", "03"]);
    // The scheduler's view of the slices may lag.
    let place_two = || {
        let workload = driver.place(&request_of("gpu.gpudra.dev", &json!({"count": 2})));
        let devices = workload.devices.clone();
        workload.delete();
        devices
    };
    wait_until("the free pair", place_two, |devices| *devices == ["gpu-0000-02-00-0", "gpu-0000-04-00-0"]);

    driver.unprepare(&single.claim).unwrap();
    wait_until("the first order", buses, |buses| *buses == ["01", "03", "02", "04"]);
}
