//! A prepare with MPS succeeds only once a server is ready for its clients.

use std::{fs, path::Path, process::Command};

use gpudra_tests::{
    Background, Driver, Machine, assert_contains, binary, eventually, kubectl::kubectl, run, wait_until,
};
use serde_json::json;

use crate::NVIDIA;

/// Asks the daemon that listens in the folder `pipes` of the machine at `root`.
pub(crate) fn server_pid(root: &Path, pipes: &str) -> u32 {
    let mut front_end = Command::new(root.join("usr/bin/nvidia-cuda-mps-control"));
    let list = run(front_end.env("CUDA_MPS_PIPE_DIRECTORY", pipes), "get_server_list\n").ok();
    list.trim().parse().expect("the daemon has one server")
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_prepare_names_a_missing_server_and_succeeds_once_debians_package_has_put_it_in_usr_sbin() {
    let debian = Machine::edited("mixed", &[(r#"cudaVersion: "13.0""#, r#"cudaVersion: "13.0", layout: debian"#)]);
    let driver = Driver::with_policy(Machine::new(&debian), "gpus: [{shares: 2}]");
    let root = &driver.machine.root;
    let server = root.join("usr/sbin/nvidia-cuda-mps-server");
    let put_away = root.join("server");
    fs::rename(&server, &put_away).unwrap();
    let _supervisor = Background::start(binary("gpudra").args(["mps", "--host-root"]).arg(root));

    let claim = driver.claim_sharing(&format!("{NVIDIA}-share-0"), &json!({"strategy": "MPS"}));
    let error = wait_until(
        "the supervisor",
        || driver.prepare(&claim).expect_err("there is no server"),
        |error| !error.contains("no MPS supervisor"),
    );
    assert_contains(&error, &["the driver has no nvidia-cuda-mps-server", "nvidia-cuda-mps"]);
    assert_eq!(driver.machine.card("0000:17:00.0"), "plain");

    fs::rename(&put_away, &server).unwrap();
    let edits = driver.edits(&driver.prepare(&claim).unwrap()).unwrap();
    let pid = server_pid(root, &edits.mounts["/tmp/nvidia-mps"]);
    assert_eq!(fs::read_link(format!("/proc/{pid}/exe")).unwrap(), server);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_server_ends_with_its_last_claim_also_after_the_driver_has_been_released() {
    let driver = Driver::with_policy(Machine::new("mixed"), "gpus: [{shares: 2}]");
    let root = &driver.machine.root;
    let _supervisor = Background::start(binary("gpudra").args(["mps", "--host-root"]).arg(root));
    let claim = driver.claim_sharing(&format!("{NVIDIA}-share-0"), &json!({"strategy": "MPS"}));
    let edits = driver.edits(&eventually("the supervisor", || driver.prepare(&claim))).unwrap();
    let server = format!("/proc/{}/exe", server_pid(root, &edits.mounts["/tmp/nvidia-mps"]));

    kubectl(&format!("annotate node {} gpudra.dev/release-drivers=nvidia", driver.node)).ok();
    driver.wait_for_readyz(200, &["DriverReleased", "ClaimedDeviceUnusable"]);
    assert!(fs::read_link(&server).is_ok(), "its client still runs");
    driver.unprepare(&claim).unwrap();
    wait_until("the server to end", || fs::read_link(&server).ok(), Option::is_none);

    kubectl(&format!("annotate node {} gpudra.dev/release-drivers-", driver.node)).ok();
    wait_until("the compute mode to be put back", || driver.machine.card("0000:17:00.0"), |card| card == "plain");
}
