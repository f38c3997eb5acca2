//! Which Intel GPUs are offered as able to have virtual functions.

use gpudra_tests::{Machine, assert_contains};
use serde_json::json;

use crate::assert_has;

const GPU: &str = "gpu-0000-4d-00-0";
const I915: (&str, &str) = ("numaNode", "kernelDriver: i915\n    numaNode");

fn flex(edits: &[(&str, &str)], drm: &str) -> Machine {
    Machine::new(&format!("{}kernel: {{drm: {{{drm}}}}}\n", Machine::edited("flex-170", edits)))
}

/// Asks for four virtual functions. The GPU must be offered whole, and the reason is given back.
#[track_caller]
fn refusal(machine: &Machine) -> String {
    let policy = machine.scratch_file("policy.yaml", "gpus: [{partitions: {count: 4}}]");
    let arguments = ["--config", policy.to_str().unwrap()];
    assert_eq!(machine.devices_with(&arguments).keys().collect::<Vec<_>>(), [GPU]);
    machine.gpudra(&["devices", arguments[0], arguments[1]]).stderr
}

#[test]
fn the_hardwares_count_of_virtual_functions_means_nothing_on_linuxs_own_i915() {
    let machine = flex(&[I915], "");
    assert_has(&machine.devices()[GPU], json!({"partitioning": "none", "maxPartitions": 0}));
    assert_eq!(machine.problems(), "");
    assert_contains(&refusal(&machine), &["LayoutImpossible", "i915 has no SR-IOV"]);

    let from_intel = flex(&[I915], "i915FromIntel: true");
    assert_has(&from_intel.devices()[GPU], json!({"partitioning": "sriov", "maxPartitions": 31}));
}

#[test]
fn virtual_functions_that_would_get_no_driver_are_not_made() {
    let machine = flex(&[], "sriovDriversAutoprobe: false");
    assert_eq!(machine.problems(), "");
    assert_contains(&refusal(&machine), &["LayoutImpossible", "sriov_drivers_autoprobe is 0"]);

    let with_functions = flex(&[("maxVfs: 31", "maxVfs: 31, vfs: 2")], "sriovDriversAutoprobe: false");
    assert_contains(&with_functions.problems(), &["NoPartitions", "sriov_drivers_autoprobe is 0"]);
}
