//! NVIDIA's own libraries, as Debian ships them, on a machine without their kernel driver.
#![allow(unsafe_code)]

use std::{
    env::{self, consts::ARCH},
    fs,
    path::{Path, PathBuf},
};

use gpudra_nvidia::SYMBOLS;
use gpudra_tests::{Machine, assert_contains, binary, run, skip};

fn real_library(series: &str) -> PathBuf {
    let tools = env::var("GPUDRA_TEST_TOOLS").expect("`make test` fetches the libraries and says where they are");
    fs::canonicalize(format!("{tools}/nvidia/usr/lib/{ARCH}-linux-gnu/nvidia/{series}/libnvidia-ml.so.1")).unwrap()
}

fn missing_from(library: &Path) -> Vec<&'static str> {
    // SAFETY: NVML's initialisers touch no GPU, and no symbol is called.
    let library = unsafe { libloading::Library::new(library) }.unwrap();
    // SAFETY: as above.
    let has = |name: &str| unsafe { library.get::<*const ()>(name.as_bytes()) }.is_ok();
    SYMBOLS.iter().map(|symbol| symbol.name).filter(|name| !has(name)).collect()
}

#[test]
#[ignore = "needs NVIDIA's libraries: make test"]
fn every_symbol_is_present_or_has_a_fallback() {
    for series in ["tesla-470", "current"] {
        let missing = missing_from(&real_library(series));
        for symbol in SYMBOLS.iter().filter(|symbol| symbol.fallback.is_none()) {
            assert!(!missing.contains(&symbol.name), "{series} lacks {}", symbol.name);
        }
    }
}

#[test]
#[ignore = "needs NVIDIA's libraries: make test"]
fn the_simulated_470_lacks_what_the_real_one_lacks() {
    let missing = missing_from(&real_library("tesla-470"));
    assert!(missing.contains(&"nvmlDeviceGetNumGpuCores"));
    assert_eq!(missing_from(&Machine::new("k80").root.join("usr/lib64/libnvidia-ml.so.1")), missing);
}

#[test]
#[ignore = "needs NVIDIA's libraries: make test"]
fn without_a_kernel_driver_both_say_so() {
    if Path::new("/proc/driver/nvidia").exists() {
        return skip("this machine has NVIDIA's kernel driver");
    }
    let control_node = Path::new("/dev/nvidiactl");
    let had_control_node = control_node.exists();
    for series in ["tesla-470", "current"] {
        let machine = Machine::new(&Machine::edited("k80", &[("runfile", "no-libraries")]));
        let (library, dir) = (real_library(series), machine.root.join("usr/lib64"));
        let name = library.file_name().unwrap().to_str().unwrap();
        fs::create_dir(&dir).unwrap();
        fs::copy(&library, dir.join(name)).unwrap();
        let mut devices = machine.with_private_dev(binary("gpudra").get_program());
        assert_contains(
            &run(devices.args(["devices", "--host-root"]).arg(&machine.root), "").stderr,
            &["KernelDriverMissing: gpu-0000-00-1e-0", name, "driver not loaded", "Install"],
        );
    }
    assert_eq!(control_node.exists(), had_control_node, "the real library has made a node in this machine's /dev");
}
