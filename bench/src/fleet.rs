//! Many gpudra processes, each with its own Node and machine, beside one API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::Duration,
};

use gpudra_e2e::daemon;
use gpudra_tests::{Driver, eventually, kubectl::kubectl, text, wait_until};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::{
    api::{self, Api, DRA},
    figures::{header, millis},
};

pub(crate) const ON_DEMAND: &str = "gpus: [{partitions: {onDemand: true}}]";

/// Starts all at once, and gives the seconds until every pool is whole.
pub(crate) fn start(api: &Api, fleet: &mut [Driver]) -> f64 {
    let (mut changes, mut missing) = (api.watch(&format!("{DRA}/resourceslices")), BTreeMap::new());
    let start = || {
        fleet.iter_mut().for_each(Driver::spawn);
        while missing.len() < fleet.len() || missing.values().any(|&count| count > 0) {
            let pool = changes.find(|change| change["type"] == "ADDED").unwrap()["object"]["spec"]["pool"].take();
            *missing.entry(pool["name"].to_string()).or_insert(pool["resourceSliceCount"].as_i64().unwrap()) -= 1;
        }
    };
    millis(start) / 1e3
}

pub(crate) fn clear(api: &Api, fleet: Vec<Driver>) {
    drop(fleet);
    api.delete(&format!("{DRA}/resourceslices"));
    api.delete("/api/v1/nodes");
}

pub(crate) fn run(sizes: [usize; 2], settle_seconds: usize) {
    header(&[
        "Nodes",
        "GPUs are",
        "All slices there after",
        "Requests per node",
        "Stored per node",
        "After an API server restart, per node",
        "Its busiest second",
        "All watch again after",
    ]);
    let mut kinds = BTreeMap::<_, usize>::new();
    for (size, (layout, policy)) in
        sizes.into_iter().flat_map(|size| [("whole", ""), ("on demand", ON_DEMAND)].map(|layout| (size, layout)))
    {
        let (api, mut fleet) = (Api::new(), Vec::from_iter((0..size).map(|_| api::node(policy))));
        let first = api::requests().len();
        let seconds = start(&api, &mut fleet);
        fleet.iter_mut().for_each(|driver| driver.register(&[]));
        fleet.iter().for_each(|driver| drop(driver.wait_ready()));
        let (at_start, stored) = (api::requests().split_off(first), api.stored_bytes(&format!("{DRA}/resourceslices")));

        let (herd, recovery) = restart_api_server(size, settle_seconds);
        let mut by_second = BTreeMap::<_, usize>::new();
        herd.iter()
            .for_each(|request| *by_second.entry(&text(&request["requestReceivedTimestamp"])[..19]).or_default() += 1);
        println!(
            "| {size} | {layout} | {seconds:.1} s | {:.1} | {:.1} KiB | {:.1} requests, and {} writes in all | {} requests | {recovery:.0} s |",
            at_start.len() as f64 / size as f64,
            stored as f64 / size as f64 / 1024.0,
            herd.len() as f64 / size as f64,
            herd.iter().filter(|request| is_a_write(request)).count(),
            by_second.values().max().unwrap(),
        );
        at_start.iter().chain(&herd).for_each(|request| *kinds.entry(checked_kind(request)).or_default() += 1);
        clear(&Api::new(), fleet);
    }
    println!(
        "\nThe kinds of request: {}.",
        Vec::from_iter(kinds.iter().map(|(kind, count)| format!("{count} × {kind}"))).join(", ")
    );
}

/// The requests that follow, and the seconds from the server's return until each node has both its watches.
fn restart_api_server(nodes: usize, settle_seconds: usize) -> (Vec<Value>, f64) {
    let (first, old) = (api::requests().len(), daemon("kube-apiserver"));
    kill_process(old, Signal::KILL).unwrap();
    wait_until(
        "a new API server",
        || kubectl("get --raw /readyz").code == Some(0) && daemon("kube-apiserver") != old,
        |&is_up| is_up,
    );
    let watches = || {
        let requests = api::requests().split_off(first);
        let watches: BTreeSet<_> =
            requests.iter().filter(|request| request["verb"] == "watch").map(selector_of).collect();
        if watches.len() == 2 * nodes { Ok(()) } else { Err(watches.len()) }
    };
    let seconds = millis(|| eventually("the watches", watches)) / 1e3;
    thread::sleep(Duration::from_secs(settle_seconds as u64));
    (api::requests().split_off(first), seconds)
}

fn selector_of(request: &Value) -> Option<&str> {
    text(&request["requestURI"]).split(['?', '&']).find_map(|parameter| parameter.strip_prefix("fieldSelector="))
}

fn is_a_write(request: &Value) -> bool {
    !["get", "list", "watch"].contains(&text(&request["verb"])) && !text(&request["requestURI"]).contains("dryRun")
}

fn checked_kind(request: &Value) -> String {
    let verb = text(&request["verb"]);
    let is_about_one_node = selector_of(request).is_some_and(|selector| selector.contains("ame%3Dnode-"));
    assert!(
        is_about_one_node || !["list", "watch"].contains(&verb),
        "it grows with the cluster: {}",
        request["requestURI"]
    );
    format!("{verb} {}", request["objectRef"]["resource"].as_str().unwrap_or(text(&request["requestURI"])))
}
