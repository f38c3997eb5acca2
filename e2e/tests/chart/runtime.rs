//! The cluster's container runtime, on which the other tests' worth depends.

use std::env;

use gpudra_e2e::NODE;
use gpudra_tests::{assert_contains, kubectl, run, text, tool};

#[test]
#[ignore = "needs a cluster: make test"]
fn the_node_runs_the_containerd_that_was_asked_for() {
    let node = kubectl::get(&format!("node {NODE}"));
    let reported = text(&node["status"]["nodeInfo"]["containerRuntimeVersion"]);
    let version = reported.strip_prefix("containerd://").unwrap();
    assert_contains(&run(tool("containerd").arg("--version"), "").ok(), &[version]);
    if env::var("CONTAINERD").as_deref() == Ok("2") {
        assert!(version.starts_with("2."), "{reported}");
    }
}
