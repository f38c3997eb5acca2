//! A GPU that gpudra cannot serve is named, so that its node is never taken for one without GPUs.

use std::fs;

use gpudra_tests::{Machine, assert_contains};

use crate::doctor::{doctor, lines};

fn with_files(files: &[(&str, &str)]) -> Machine {
    let machine = Machine::new("empty");
    for (path, content) in files {
        let path = machine.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    machine
}

#[track_caller]
fn assert_is_named(machine: &Machine, name: &str) {
    assert_contains(&machine.problems(), &["UnsupportedGpu", name]);
    let report = doctor(machine, &[]);
    assert_contains(&lines(&report.stdout), &["pci FAILED", name, "UnsupportedGpu"]);
    assert_eq!(report.code, Some(1));
}

/// The function is as in the kernel logs that WSL's users post: `[1414:008e] type 00 class 0x030200`.
#[test]
fn wsl_is_named() {
    let machine = with_files(&[
        ("sys/bus/pci/devices/7ab2:00:00.0/vendor", "0x1414"),
        ("sys/bus/pci/devices/7ab2:00:00.0/device", "0x008e"),
        ("sys/bus/pci/devices/7ab2:00:00.0/class", "0x030200"),
    ]);
    assert_is_named(&machine, "gpu-7ab2-00-00-0: 1414:008e is the virtual GPU of WSL");
    assert_is_named(&with_files(&[("dev/dxg", "")]), "WSL");
}

#[test]
fn a_gpu_on_a_chip_is_named() {
    for (file, content, name) in [
        ("sys/devices/soc0/family", "Tegra", "Jetson"),
        ("etc/nv_tegra_release", "# R36 (release)", "Jetson"),
        ("sys/bus/platform/drivers/gk20a/17000000.gpu/driver", "", "Jetson"),
        ("sys/bus/platform/drivers/panfrost/ff9a0000.gpu/driver", "", "panfrost"),
    ] {
        assert_is_named(&with_files(&[(file, content)]), name);
    }
}

#[test]
fn a_gpu_that_only_nvidias_driver_lists_is_named_and_its_neighbours_are_served() {
    let machine = Machine::new("k80");
    let before = machine.devices();
    let address = machine.status().split(' ').next().unwrap().to_owned();
    let function = fs::canonicalize(machine.root.join("sys/bus/pci/devices").join(&address)).unwrap();
    fs::remove_dir_all(function).unwrap();
    assert_is_named(&machine, "kernel driver lists it, and the PCI bus does not");
    assert_eq!(machine.devices().len(), before.len() - 1);

    fs::remove_dir_all(machine.root.join("proc/driver/nvidia/gpus").join(address)).unwrap();
    assert_is_named(&machine, &format!("NVML lists {} GPUs", before.len()));
}

#[test]
fn a_console_and_an_idle_driver_are_no_gpus() {
    let machine = with_files(&[
        ("sys/bus/pci/devices/0000:00:08.0/vendor", "0x1414"),
        ("sys/bus/pci/devices/0000:00:08.0/device", "0x5353"),
        ("sys/bus/pci/devices/0000:00:08.0/class", "0x030000"),
        ("sys/bus/platform/drivers/panfrost/bind", ""),
        ("sys/devices/soc0/family", "jep106:036b"),
    ]);
    assert_eq!(machine.problems(), "");
}
