//! AMD's compute modes on demand, where the kernel does not always allow a switch.

use gpudra_tests::{Driver, Machine, assert_contains, one_of, wait_until};

const CARD: &str = "0000:05:00.0";
const GPU: &str = "gpu-0000-05-00-0";
const ON_DEMAND: &str = "gpus: [{match: {pciAddress: '05:00.0'}, partitions: {onDemand: true}}, {ignore: true}]";

#[test]
#[ignore = "needs a cluster: make test"]
fn an_emptied_gpu_that_cannot_be_made_whole_goes_on_offering_its_partitions() {
    let machine = Machine::new(&Machine::edited("mi300x", &[("6.19.14.31400000", "6.12.12")]));
    let _sysfs = machine.serve();
    let driver = Driver::with_policy(machine, ON_DEMAND);
    let first = driver.claim(&format!("{GPU}-qpx-0"));
    driver.prepare(&first).unwrap();
    driver.machine.sim("load", &["e5:00.0", "50", "4321=1024"]);
    driver.unprepare(&first).unwrap();

    assert!(driver.wait_for_schedulable(4).iter().all(|name| name.contains("qpx")));
    wait_until("only the notice", || driver.wait_ready(), |body| !body.contains("SetupFailed"));
    assert_contains(&driver.prepare(&driver.claim(GPU)).unwrap_err(), &["python3 (4321)", "Drain the node"]);
    let second = driver.claim(&format!("{GPU}-qpx-3"));
    driver.prepare(&second).unwrap();
    driver.unprepare(&second).unwrap();

    driver.machine.sim("load", &["e5:00.0", "0"]);
    driver.wait_for_schedulable(15);
    wait_until("the whole GPU", || driver.machine.card(CARD), |card| card == "plain");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_gpu_that_cannot_be_whole_moves_between_the_modes_that_it_can_have() {
    let mi350 = Machine::edited("mi300x", &[("90402", "90500")]);
    let machine = Machine::new(&format!("{mi350}kernel: {{drm: {{memoryMode: nps2}}}}\n"));
    let _sysfs = machine.serve();
    let driver = Driver::with_policy(machine, ON_DEMAND);
    driver.wait_for_schedulable(2 + 4 + 8);
    for mode in ["cpx", "dpx", "qpx"] {
        let workload = driver.place(&one_of("partition", &format!("gpu.profile == '{mode}'")));
        driver.prepare(&workload.claim).unwrap();
        assert_eq!(driver.machine.card(CARD), mode);
        assert!(driver.schedule(&one_of("partition", &format!("gpu.profile != '{mode}'"))).is_err());
        driver.unprepare(&workload.claim).unwrap();
        workload.delete();
        assert_eq!(driver.machine.card(CARD), "dpx");
    }
}
