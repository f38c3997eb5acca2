//! A running gpudra on NVIDIA's real NVML, with the real nvidia-smi as the witness.

use gpudra_tests::{Driver, Machine, assert_contains, real_branches, wait_until};
use serde_json::json;

const FIRST: &str = "gpu-0000-1a-00-0";
const SECOND: &str = "gpu-0000-1b-00-0";

fn time_slices(machine: &Machine) -> Vec<String> {
    let table = machine.nvidia_smi("compute-policy -l").ok();
    table.lines().filter_map(|row| Some(row.split_once("Timeslice")?.1.trim_matches([' ', '|']).to_owned())).collect()
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_time_slice_is_set_on_one_gpu_and_taken_back_also_where_an_earlier_mps_left_it_exclusive() {
    for branch in real_branches() {
        let machine = Machine::with_real_nvml(branch);
        machine.nvidia_smi("-i 1 -c EXCLUSIVE_PROCESS").ok();
        let driver = Driver::with_policy(machine, "");
        driver.wait_for_readyz(200, &[&format!("ComputeModeRestricted: {SECOND}")]);

        let claim = driver.claim_sharing(SECOND, &json!({"strategy": "TimeSlicing", "interval": "Long"}));
        driver.prepare(&claim).unwrap();
        assert_eq!(time_slices(&driver.machine), ["Default", "Long"]);
        assert_eq!(
            driver.machine.nvidia_smi("--query-gpu=compute_mode --format=csv,noheader").ok(),
            "Default\nDefault\n"
        );
        driver.unprepare(&claim).unwrap();
        wait_until("the default", || time_slices(&driver.machine), |slices| *slices == ["Default", "Default"]);
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_memory_in_use_is_what_nvidia_smi_counts() {
    let machine = Machine::with_real_nvml(550);
    machine.set_condition(0, "busy", true);
    assert_eq!(machine.nvidia_smi("--query-gpu=memory.used --format=csv,noheader,nounits").ok(), "1024\n0\n");
    let driver = Driver::with_policy(machine, "");
    let metrics = driver.http("/metrics").1;
    let used = |gpu| {
        metrics.lines().find(|line| line.starts_with("gpudra_gpu_memory_used_bytes") && line.contains(gpu)).unwrap()
    };
    let bytes = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    assert_eq!([bytes(used(FIRST)), bytes(used(SECOND))], [f64::from(1 << 30), 0.0]);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn an_init_that_outlasts_a_survey_is_named_and_left_to_finish() {
    let machine = Machine::with_real_nvml(550);
    machine.set_condition(1, "slow-start", true);
    let mut driver = Driver::new(machine);
    driver.start();
    driver.wait_for_readyz(503, &["NvmlStarting", "nvidia-persistenced"]);
    let workers = driver.children();
    assert!(workers.len() == 1 && driver.machine.is_open(0), "the GPU that is up already stays up");

    driver.machine.set_condition(1, "slow-start", false);
    assert_eq!(driver.wait_for_schedulable(2), [FIRST, SECOND]);
    assert_eq!(driver.children(), workers);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_sick_gpu_is_left_free_for_a_reset_once_no_claim_has_it_and_returns_by_itself() {
    for branch in real_branches() {
        let driver = Driver::with_policy(Machine::with_real_nvml(branch), "");
        let machine = &driver.machine;
        let claim = driver.claim(FIRST);
        driver.prepare(&claim).unwrap();
        machine.set_condition(0, "ecc", true);
        machine.raise_xid(0, 48);
        driver.wait_for_readyz(200, &["XID 48", "UncorrectedMemoryError"]);
        assert!(machine.is_open(0));

        driver.unprepare(&claim).unwrap();
        wait_until("the GPU to be let go", || machine.is_open(0), |is_open| !is_open);
        assert!(machine.is_open(1));
        assert_eq!(driver.wait_for_schedulable(1), [SECOND]);

        // This is what a reset does.
        machine.set_condition(0, "ecc", false);
        driver.wait_for_schedulable(2);
        machine.raise_xid(0, 74);
        machine.raise_xid(1, 119);
        assert_contains(&driver.wait_for_readyz(503, &["XID 74", "XID 119"]), &["FatalXid"]);
        wait_until("both to be let go", || (machine.is_open(0), machine.is_open(1)), |open| *open == (false, false));
        driver.tell("uncordon", SECOND).ok();
        assert_eq!(driver.wait_for_schedulable(1), [SECOND]);
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_gpu_that_the_policy_ignores_is_not_kept_open() {
    let driver =
        Driver::with_policy(Machine::with_real_nvml(550), "gpus: [{match: {pciAddress: '1a:00.0'}, ignore: true}]");
    wait_until("the GPU to be let go", || driver.machine.is_open(0), |is_open| !is_open);
    assert_eq!(driver.wait_for_schedulable(1), [SECOND]);
    assert!(driver.machine.is_open(1));
}

/// NVIDIA's driver forgets a GPU's volatile error counts when it shuts the GPU down.
#[test]
#[ignore = "needs a cluster: make test"]
fn a_sick_gpu_without_persistence_mode_is_kept_open_lest_it_look_cured() {
    let machine = Machine::with_real_nvml(550);
    machine.set_condition(0, "no-persistence", true);
    let driver = Driver::with_policy(machine, "");
    let machine = &driver.machine;
    machine.set_condition(0, "ecc", true);
    driver.wait_for_readyz(200, &["UncorrectedMemoryError"]);
    // The other GPU falls sick later, so gpudra has decided about the first by the time that it lets go of this one.
    machine.set_condition(1, "ecc", true);
    wait_until("the other GPU to be let go", || machine.is_open(1), |is_open| !is_open);
    assert!(machine.is_open(0));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_other_gpus_serve_on_while_a_new_worker_waits_for_one_that_is_slow_to_open() {
    let ignoring = "gpus: [{match: {pciAddress: '1a:00.0'}, ignore: true}]";
    let driver = Driver::with_policy(Machine::with_real_nvml(550), ignoring);
    let machine = &driver.machine;
    wait_until("the GPU to be let go", || machine.is_open(0), |is_open| !is_open);
    machine.set_condition(0, "slow-start", true);
    driver.set_policy("");
    let problems = driver.wait_for_readyz(200, &[&format!("NvmlStarting: {FIRST}")]);
    assert!(!problems.contains(SECOND), "{problems}");
    driver.edits_for(SECOND);

    machine.set_condition(0, "slow-start", false);
    assert_eq!(driver.wait_for_schedulable(2), [FIRST, SECOND]);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_gpu_that_was_reset_is_not_offered_before_a_worker_listens_for_its_xids() {
    let driver = Driver::with_policy(Machine::with_real_nvml(550), "");
    let machine = &driver.machine;
    // The claim keeps the neighbour in the main worker, whatever befalls it.
    driver.prepare(&driver.claim(SECOND)).unwrap();
    machine.set_condition(0, "ecc", true);
    wait_until("the GPU to be let go", || machine.is_open(0), |is_open| !is_open);

    // A visit opens only the sick GPU, but a new main worker waits for the neighbour too.
    machine.set_condition(1, "slow-start", true);
    machine.set_condition(0, "ecc", false);
    driver.wait_for_readyz(200, &[&format!("NvmlStarting: {FIRST}")]);
    // Only a later survey can find this fault.
    machine.set_condition(1, "ecc", true);
    let problems = driver.wait_for_readyz(503, &[&format!("UncorrectedMemoryError: {SECOND}")]);
    assert_contains(&problems, &[&format!("UncorrectedMemoryError: {FIRST}")]);

    machine.set_condition(1, "slow-start", false);
    assert_eq!(driver.wait_for_schedulable(1), [FIRST]);
}
