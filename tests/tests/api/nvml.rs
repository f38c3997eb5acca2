//! A running gpudra and NVML, where the simulator has to stand in.

use std::{collections::BTreeSet, fs};

use gpudra_nvidia::SYMBOLS;
use gpudra_tests::{Driver, Machine, contract::two_h100, kubectl::kubectl, wait_until};
use serde_json::json;

const CARD: &str = "0000:1a:00.0";
const FIRST: &str = "gpu-0000-1a-00-0";
const SECOND: &str = "gpu-0000-1b-00-0";

/// The simulator logs each call from now on.
fn logging_calls(machine: Machine) -> Machine {
    fs::write(machine.root.join(".sim/nvml-calls"), "").unwrap();
    machine
}

fn calls(driver: &Driver) -> String {
    fs::read_to_string(driver.machine.root.join(".sim/nvml-calls")).unwrap()
}

#[test]
#[ignore = "needs a cluster: make test"]
fn gpudra_calls_only_the_functions_that_it_lists() {
    let policy = "gpus: [{match: {pciAddress: '1a:00.0'}, partitions: {profiles: [1g.20gb]}}]";
    let driver = Driver::with_policy(logging_calls(Machine::new(&two_h100(580, ""))), policy);
    wait_until("the instance", || driver.machine.card(CARD), |card| card.contains("1g.20gb"));
    driver.prepare(&driver.claim_sharing(SECOND, &json!({"strategy": "TimeSlicing", "interval": "Long"}))).unwrap();
    driver.http("/metrics");
    driver.set_policy("");
    wait_until("a whole GPU", || driver.machine.card(CARD), |card| card == "plain");

    let log = calls(&driver);
    let called: BTreeSet<_> = log.lines().filter_map(|line| line.split(' ').next()).collect();
    let listed: BTreeSet<_> = SYMBOLS.iter().map(|symbol| symbol.name).collect();
    assert_eq!(Vec::from_iter(called.difference(&listed)), [] as [&&str; 0]);
    // A driver that has the newer calls gets none of the deprecated ones.
    assert!(called.contains("nvmlDeviceGetTemperatureV") && !called.contains("nvmlDeviceGetTemperature"), "{called:?}");
}

/// The real library's wait overlooks a GPU that is registered after the wait has begun, until it times out.
#[test]
#[ignore = "needs a cluster: make test"]
fn no_gpu_is_registered_for_xids_on_a_set_that_is_waited_on_already() {
    let driver = Driver::with_policy(logging_calls(Machine::new("dgx-h100")), "");
    let log = calls(&driver);
    let mut waited_on = BTreeSet::new();
    let mut registrations = 0;
    for (call, set) in log.lines().filter_map(|line| line.split_once(" on set ")) {
        if call == "nvmlEventSetWait_v2" {
            waited_on.insert(set);
        } else {
            assert!(!waited_on.contains(set), "a GPU joined set {set} during a wait");
            registrations += 1;
        }
    }
    assert_eq!(registrations, 8);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn an_nvlink_xid_takes_a_gpu_out_only_when_the_driver_asks_for_a_recovery() {
    let driver = Driver::on(&two_h100(580, ""));
    driver.machine.sim("fault", &[CARD, "xid-147"]);
    wait_until("the XID", || driver.log(), |log| log.contains("XID 147"));
    // This one shows, which proves that the inventory has been worked out since.
    driver.machine.sim("fault", &["0000:1b:00.0", "remap-failed"]);
    driver.wait_for_readyz(200, &["RowRemapFailed"]);
    wait_until("only the other to go", || driver.schedulable(), |names| *names == [FIRST]);

    driver.machine.sim("fault", &[CARD, "needs-reboot"]);
    driver.wait_for_readyz(503, &["it reported XID 147, and the driver asks for a reboot"]);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_layout_is_made_only_after_the_gpu_has_joined_the_fabric() {
    let machine = Machine::new(&two_h100(580, ""));
    machine.sim("fault", &[CARD, "fabric-down"]);
    let driver =
        Driver::with_policy(machine, "gpus: [{match: {pciAddress: '1a:00.0'}, partitions: {profiles: [7g.80gb]}}]");
    driver.wait_for_readyz(200, &["MIG is turned on only once it has joined"]);
    assert_eq!(driver.machine.card(CARD), "fault=FabricDown");
    driver.machine.sim("heal", &[CARD]);
    assert_eq!(driver.wait_for_schedulable(2), [&format!("{FIRST}-7g-80gb-0"), SECOND]);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_policy_that_ignores_the_fabric_gets_its_layout_without_it() {
    let machine = Machine::new(&two_h100(580, ""));
    machine.sim("fault", &[CARD, "fabric-down"]);
    let policy = "{health: {ignore: [FabricNotReady]}, gpus: [{partitions: {profiles: [7g.80gb]}}]}";
    let driver = Driver::with_policy(machine, policy);
    wait_until("the layout", || driver.machine.card(CARD), |card| card.starts_with("7g.80gb@0 mig"));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_gpu_operators_pause_makes_gpudra_let_go_of_the_driver() {
    let driver = Driver::on("mixed");
    let label =
        |value| kubectl(&format!("label node {} --overwrite nvidia.com/gpu.deploy.client={value}", driver.node)).ok();
    label("paused-for-driver-upgrade");
    driver.wait_for_readyz(200, &["DriverReleased", "nvidia.com/gpu.deploy.client=paused-for-driver-upgrade"]);
    assert_eq!(driver.wait_for_schedulable(2), [crate::AMD, crate::INTEL]);
    wait_until("NVML to be closed", || crate::live::touches_nvidia(&driver), |touches| !touches);
    label("true");
    driver.wait_for_schedulable(7);
}
