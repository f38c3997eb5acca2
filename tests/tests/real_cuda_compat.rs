//! The hook on an image with NVIDIA's real forward-compatible libcuda 595, beside the real libcuda 535 as the host's.
//!
//! glibc's real loader picks one of them, and the library says which CUDA version it is. That needs no GPU.

use std::{
    env::{self, consts::ARCH},
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use gpudra_tests::{assert_contains, run};
use serde_json::json;
use tempfile::TempDir;

const HOSTS_CUDA: &str = "12020";
const IMAGES_CUDA: &str = "13020";
const COMPAT: &str = "usr/local/cuda-13.2/compat";
const PROBE: &str = r#"
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    int version = 0;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    ((int (*)(int *))dlsym(library, "cuDriverGetVersion"))(&version);
    printf("%d", version);
}
"#;

fn tools(path: &str) -> PathBuf {
    let tools = env::var_os("GPUDRA_TEST_TOOLS").expect("`make test` fetches the libraries and says where they are");
    Path::new(&tools).join(path)
}

fn shell(script: &str, arguments: &[&Path]) -> String {
    run(Command::new("sh").args(["-ec", script, "sh"]).args(arguments), "").ok()
}

#[derive(Clone, Copy, Debug)]
enum Glibc {
    /// This machine's.
    Own,
    RedHat,
}

/// A bundle whose root is laid out as NVIDIA's CUDA images are, with the host's libcuda where a spec mounts it.
struct Container(TempDir);

