//! The whole MIG cycle on NVIDIA's real NVML, with the real nvidia-smi as the witness.

use gpudra_tests::{Driver, Machine, real_branches, wait_until};

const GPU: &str = "gpu-0000-1a-00-0";

/// Each MIG device in the table that nvidia-smi prints, with its MiB and its multiprocessors.
fn mig_devices(machine: &Machine) -> Vec<(String, String)> {
    let screen = machine.nvidia_smi("-i 0").ok();
    let table = screen.split_once("MIG devices:").map_or("", |(_, table)| table);
    let device = |row: &str| {
        let cells: Vec<_> = row.split('|').collect();
        let memory = cells.get(2)?.split_once('/')?.1.trim();
        Some((memory.to_owned(), cells.get(3)?.split_whitespace().next()?.to_owned()))
    };
    let mut devices: Vec<_> = table.lines().filter_map(device).collect();
    devices.sort();
    devices
}

fn mig_mode(machine: &Machine) -> String {
    machine.nvidia_smi("-i 0 --query-gpu=mig.mode.current --format=csv,noheader").ok().trim().to_owned()
}

#[test]
#[ignore = "needs a cluster: make test"]
fn instances_are_made_with_all_their_multiprocessors_and_destroyed_again() {
    for branch in real_branches() {
        let machine = Machine::with_real_nvml(branch);
        // This branch lists no profiles until somebody has turned MIG on.
        if branch == 535 {
            machine.nvidia_smi("-i 0 -mig 1").ok();
        }
        let mode_before = mig_mode(&machine);
        let mut driver = Driver::with_policy(machine, "gpus: [{partitions: {onDemand: true}}]");
        let claims = ["1g-20gb-2", "3g-40gb-4", "1g-10gb-me-0"].map(|part| driver.claim(&format!("{GPU}-{part}")));
        for claim in &claims {
            let nodes = driver.edits(&driver.prepare(claim).unwrap()).unwrap().nodes;
            assert_eq!(nodes.keys().filter(|node| node.contains("nvidia-caps")).count(), 2);
        }
        let expected = [("20096MiB", "26"), ("40448MiB", "60"), ("9984MiB", "16")]
            .map(|(memory, sms)| (memory.into(), sms.into()));
        assert_eq!(mig_devices(&driver.machine), expected, "{branch}");
        assert_eq!(mig_mode(&driver.machine), "Enabled");

        driver.restart();
        driver.unprepare(&claims[0]).unwrap();
        wait_until("one to go", || mig_devices(&driver.machine), |devices| *devices == expected[1..]);
        for claim in &claims[1..] {
            driver.unprepare(claim).unwrap();
        }
        wait_until(
            "all to go",
            || driver.machine.nvidia_smi("mig -i 0 -lgi").stdout,
            |list| !list.contains("MIG 1g") && !list.contains("MIG 3g"),
        );
        wait_until("the mode from before", || mig_mode(&driver.machine), |mode| *mode == mode_before);
    }
}
