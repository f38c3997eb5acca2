//! The loss of etcd. It would wreck any test beside it, so it has a cluster of its own.

use std::fs;

use gpudra_tests::{
    Driver, daemon, eventually,
    kubectl::{self, kubectl},
    wait_until,
};
use rustix::process::{Signal, kill_process};
use serde_json::json;

fn empty_etcd() {
    let daemons = ["etcd", "kube-apiserver"].map(daemon);
    for pid in daemons {
        kill_process(pid, Signal::STOP).unwrap();
    }
    // This /run is the cluster's own.
    fs::remove_dir_all("/run/etcd").unwrap();
    for pid in daemons {
        kill_process(pid, Signal::KILL).unwrap();
    }
    eventually("the API server", || kubectl("get --raw /readyz").result());
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_slices_return_after_etcd_is_emptied() {
    // So that the new etcd does not reach the old one's revision while the test lasts.
    let filler = |number| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{number}")}});
    let fillers: Vec<_> = (0..200).map(filler).collect();
    kubectl::apply(&json!({"apiVersion": "v1", "kind": "List", "items": fillers}).to_string()).ok();
    let driver = Driver::on("mixed");
    let devices = driver.schedulable();

    empty_etcd();
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": driver.node}});
    let uid = kubectl::apply(&node.to_string()).json()["metadata"]["uid"].take();
    wait_until(
        "slices that the new Node owns",
        || kubectl::slices(&driver.node),
        |slices| !slices.is_empty() && slices.iter().all(|slice| slice["metadata"]["ownerReferences"][0]["uid"] == uid),
    );
    assert_eq!(driver.wait_for_schedulable(devices.len()), devices);

    driver.tell("cordon", &devices[0]).ok();
    driver.wait_for_schedulable(devices.len() - 1);
}
