//! `make test-hardware`, on machines that are not hardware. A simulated device node never opens, so it never passes.

use std::{fs, os::unix::fs::PermissionsExt};

use gpudra_tests::{Machine, Output, assert_contains, binary, contract::two_h100, run};

/// The vendors' tools are the machine's own.
fn hardware_test(machine: &Machine) -> Output {
    let mut command = binary("gpudra-hardware-test");
    run(command.arg("--host-root").arg(&machine.root).env("PATH", machine.root.join("usr/bin")), "")
}

fn add_tool(machine: &Machine, name: &str, output: &str) {
    let file = machine.root.join("usr/bin").join(name);
    fs::create_dir_all(machine.root.join("usr/bin")).unwrap();
    // Another thread's child could hold a file open that this process wrote, and then it would not run.
    let script = format!("#!/bin/sh\necho '{output}'\n");
    run(std::process::Command::new("tee").arg(&file), &script).ok();
    fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
}

fn failed_checks(report: &str) -> Vec<&str> {
    let mut checks: Vec<_> = report
        .lines()
        .filter_map(|row| row.strip_prefix("| ")?.split_once(" | FAILED"))
        .map(|(check, _)| check)
        .collect();
    checks.dedup();
    checks
}

#[test]
fn with_no_gpu_it_says_so_and_fails() {
    let output = hardware_test(&Machine::new("empty"));
    assert_eq!(output.code, Some(1));
    assert_contains(&output.stdout, &["no usable GPU on this machine", "1 failed"]);
}

#[test]
fn it_compares_loads_and_computes_and_notices_nodes_that_are_not_real() {
    let machine = Machine::new("mixed");
    let before = machine.status();
    let report = hardware_test(&machine).stdout;
    let expected = [
        "| ok | nvidia-smi agrees about gpu-0000-17-00-0 |",
        "| ok | nvidia-smi lists the same 3 MIG devices |",
        "| SKIPPED | install rocm-smi or amd-smi",
        "| kernel | ok | gpu-0000-ca-00-0-1g-5gb-0: copied memory both ways, and compiled and ran a kernel |",
        "| files | ok |",
        "| libraries | ok |",
    ];
    assert_contains(&report, &expected);
    assert_eq!(failed_checks(&report), ["nodes"], "{report}");
    assert_eq!(machine.status(), before);
}

#[test]
fn a_tool_that_disagrees_fails_it() {
    let machine = Machine::new("mixed");
    let rocm =
        |bytes: u64| format!(r#"{{"card0": {{"PCI Bus": "0000:03:00.0", "VRAM Total Memory (B)": "{bytes}"}}}}"#);
    let xpu = |address| format!(r#"{{"device_list": [{{"device_id": 0, "pci_bdf_address": "{address}"}}]}}"#);
    add_tool(&machine, "rocm-smi", &rocm(65520 << 20));
    add_tool(&machine, "xpu-smi", &xpu("0000:98:00.0"));
    assert_contains(
        &hardware_test(&machine).stdout,
        &["rocm-smi agrees about gpu-0000-03-00-0", "xpu-smi agrees about gpu-0000-98-00-0"],
    );

    add_tool(&machine, "rocm-smi", &rocm(32 << 30));
    add_tool(&machine, "xpu-smi", &xpu("0000:99:00.0"));
    let expected = [
        "FAILED | gpu-0000-03-00-0: its memory is 68702699520 bytes, and the tool says 34359738368",
        "FAILED | xpu-smi lists 0000:99:00.0, and gpudra offers nothing on it",
        "FAILED | gpudra offers gpu-0000-98-00-0, and xpu-smi does not list its GPU",
    ];
    assert_contains(&hardware_test(&machine).stdout, &expected);
}

#[test]
fn a_library_that_does_not_load_and_a_kernel_that_does_not_run_fail_it() {
    let machine = Machine::new(&two_h100(580, ""));
    let compiler = machine.root.join("usr/lib64/libnvidia-ptxjitcompiler.so.580.1.1");
    let mut bytes = fs::read(&compiler).unwrap();
    // The ELF header's `e_version`, which the loader checks and gpudra does not.
    bytes[20] = 9;
    fs::write(compiler, bytes).unwrap();
    let report = hardware_test(&machine).stdout;
    assert_eq!(failed_checks(&report), ["kernel", "nodes", "libraries"], "{report}");
}
