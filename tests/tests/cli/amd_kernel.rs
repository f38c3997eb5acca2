//! What is offered on AMD GPUs, as the kernel's versions and modes differ.

use std::collections::BTreeSet;

use gpudra_tests::{Machine, assert_contains, binary, items, run, text};

const GPU: &str = "gpu-0000-05-00-0";
const OLD_DRIVER: (&str, &str) = ("6.19.14.31400000", "6.12.12");
const ON_DEMAND: &str = "partitions: {onDemand: true}";

fn mi300x(edits: &[(&str, &str)], drm: &str) -> Machine {
    Machine::new(&format!("{}kernel: {{drm: {{{drm}}}}}\n", Machine::edited("mi300x", edits)))
}

/// The kinds of device that the first GPU offers under `rule`, and its problems.
fn offer(machine: &Machine, rule: &str) -> (String, String) {
    let policy = machine.scratch_file("policy.yaml", format!("gpus: [{{{rule}}}]"));
    let arguments = [
        "devices",
        "-o",
        "json",
        "--gates",
        "DRAPartitionableDevices,DRADeviceTaints",
        "--config",
        policy.to_str().unwrap(),
    ];
    let output = machine.gpudra(&arguments).json();
    let kinds: BTreeSet<_> = items(&output["devices"])
        .map(|device| &device["attributes"])
        .filter(|attributes| attributes["gpu"] == GPU)
        .map(|attributes| attributes["profile"].as_str().unwrap_or("whole"))
        .collect();
    let problems: String = items(&output["problems"])
        .filter(|problem| problem["gpu"] == GPU)
        .map(|problem| format!("{}: {}\n", text(&problem["reason"]), text(&problem["cause"])))
        .collect();
    (Vec::from_iter(kinds).join(" "), problems)
}

#[test]
fn an_old_driver_offers_only_the_present_mode_while_any_gpu_runs_rocm() {
    let in_tree = ("amdgpuVersion: \"6.19.14.31400000\"\n", "");
    for machine in [mi300x(&[OLD_DRIVER], ""), mi300x(&[in_tree], "linux: 6.12.48+deb13-amd64")] {
        assert_eq!(offer(&machine, ON_DEMAND), ("cpx dpx qpx whole".into(), String::new()));
        machine.sim("load", &["e5:00.0", "50", "4321=1024"]);
        for rule in [ON_DEMAND, "partitions: {mode: cpx}"] {
            let (kinds, problems) = offer(&machine, rule);
            assert_eq!(kinds, "whole", "{rule}");
            assert_contains(&problems, &["ModeSwitchBlocked", "python3"]);
        }
        assert_eq!(offer(&machine, "shares: 2").1, "", "a rule that needs no switch is not told");
    }
}

#[test]
fn a_new_driver_is_held_up_only_by_a_process_that_sees_the_gpu() {
    let machine = mi300x(&[], "");
    machine.sim("load", &["e5:00.0", "50", "4321=1024"]);
    assert_eq!(offer(&machine, ON_DEMAND), ("cpx dpx qpx whole".into(), String::new()));
    machine.sim("fault", &["e5:00.0", "host-process"]);
    let (kinds, problems) = offer(&machine, ON_DEMAND);
    assert_eq!(kinds, "whole");
    assert_contains(&problems, &["ModeSwitchBlocked"]);
}

#[test]
fn the_mode_that_a_memory_mode_starts_in_is_nobodys_choice() {
    let mi350 = ("90402", "90500");
    for (edits, memory_mode, rule, expected) in [
        (&[][..], "nps4", ON_DEMAND, "cpx qpx"),
        (&[OLD_DRIVER], "nps4", ON_DEMAND, "cpx qpx"),
        (&[], "nps4", "partitions: {mode: qpx}", "qpx"),
        (&[], "nps4", "", "cpx"),
        (&[mi350], "nps2", "partitions: {mode: cpx}", "cpx"),
        (&[mi350], "nps2", ON_DEMAND, "cpx dpx qpx"),
        (&[OLD_DRIVER], "nps2", ON_DEMAND, "dpx"),
    ] {
        let machine = mi300x(edits, &format!("memoryMode: {memory_mode}"));
        assert_eq!(offer(&machine, rule), (expected.into(), String::new()), "{rule} in {memory_mode} with {edits:?}");
    }
}

#[test]
fn a_mode_that_the_memory_mode_rules_out_is_refused_with_those_that_it_allows() {
    for edits in [&[][..], &[OLD_DRIVER]] {
        let machine = mi300x(edits, "memoryMode: nps2");
        for mode in ["spx", "cpx"] {
            let (kinds, problems) = offer(&machine, &format!("partitions: {{mode: {mode}}}"));
            assert_eq!(kinds, "dpx");
            assert_contains(&problems, &["LayoutImpossible", "`mode` can be dpx;"]);
        }
    }
}

#[test]
fn a_mode_that_an_administrator_chose_stays() {
    let machine = mi300x(&[("90402", "90500"), ("mode: spx", "mode: qpx")], "memoryMode: nps2");
    let (kinds, problems) = offer(&machine, "partitions: {mode: cpx}");
    assert_eq!(kinds, "qpx");
    assert_contains(&problems, &["ForeignPartitions"]);
}

#[test]
fn a_reset_that_failed_is_a_fault_and_one_that_runs_is_not() {
    let machine = mi300x(&[], "");
    machine.sim("fault", &["05:00.0", "resetting"]);
    assert_eq!(machine.problems(), "");
    machine.sim("fault", &["05:00.0", "reset-failed"]);
    assert_contains(&machine.problems(), &[&format!("GpuWedged: {GPU}"), "reset"]);
    assert_eq!(machine.devices().len(), 7);
}

#[test]
fn doctor_tells_of_an_instinct_without_error_counters_and_passes() {
    let doctor = |machine: &Machine| {
        let mut command = binary("gpudra");
        command.env_clear().env("KUBECONFIG", "/nonexistent").args(["doctor", "--host-mount"]).arg(&machine.root);
        run(&mut command, "").ok()
    };
    let blind = mi300x(&[], "ras: false");
    assert_contains(&doctor(&blind), &[GPU, "no RAS counters"]);
    assert_eq!(blind.devices().len(), 8);
    for machine in [mi300x(&[], ""), mi300x(&[OLD_DRIVER], ""), Machine::new("rembrandt")] {
        assert!(!doctor(&machine).contains("RAS"));
    }
}