impl Container {
    fn new(glibc: Glibc) -> Self {
        let container = Self(TempDir::new().unwrap());
        let root = container.root();
        for dir in ["bin", "etc/alternatives", "etc/ld.so.conf.d", "usr/lib", "usr/lib64", "usr/local/cuda-13.2"] {
            fs::create_dir_all(root.join(dir)).unwrap();
        }
        fs::write(root.join("etc/ld.so.conf"), "include /etc/ld.so.conf.d/*.conf\n").unwrap();
        symlink("/etc/alternatives/cuda", root.join("usr/local/cuda")).unwrap();
        symlink("/usr/local/cuda-13.2", root.join("etc/alternatives/cuda")).unwrap();
        shell(r#"cp -a "$1" "$2""#, &[&tools("cuda-compat/cuda-compat"), &root.join(COMPAT)]);

        let hosts = tools(&format!("mps/usr/lib/{ARCH}-linux-gnu/nvidia/current/libcuda.so.1"));
        container.install_glibc(glibc, &hosts);
        container.inside(&["/bin/ldconfig"]);
        fs::copy(hosts, root.join("usr/lib/libcuda.so.1")).unwrap();
        for name in ["usr/lib/libcuda.so", "usr/lib64/libcuda.so.1", "usr/lib64/libcuda.so"] {
            fs::hard_link(root.join("usr/lib/libcuda.so.1"), root.join(name)).unwrap();
        }

        let config = json!({"root": {"path": "rootfs"}, "linux": {"devices": [{"path": "/dev/nvidia1"}]}});
        fs::write(container.path("config.json"), config.to_string()).unwrap();
        // Written by another process: a file that this one had open might be inherited, and then cannot run.
        fs::write(container.path("program"), gpudra_hook::program().unwrap()).unwrap();
        shell(r#"install "$1" "$2""#, &[&container.path("program"), &container.path("hook")]);
        container
    }

    /// Installs the loader, `ldconfig`, the libraries that libcuda needs, and the probe.
    fn install_glibc(&self, glibc: Glibc, libcuda: &Path) {
        let root = self.root();
        let mut compiler = Command::new("cc");
        compiler.args(["-Wall", "-Werror", "-x", "c", "-", "-ldl", "-o"]).arg(root.join("bin/probe"));
        match glibc {
            Glibc::Own => {
                let script = r#"ldd "$2" | grep -oE '/[^ ]+' | xargs cp --dereference --parents --target-directory "$1"
                    cp "$(PATH=/usr/sbin:/sbin; command -v ldconfig.real || command -v ldconfig)" "$1/bin/ldconfig""#;
                shell(script, &[&root, libcuda]);
            }
            Glibc::RedHat => {
                let sysroot = tools(&format!("redhat/{ARCH}-conda-linux-gnu/sysroot"));
                let script = r#"ln -s usr/lib64 "$1/lib64" && cp "$2/sbin/ldconfig" "$1/bin/" && cd "$2/lib64"
                    cp --dereference ld-linux-* libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 "$1/lib64/""#;
                shell(script, &[&root, &sysroot]);
                // The probe is linked with that glibc, since this machine's has symbols that it lacks.
                compiler.arg("--sysroot").arg(&sysroot).arg("-B").arg(sysroot.join("usr/lib64"));
            }
        }
        run(&mut compiler, PROBE).ok();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn root(&self) -> PathBuf {
        self.path("rootfs")
    }

    /// Runs the hook for a host with this driver. Its second GPU, which the container has, is called `model`.
    fn run_hook(&self, version: &str, model: &str) {
        for (minor, model) in ["NVIDIA GeForce GT 1030", model].into_iter().enumerate() {
            let gpu = self.path(&format!("driver/nvidia/gpus/0000:0{minor}:00.0"));
            fs::create_dir_all(&gpu).unwrap();
            fs::write(gpu.join("information"), format!("Model: \t\t {model}\nDevice Minor: \t {minor}\n")).unwrap();
        }
        let mut hook = Command::new("unshare");
        hook.args(["--mount", "sh", "-ec", r#"mount --bind driver /proc/driver; exec ./hook "$@""#, "sh"]);
        hook.args(["/usr/lib/libcuda.so", "/usr/lib/libcuda.so.1", &format!("/usr/lib/libcuda.so.{version}")]);
        let output = run(hook.current_dir(self.path("")), &json!({"bundle": self.path("")}).to_string());
        assert_eq!(output.stderr, "");
    }

    /// The container has no `/dev`, so NVIDIA's library can make no node.
    fn inside(&self, command: &[&str]) -> String {
        run(Command::new("unshare").arg("--root").arg(self.root()).args(command).env_remove("LD_LIBRARY_PATH"), "").ok()
    }

    fn cuda_version(&self) -> String {
        let version = self.inside(&["/bin/probe", "libcuda.so.1"]);
        assert_eq!(self.inside(&["/bin/probe", "libcuda.so"]), version);
        version
    }
}

const H100: &str = "NVIDIA H100 80GB HBM3";

#[test]
#[ignore = "needs root and NVIDIA's libraries: make test"]
fn the_loader_takes_the_images_libcuda_on_the_older_drivers_that_it_lists() {
    for glibc in [Glibc::Own, Glibc::RedHat] {
        let container = Container::new(glibc);
        let cache = container.root().join("etc/ld.so.cache");
        let images_cache = fs::read(&cache).unwrap();
        // The library's note lists 535, 570, 580, 590 and 595.
        for (version, expected) in [
            ("470.256.02", HOSTS_CUDA),
            ("535.261.03", IMAGES_CUDA),
            ("550.163.01", HOSTS_CUDA),
            ("580.65.06", IMAGES_CUDA),
            ("595.45.03", IMAGES_CUDA),
            ("595.45.04", HOSTS_CUDA),
            ("610.43.02", HOSTS_CUDA),
        ] {
            fs::write(&cache, &images_cache).unwrap();
            container.run_hook(version, H100);
            assert_eq!(container.cuda_version(), expected, "{glibc:?} on {version}");
        }
    }
}

#[test]
#[ignore = "needs root and NVIDIA's libraries: make test"]
fn its_compilers_come_with_it_and_it_stays_first_when_the_container_runs_ldconfig() {
    for glibc in [Glibc::Own, Glibc::RedHat] {
        let container = Container::new(glibc);
        container.run_hook("535.261.03", H100);
        assert_contains(
            &container.inside(&["/bin/ldconfig", "-p"]),
            &["/usr/local/cuda/compat/libnvidia-ptxjitcompiler.so.1", "/usr/local/cuda/compat/libnvidia-nvvm.so.4"],
        );
        container.inside(&["/bin/ldconfig"]);
        assert_eq!(container.cuda_version(), IMAGES_CUDA, "{glibc:?}");
    }
}

#[test]
#[ignore = "needs root and NVIDIA's libraries: make test"]
fn without_its_note_it_is_taken_on_every_older_branch() {
    let container = Container::new(Glibc::Own);
    let library = container.root().join(COMPAT).join("libcuda.so.595.45.04");
    let mut bytes = fs::read(&library).unwrap();
    let name = b".note.cuda.fwd_compatibility";
    let at = bytes.windows(name.len()).rposition(|window| window == name).unwrap();
    bytes[at] = b'_';
    fs::write(&library, bytes).unwrap();

    container.run_hook("595.45.03", H100);
    assert_eq!(container.cuda_version(), HOSTS_CUDA);
    container.run_hook("550.163.01", H100);
    assert_eq!(container.cuda_version(), IMAGES_CUDA);
}

#[test]
#[ignore = "needs root and NVIDIA's libraries: make test"]
fn a_geforce_keeps_the_hosts_libcuda() {
    let container = Container::new(Glibc::Own);
    container.run_hook("535.261.03", "NVIDIA GeForce RTX 4090");
    assert_eq!(container.cuda_version(), HOSTS_CUDA);
}
