//! Many gpudra processes, each with its own Node and machine, beside one API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::Duration,
};

use gpudra_e2e::daemon;
use gpudra_tests::{kubectl::kubectl, text, wait_until};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::{
    api::{self, Api, DRA},
    figures::{header, seconds},
    nodes::{self, Plan},
};

/// Each node watches its Node and its slices.
const WATCHES_PER_NODE: usize = 2;

/// After the API server's restart, requests are counted until `settling` after the last node watches again.
pub(crate) fn run(sizes: [usize; 2], settling: Duration) {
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
    let mut count_by_kind = BTreeMap::<_, usize>::new();
    for size in sizes {
        for plan in Plan::ALL {
            for request in measure_fleet(size, plan, settling) {
                assert_scales(&request);
                *count_by_kind.entry(kind_of(&request)).or_default() += 1;
            }
        }
    }
    let kinds: Vec<_> = count_by_kind.iter().map(|(kind, count)| format!("{count} × {kind}")).collect();
    println!("\nThe kinds of request: {}.", kinds.join(", "));
}

/// Prints one row, and gives the requests that it has counted.
fn measure_fleet(size: usize, plan: Plan, settling: Duration) -> Vec<Value> {
    let api = Api::new();
    let mut fleet = nodes::fleet(size, plan);
    let before_start = api::requests().len();
    let start_seconds = nodes::start_all(&api, &mut fleet);
    for driver in &mut fleet {
        driver.register(&[]);
    }
    for driver in &fleet {
        driver.wait_ready();
    }
    let at_start = api::requests().split_off(before_start);
    let stored_bytes = api.stored_bytes(&format!("{DRA}/resourceslices"));

    let before_restart = api::requests().len();
    restart_api_server();
    let recovery_seconds = seconds(|| wait_for_watches(before_restart, size));
    thread::sleep(settling);
    let after_restart = api::requests().split_off(before_restart);

    let per_node = |total: usize| total as f64 / size as f64;
    let writes = after_restart.iter().filter(|request| is_a_write(request)).count();
    let cells = [
        size.to_string(),
        plan.name().to_owned(),
        format!("{start_seconds:.1} s"),
        format!("{:.1}", per_node(at_start.len())),
        format!("{:.1} KiB", per_node(stored_bytes) / 1024.0),
        format!("{:.1} requests, and {writes} writes in all", per_node(after_restart.len())),
        format!("{} requests", most_in_one_second(&after_restart)),
        format!("{recovery_seconds:.0} s"),
    ];
    println!("| {} |", cells.join(" | "));

    // The first connection has ended with the API server.
    nodes::remove_all(&Api::new(), fleet);
    [at_start, after_restart].concat()
}

fn restart_api_server() {
    let old = daemon("kube-apiserver");
    kill_process(old, Signal::KILL).unwrap();
    let is_back = || kubectl("get --raw /readyz").code == Some(0) && daemon("kube-apiserver") != old;
    wait_until("a new API server", is_back, |&is_back| is_back);
}

/// Waits until every node has opened its watches, in the requests from number `first` on.
fn wait_for_watches(first: usize, node_count: usize) {
    let count_watches = || {
        let requests = api::requests().split_off(first);
        let watches = requests.iter().filter(|request| request["verb"] == "watch");
        watches.map(selector_of).collect::<BTreeSet<_>>().len()
    };
    wait_until("the watches", count_watches, |&count| count == WATCHES_PER_NODE * node_count);
}

fn most_in_one_second(requests: &[Value]) -> usize {
    let mut count_by_second = BTreeMap::<_, usize>::new();
    for request in requests {
        let (second, _fraction) = text(&request["requestReceivedTimestamp"]).split_once('.').unwrap();
        *count_by_second.entry(second).or_default() += 1;
    }
    count_by_second.into_values().max().unwrap()
}

fn selector_of(request: &Value) -> Option<&str> {
    text(&request["requestURI"]).split(['?', '&']).find_map(|parameter| parameter.strip_prefix("fieldSelector="))
}

fn is_a_write(request: &Value) -> bool {
    let is_read = ["get", "list", "watch"].contains(&text(&request["verb"]));
    let is_dry_run = text(&request["requestURI"]).contains("dryRun");
    !is_read && !is_dry_run
}

/// A list or a watch must be about one node, or its cost would grow with the cluster.
fn assert_scales(request: &Value) {
    if !["list", "watch"].contains(&text(&request["verb"])) {
        return;
    }
    let selector = selector_of(request).unwrap_or_default();
    let is_about_one_node = selector.contains("metadata.name%3Dnode-") || selector.contains("spec.nodeName%3Dnode-");
    assert!(is_about_one_node, "it grows with the cluster: {}", request["requestURI"]);
}

fn kind_of(request: &Value) -> String {
    let subject = request["objectRef"]["resource"].as_str().unwrap_or(text(&request["requestURI"]));
    format!("{} {subject}", text(&request["verb"]))
}
