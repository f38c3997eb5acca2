//! A change of the control plane's gates. It would upset any test beside it, so it has a cluster of its own.

use gpudra_tests::{Driver, Machine, kubectl, one_of, restart_with_gates, wait_until};

const GATES: &str = "DRADeviceTaints=true,DRAPartitionableDevices=true,DRAConsumableCapacity=true";
const TWO_SHARED_GPUS: &str =
    "gpus: [{match: {pciAddress: '1b:00.0'}, shares: 4}, {match: {pciAddress: '43:00.0'}, shares: 4}, {ignore: true}]";

#[test]
#[ignore = "needs a cluster: make test"]
fn shared_gpus_in_use_serve_on_when_the_gates_change_and_follow_once_they_are_idle() {
    let driver = Driver::with_policy(Machine::new("dgx-h100"), TWO_SHARED_GPUS);
    let run_a_claim = || {
        let workload = driver.place(&one_of("shared", ""));
        driver.prepare(&workload.claim).unwrap();
        workload
    };
    let shares = driver.schedulable();
    let mut workloads = vec![run_a_claim(), run_a_claim()];

    restart_with_gates(GATES);
    driver.wait_for_readyz(200, &["PlanDeferred: gpu-0000-1b", "PlanDeferred: gpu-0000-43"]);
    workloads.push(run_a_claim());
    assert_eq!(driver.schedulable(), shares);

    restart_with_gates("");
    wait_until("the old features", || driver.wait_ready(), |problems| !problems.contains("PlanDeferred"));
    workloads.push(run_a_claim());
    assert_eq!(driver.schedulable(), shares);

    restart_with_gates(GATES);
    driver.wait_for_readyz(200, &["PlanDeferred"]);
    for workload in workloads.into_iter().filter(|workload| workload.devices[0].starts_with("gpu-0000-1b")) {
        driver.unprepare(&workload.claim).unwrap();
        workload.delete();
    }
    let pooled = "gpu-0000-1b-00-0-shared";
    let devices =
        wait_until("the idle GPU's change", || kubectl::published(&driver.node), |it| it.contains_key(pooled));
    assert_eq!(devices.len(), 5, "the other GPU keeps its four shares");
    driver.wait_for_readyz(200, &["SchedulerFault: gpu-0000-1b", "equalShares"]);
}
