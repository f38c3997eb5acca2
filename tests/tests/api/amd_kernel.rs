//! AMD GPUs on a kernel that refuses switches, counts errors and resets them.

use gpudra_tests::{Driver, Machine, assert_contains, wait_until};
use serde_json::json;

const CARD: &str = "0000:05:00.0";
const GPU: &str = "gpu-0000-05-00-0";

fn mi300x(amdgpu: &str, drm: &str) -> String {
    format!("{}kernel: {{drm: {{{drm}}}}}\n", Machine::edited("mi300x", &[("6.19.14.31400000", amdgpu)]))
}

fn first_gpu_only(rule: &str) -> String {
    format!("gpus: [{{match: {{pciAddress: '{CARD}'}}, {rule}}}, {{ignore: true}}]")
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_gpu_serves_on_while_another_gpus_process_blocks_its_switch() {
    // The version of the first gives it away. The second has to refuse once.
    for amdgpu in ["6.12.12", "6.16.6"] {
        let machine = Machine::new(&mi300x(amdgpu, ""));
        let _sysfs = machine.serve();
        machine.sim("load", &["e5:00.0", "50", "4321=1024"]);
        let driver = Driver::with_policy(machine, &first_gpu_only("partitions: {mode: cpx}"));
        driver.wait_for_readyz(200, &[&format!("ModeSwitchBlocked: {GPU}"), "python3"]);
        assert_eq!(driver.wait_for_schedulable(1), [GPU]);

        driver.machine.sim("load", &["e5:00.0", "0"]);
        driver.wait_for_schedulable(8);
        assert_eq!(driver.machine.card(CARD), "cpx");
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn without_its_rule_a_gpu_rests_in_the_coarsest_mode_that_its_memory_mode_allows() {
    for amdgpu in ["6.12.12", "6.19.14"] {
        let machine = Machine::new(&mi300x(amdgpu, ""));
        let _sysfs = machine.serve();
        let driver = Driver::with_policy(machine, &first_gpu_only("partitions: {mode: cpx}"));
        driver.wait_for_schedulable(8);
        driver.machine.change_to(&mi300x(amdgpu, "memoryMode: nps4"));
        driver.set_policy(&first_gpu_only("ignore: false"));
        driver.wait_for_schedulable(4);
        assert_eq!(driver.machine.card(CARD), "qpx");

        driver.set_policy(&first_gpu_only("partitions: {mode: cpx}"));
        driver.wait_for_schedulable(8);
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_layout_that_a_new_memory_mode_rules_out_gives_way_to_what_the_gpu_has() {
    let machine = Machine::new("mi300x");
    let _sysfs = machine.serve();
    let driver = Driver::with_policy(machine, &first_gpu_only("partitions: {mode: cpx}"));
    driver.wait_for_schedulable(8);
    driver.machine.change_to(&mi300x("6.19.14", "memoryMode: nps2"));
    driver.wait_for_readyz(200, &["LayoutImpossible"]);
    assert_eq!(driver.wait_for_schedulable(2), [format!("{GPU}-dpx-0"), format!("{GPU}-dpx-1")]);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn uncorrected_and_deferred_errors_and_a_failed_reset_take_an_instinct_out_on_old_and_new_drivers() {
    for amdgpu in ["6.19.14", "6.12.12"] {
        let machine = Machine::new(&mi300x(amdgpu, ""));
        let _sysfs = machine.serve();
        let driver = Driver::with_policy(machine, "");
        for (kind, expected) in [
            ("ecc", ["UncorrectedMemoryError", "umc block"]),
            ("poison", ["UncorrectedMemoryError", "deferred"]),
            ("reset-failed", ["GpuWedged", "reset"]),
        ] {
            driver.machine.sim("fault", &[CARD, kind]);
            driver.wait_for_readyz(200, &expected);
            assert!(!driver.wait_for_schedulable(7).contains(&GPU.into()), "{kind} on {amdgpu}");
            driver.machine.sim("heal", &[CARD]);
            driver.wait_for_schedulable(8);
        }
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_gpu_keeps_its_partitions_through_a_reset() {
    let machine = Machine::new(&Machine::edited("mi300x", &[("mode: spx", "mode: dpx")]));
    let _sysfs = machine.serve();
    let driver = Driver::with_policy(machine, "");
    let before = driver.wait_for_schedulable(16);
    driver.machine.sim("fault", &[CARD, "resetting"]);
    // Another GPU's fault shows that a survey has run since.
    driver.machine.sim("fault", &["e5:00.0", "unbound"]);
    assert_eq!(driver.wait_for_schedulable(14), before[..14]);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_mask_gives_every_die_the_same_number_of_compute_units() {
    for (mode, unit, expected) in [("spx", "", ["0:0-7", "0:8-31"]), ("dpx", "-dpx-1", ["0:0-3", "0:4-15"])] {
        let machine = Machine::new(&Machine::edited("mi300x", &[("mode: spx", &format!("mode: {mode}"))]));
        let driver = Driver::with_policy(machine, &first_gpu_only("shares: 2"));
        for (share, (percent, mask)) in [1, 10].into_iter().zip(expected).enumerate() {
            let options = json!({"strategy": "MPS", "computePercent": percent});
            let claim = driver.claim_sharing(&format!("{GPU}{unit}-share-{share}"), &options);
            let env = driver.edits(&driver.prepare(&claim).unwrap()).unwrap().env;
            assert!(env.contains(&format!("HSA_CU_MASK={mask}")), "{percent} % in {mode}: {env:?}");
        }
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn neither_a_scrape_nor_a_survey_wakes_a_sleeping_card() {
    let cards = ["0000:03:00.0", "0000:98:00.0"];
    let machine = Machine::new("mixed");
    let _sysfs = machine.serve();
    for card in cards {
        machine.sim("load", &[card, "0", "4321=1024"]);
        machine.sim("fault", &[card, "asleep"]);
    }
    let driver = Driver::with_policy(machine, "");
    let metrics = driver.http("/metrics").1;
    assert_eq!(cards.map(|card| driver.machine.card(card)), ["asleep"; 2]);
    for gpu in [crate::AMD, crate::INTEL] {
        assert_contains(&metrics, &[&format!("gpudra_gpu_utilization_ratio{{gpu=\"{gpu}\"}} 0\n")]);
        assert!(!metrics.contains(&format!("gpudra_gpu_temperature_celsius{{gpu=\"{gpu}\"}}")));
    }
    assert_contains(&metrics, &[&format!("gpudra_gpu_memory_used_bytes{{gpu=\"{}\"}} 1073741824", crate::AMD)]);

    // The counter's rise shows that a survey has run since.
    driver.machine.sim("fault", &[cards[0], "ecc"]);
    wait_until("a survey", || driver.wait_ready(), |body| body.contains("UncorrectedMemoryError"));
    assert_eq!(cards.map(|card| driver.machine.card(card)), ["asleep fault=Ecc", "asleep"]);
}
