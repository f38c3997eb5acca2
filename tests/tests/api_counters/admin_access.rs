//! Monitoring pods, which must start however busy or sick a node is.

use std::collections::{BTreeMap, BTreeSet};

use gpudra_tests::{Driver, Machine, allow_admin_access, assert_contains, one_of, request_of, wait_until};
use serde_json::{Value, json};

const ADMIN: &str = "admin.gpudra.dev";

fn with_admin_pool(machine: &str, policy: &str) -> Driver {
    allow_admin_access();
    let mut driver = Driver::new(Machine::new(machine));
    driver.set_policy(policy);
    driver.arguments.push("--admin-pool".into());
    driver.start();
    driver.know_as(ADMIN);
    driver.wait_ready();
    driver
}

fn all_of(class: &str) -> Value {
    request_of(class, &json!({"allocationMode": "All", "adminAccess": true}))
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_monitor_gets_every_gpu_though_one_is_cut_one_sick_and_one_lost() {
    let mut driver = with_admin_pool("dgx-h100", "gpus: [{partitions: {onDemand: true}}]");
    driver.know_as("gpudra.dev");
    let on_first_gpu = one_of("partition", "gpu.gpu == 'gpu-0000-1b-00-0'");
    driver.prepare(&driver.place(&on_first_gpu).claim).unwrap();
    assert_contains(
        &driver.why_not(&all_of("gpu.gpudra.dev")),
        &["kubernetes#140729", "Use the class admin.gpudra.dev"],
    );

    driver.machine.sim("fault", &["0000:43:00.0", "xid-119"]);
    driver.machine.sim("fault", &["0000:52:00.0", "lost"]);
    let has_both =
        |sick: &BTreeMap<_, _>| ["43", "52"].iter().all(|bus| sick.contains_key(&format!("gpu-0000-{bus}-00-0")));
    wait_until("the faults", || driver.taints(), has_both);

    driver.know_as(ADMIN);
    let monitor = driver.place(&all_of(ADMIN));
    let prepared = driver.prepare(&monitor.claim).unwrap();
    assert_eq!(prepared.len(), 8);
    assert!(prepared.iter().all(|device| device.pool_name == format!("{}/gpudra-admin", driver.node)));
    let minors = || {
        let nodes = driver.edits(&prepared).unwrap().nodes;
        nodes.keys().filter_map(|path| path.strip_prefix("/dev/nvidia")?.parse().ok()).collect::<BTreeSet<u32>>()
    };
    // The simulator renumbers the first GPU as MIG comes on. The third is the lost one.
    wait_until("the nodes", minors, |minors| minors.iter().eq(&[1, 3, 4, 5, 6, 7, 32]));
    wait_until("the health report", || driver.unhealthy(), |sick| sick.len() == 2 && has_both(sick));

    // It takes nothing away, and is remembered.
    driver.restart();
    driver.prepare(&driver.place(&one_of("gpu", "")).claim).unwrap();
    driver.know_as(ADMIN);
    assert_eq!(driver.prepare(&monitor.claim).unwrap(), prepared);
    driver.unprepare(&monitor.claim).unwrap();
    assert!(driver.edits(&prepared).is_err());
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_admin_class_gives_nothing_without_admin_access_and_no_ignored_gpu() {
    let driver = with_admin_pool("mixed", "gpus: [{match: {vendor: nvidia}, ignore: true}]");
    let tenant = driver.place(&request_of(ADMIN, &json!({})));
    assert_contains(&driver.prepare(&tenant.claim).unwrap_err(), &["only for admin access", "adminAccess: true"]);
    assert_eq!(driver.place(&all_of(ADMIN)).devices, ["gpu-0000-03-00-0", "gpu-0000-98-00-0"]);
}
