//! A host that has just booted, on which nobody has run any of NVIDIA's programs.

use std::{
    env, fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use gpudra_tests::{Background, Driver, Machine, assert_contains, eventually, run};

const GPU: &str = "gpu-0000-1c-00-0";
const JUST_BOOTED: &str = "noNodes: true, notLoaded: [nvidia-uvm, nvidia-modeset]";

fn description(layout: &str, modules: &str) -> String {
    let machine = Machine::edited("gtx1070", &[("cudaVersion", &format!("layout: {layout}, cudaVersion"))]);
    format!("{machine}kernel: {{modules: {{{modules}}}}}\n")
}

#[test]
#[ignore = "needs a cluster: make test"]
fn its_modules_are_loaded_after_each_boot() {
    for layout in ["package", "gke", "driver-container"] {
        let mut driver = Driver::on(&description(layout, JUST_BOOTED));
        for _ in 0..2 {
            let claim = driver.claim(GPU);
            let nodes = driver.edits(&driver.prepare(&claim).unwrap()).unwrap().nodes;
            assert_eq!((nodes["/dev/nvidia-uvm"], nodes["/dev/nvidia-modeset"]), ((61, 0), (60, 254)), "{layout}");
            driver.unprepare(&claim).unwrap();
            driver.stop();
            driver.machine.sim("reboot", &[]);
            assert!(!fs::read_to_string(driver.machine.root.join("proc/devices")).unwrap().contains("uvm"));
            driver.start();
            driver.wait_ready();
        }
        assert!(!driver.events().contains("Warning"), "{}", driver.events());
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_module_that_will_not_load_is_named_by_doctor_too_until_it_does() {
    let mut driver = Driver::new(Machine::new(&description("package", "notInstalled: [nvidia-uvm]")));
    driver.start();
    let why = ["nvidia-uvm module is not loaded", "nvidia-modprobe -u -c 0` did not load it"];
    driver.wait_for_readyz(503, &why);
    assert_contains(&driver.command_output("doctor").stdout, &["FAILED", why[0], why[1]]);

    // A headless host does without nvidia-modeset.
    driver.machine.change_to(&description("package", "notLoaded: [nvidia-uvm], notInstalled: [nvidia-modeset]"));
    driver.wait_ready();
    let nodes = driver.edits_for(GPU).nodes;
    assert!(nodes.contains_key("/dev/nvidia-uvm") && !nodes.contains_key("/dev/nvidia-modeset"), "{nodes:?}");
}

/// Gives the machine a shell, and a modprobe that works only if the machine is its root and `PATH` is set, as Debian's.
fn install_modprobe(root: &Path) {
    let tools = PathBuf::from(env::var_os("GPUDRA_TEST_TOOLS").unwrap());
    for folder in ["bin", "sbin"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    fs::copy(tools.join("bin/busybox"), root.join("bin/sh")).unwrap();
    let insert = "printf 'Character devices:\\n 60 nvidia\\n 61 nvidia-uvm\\n' >/proc/devices";
    let kmod = r#"[ "$0 $1" = '/sbin/modprobe nvidia-uvm' ] && insert && echo 'nvidia_uvm 1 0' >>/proc/modules"#;
    for (program, script) in [("bin/kmod", kmod), ("sbin/insert", insert)] {
        fs::write(root.join(program), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(root.join(program), fs::Permissions::from_mode(0o755)).unwrap();
    }
    symlink("/bin/kmod", root.join("sbin/modprobe")).unwrap();
}

#[test]
#[ignore = "needs a cluster: make test"]
fn without_nvidia_modprobe_the_hosts_modprobe_runs_in_the_hosts_root() {
    let mut driver = Driver::new(Machine::new(&description("package", JUST_BOOTED)));
    fs::remove_file(driver.machine.root.join("usr/bin/nvidia-modprobe")).unwrap();
    driver.start();
    driver.wait_for_readyz(503, &["neither nvidia-modprobe nor modprobe"]);
    install_modprobe(&driver.machine.root);
    driver.wait_ready();
    assert_eq!(driver.edits_for(GPU).nodes["/dev/nvidia-uvm"], (61, 0));
}

#[test]
#[ignore = "needs a cluster and Debian's NVIDIA packages: make test"]
fn the_real_nvidia_modprobe_takes_our_arguments() {
    let mut driver = Driver::new(Machine::new(&description("talos", JUST_BOOTED)));
    let root = &driver.machine.root.clone();
    let real = PathBuf::from(env::var_os("GPUDRA_TEST_TOOLS").unwrap()).join("nvidia-driver/usr/bin/nvidia-modprobe");
    fs::copy(&real, root.join("usr/local/bin/nvidia-modprobe")).unwrap();
    // With its libraries it can run in the machine, where it sees only the machine's /dev and /proc.
    for library in run(Command::new("ldd").arg(&real), "").ok().split_whitespace().filter(|word| word.starts_with('/'))
    {
        run(Command::new("cp").args(["--parents", "--dereference", library]).arg(root), "").ok();
    }
    run(Command::new("chroot").arg(root).args(["/usr/local/bin/nvidia-modprobe", "--version"]), "").ok();
    install_modprobe(root);
    // It looks for a GPU in each function's configuration space: vendor, device, and at offset 11 the class.
    for (address, vendor, class) in [("0000:00:00.0", [0x86, 0x80], 6), ("0000:1c:00.0", [0xde, 0x10], 3)] {
        let mut config = [0; 64];
        config[..2].copy_from_slice(&vendor);
        config[11] = class;
        fs::write(root.join("sys/bus/pci/devices").join(address).join("config"), config).unwrap();
    }

    driver.start();
    driver.wait_ready();
    assert_contains(&driver.log(), &["loaded the nvidia-uvm module with", "nvidia-modprobe -u -c 0"]);
    assert_eq!(fs::metadata(root.join("dev/nvidia-uvm-tools")).unwrap().rdev(), rustix::fs::makedev(61, 1));
    assert_eq!(fs::read_link(root.join("dev/char/61:0")).unwrap(), Path::new("../nvidia-uvm"));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_hosts_nodes_get_the_owner_and_mode_that_the_modules_parameters_say() {
    let params = "noNodes: true, params: {DeviceFileUID: 7, DeviceFileGID: 44, DeviceFileMode: 432}";
    let driver = Driver::on(&description("package", params));
    driver.edits_for(GPU);
    let rights = |name: &str| {
        let node = fs::metadata(driver.machine.root.join("dev").join(name)).unwrap();
        (node.uid(), node.gid(), node.mode() & 0o777)
    };
    assert_eq!(["nvidia0", "nvidiactl", "nvidia-modeset"].map(rights), [(7, 44, 0o660); 3]);
    assert_eq!(rights("nvidia-uvm"), (0, 0, 0o666));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn where_the_administrator_makes_the_nodes_only_containers_get_them() {
    let mut driver = Driver::on(&description("package", "noNodes: true, params: {ModifyDeviceFiles: 0}"));
    assert_eq!(driver.edits_for(GPU).nodes["/dev/nvidia0"], (60, 0));
    driver.stop();

    // As in its pod, gpudra has a /dev of its own, and sees the node's root at another path.
    let dev = tempfile::tempdir().unwrap();
    let pid_file = driver.machine.scratch_file("pid", "");
    let script = r#"mount -t tmpfs dev "$DEV" && cp -a /dev/null /dev/urandom "$DEV" && mount --bind "$DEV" /dev &&
        echo $$ >"$PID_FILE" && exec "$0" "$@""#;
    let gpudra = driver.command("run");
    let mut pod = Command::new("unshare");
    pod.args(["--mount", "--propagation", "private", "sh", "-c", script]).arg(gpudra.get_program());
    pod.args(["run", "--host-root", "/", "--host-mount"]).arg(&driver.machine.root);
    pod.envs(gpudra.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let _pod = Background::start(pod.env("DEV", dev.path()).env("PID_FILE", &pid_file));
    eventually("the node in gpudra's own /dev", || {
        fs::metadata(format!("/proc/{}/root/dev/nvidia0", fs::read_to_string(&pid_file)?.trim()))
    });
    assert!(!driver.machine.root.join("dev/nvidia0").exists() && !driver.machine.root.join("dev/nvidiactl").exists());
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_driver_containers_nodes_are_linked_where_the_hosts_systemd_looks() {
    let driver = Driver::on(&description("driver-container", ""));
    let (root, link) = (&driver.machine.root, driver.machine.root.join("dev/char/60:0"));
    assert_contains(&driver.command_output("doctor").stdout, &[&format!("{} is missing", link.display())]);
    driver.edits_for(GPU);
    assert_eq!(fs::canonicalize(link).unwrap(), root.join("run/nvidia/driver/dev/nvidia0"));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_node_whose_only_gpu_cannot_be_served_is_not_ready() {
    let wsl = "gpus: [{addresses: ['7ab2:00:00.0'], pciId: '1414:008e', kernelDriver: dxgkrnl}]";
    let mut driver = Driver::new(Machine::new(wsl));
    fs::write(driver.machine.root.join("sys/bus/pci/devices/7ab2:00:00.0/class"), "0x030200").unwrap();
    driver.start();
    driver.wait_for_readyz(503, &["UnsupportedGpu", "WSL"]);
}
