//! Intel GPUs on a kernel that refuses virtual functions, time-slices them and wedges.

use std::fs;

use gpudra_tests::{Driver, Machine, assert_contains, wait_until};

const CARD: &str = "0000:4d:00.0";
const GPU: &str = "gpu-0000-4d-00-0";
const DEVICE: &str = "sys/bus/pci/devices/0000:4d:00.0";

fn flex(driver: &str, drm: &str) -> String {
    let with_driver = format!("kernelDriver: {driver}\n    numaNode");
    format!("{}kernel: {{drm: {{{drm}}}}}\n", Machine::edited("flex-170", &[("numaNode", &with_driver)]))
}

fn count(count: u32) -> String {
    format!("gpus: [{{partitions: {{count: {count}}}}}]")
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_gpu_whose_kernel_refuses_its_virtual_functions_is_offered_whole() {
    let machine = Machine::new(&flex("xe", "roomForVfs: 2"));
    let _sysfs = machine.serve();
    let driver = Driver::with_policy(machine, &count(4));
    driver.wait_for_readyz(200, &["LayoutImpossible", "refused 4", "address space"]);
    assert_eq!(driver.wait_for_schedulable(1), [GPU]);

    driver.set_policy(&count(2));
    driver.wait_for_schedulable(2);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn virtual_functions_that_have_lost_their_driver_are_taken_back() {
    let machine = Machine::new("flex-170");
    let _sysfs = machine.serve();
    let driver = Driver::with_policy(machine, &count(2));
    driver.wait_for_schedulable(2);
    let without_drivers = flex("xe", "sriovDriversAutoprobe: false").replace("maxVfs: 31", "maxVfs: 31, vfs: 2");
    driver.machine.change_to(&without_drivers);
    driver.wait_for_readyz(200, &["LayoutImpossible", "sriov_drivers_autoprobe"]);
    wait_until("the whole GPU", || driver.schedulable(), |names| *names == [GPU]);
    assert_eq!(driver.machine.card(CARD), "plain");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn no_virtual_function_may_keep_the_engines_for_ever_and_an_administrators_limit_stays() {
    for (kernel_driver, drm, folder) in [
        ("xe", "linux: '6.19'", format!("{DEVICE}/sriov_admin/vfN/profile")),
        ("xe", "linux: '6.18'", format!("sys/kernel/debug/dri/{CARD}/gt0/vfN")),
        ("i915", "i915FromIntel: true", format!("{DEVICE}/drm/card0/prelim_iov/vfN/gt0")),
    ] {
        let machine = Machine::new(&flex(kernel_driver, drm));
        let _sysfs = machine.serve();
        let root = machine.root.clone();
        let file = |function: &str, name: &str| root.join(folder.replace("vfN", function)).join(name);
        fs::write(file("vf2", "exec_quantum_ms"), "50\n").unwrap();
        let driver = Driver::with_policy(machine, &count(2));
        driver.prepare(&driver.claim(&driver.wait_for_schedulable(2)[0])).unwrap();

        let read = |name| ["vf1", "vf2", "vf3"].map(|function| fs::read_to_string(file(function, name)).unwrap());
        assert_eq!(read("exec_quantum_ms"), ["16\n", "50\n", "0\n"], "{drm}");
        assert_eq!(read("preempt_timeout_us"), ["16000\n", "16000\n", "0\n"], "{drm}");
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_card_that_only_transcodes_is_not_idle() {
    for (kernel_driver, render_idle) in
        [("xe", "tile0/gt0/gtidle/idle_residency_ms"), ("i915", "drm/card0/gt/gt0/rc6_residency_ms")]
    {
        let meteor_lake = flex(kernel_driver, "").replace("8086:56c0", "8086:7d55");
        let driver = Driver::on(&meteor_lake);
        driver.http("/metrics");
        // The render GT sleeps from now on. The media GT's counter stands still, so that one never does.
        fs::write(driver.machine.root.join(DEVICE).join(render_idle), "999999999\n").unwrap();
        assert_contains(&driver.http("/metrics").1, &[&format!("gpudra_gpu_utilization_ratio{{gpu=\"{GPU}\"}} 1\n")]);
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_wedge_is_found_with_no_uevent_also_when_it_came_while_gpudra_was_away() {
    let machine = Machine::new("mixed");
    let _sysfs = machine.serve();
    let mut driver = Driver::with_policy(machine, "");
    for restarts in [false, true] {
        if restarts {
            driver.kill();
        }
        driver.machine.sim("fault", &["98:00.0", "reset-failed"]);
        if restarts {
            driver.start();
        }
        driver.wait_for_readyz(200, &[&format!("GpuWedged: {}", crate::INTEL)]);
        driver.wait_for_schedulable(6);
        driver.machine.sim("heal", &["98:00.0"]);
        driver.wait_for_schedulable(7);
    }
}
