//! What a container gets on real distributions. The kernel, ldconfig and the loader judge; no table of gpudra's does.

use std::{
    collections::{BTreeMap, BTreeSet},
    env::{self, consts::ARCH},
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::symlink},
    path::{Path, PathBuf},
    process::Command,
};

use gpudra_tests::{repository, run};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use serde_json::Value;
use tempfile::TempDir;

use crate::listing::{self, Host, SIMULATED_NVML, below, driver_files};

const LOADER: &str =
    if cfg!(target_arch = "aarch64") { "/lib/ld-linux-aarch64.so.1" } else { "/lib64/ld-linux-x86-64.so.2" };

macro_rules! distributions {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            check(&distribution(stringify!($name)));
        }
    )*};
}

distributions![arch, bottlerocket, cos, debian, flatcar, gpu_operator, nixos, opensuse, rpm_fusion, talos, ubuntu];

#[test]
fn links_may_lead_out_of_the_driver_root() {
    let host = distribution("nixos");
    let libraries = |arguments| {
        let mut files = driver_files(&host.machine, arguments);
        files.retain(|path, _| is_library(path));
        files
    };
    assert_eq!(libraries(&["--driver-root", "/run/opengl-driver"]), libraries(&[]));
}

fn is_library(path: &Path) -> bool {
    path.parent() == Some(Path::new("/usr/lib"))
}

fn distribution(name: &str) -> Host {
    let path = repository().join(format!("tests/layouts/{}.txt", name.replace('_', "-")));
    Host::new(&fs::read_to_string(path).unwrap())
}

/// A container gets the driver's files under all their names, gets nothing else, and can load them.
#[track_caller]
pub(crate) fn check(host: &Host) -> BTreeMap<PathBuf, PathBuf> {
    assert_eq!(host.machine.devices().len(), 1, "{}", host.machine.problems());
    let files = driver_files(&host.machine, &[]);
    let expected = [&host.libraries, &host.programs, &host.icd_files, &host.others];
    assert_eq!(files.values().collect::<BTreeSet<_>>(), expected.into_iter().flatten().collect());

    for program in &host.programs {
        assert_eq!(files.get(&Path::new("/usr/bin").join(program.file_name().unwrap())), Some(program));
    }
    let cached = host.cache().into_iter().map(|(_, path)| below(&host.root, path));
    let on_disk = everything_in(&host.root).into_iter().filter(|path| name_of(path).starts_with("lib"));
    for path in cached.chain(on_disk) {
        if let Some(file) = resolve(&host.root, &path).filter(|file| host.libraries.contains(file)) {
            assert_eq!(files.get(&Path::new("/usr/lib").join(name_of(&path))), Some(&file), "for {}", path.display());
        }
    }
    assert_eq!(Container::new(&files).missing_libraries(), BTreeSet::new());
    files
}

/// Debian's own files, as `dpkg -x` leaves them. Only NVML is replaced, because the real one needs a kernel driver.
#[test]
#[ignore = "needs Debian's NVIDIA packages: make test"]
fn debians_real_packages_load_in_a_container() {
    let packages = PathBuf::from(env::var_os("GPUDRA_TEST_TOOLS").unwrap()).join("nvidia-driver");
    let current = format!("usr/lib/{ARCH}-linux-gnu/nvidia/current");
    let nvml = fs::read_link(packages.join(&current).join("libnvidia-ml.so.1")).unwrap();
    let machine = listing::machine(name_of(&nvml).strip_prefix("libnvidia-ml.so.").unwrap(), "no-libraries");
    run(Command::new("cp").arg("-a").args(["usr", "etc"]).arg(&machine.root).current_dir(&packages), "").ok();
    fs::write(machine.root.join(&current).join(&nvml), &*SIMULATED_NVML).unwrap();

    let files = driver_files(&machine, &[]);
    let libraries = everything_in(&machine.root.join(format!("usr/lib/{ARCH}-linux-gnu")));
    assert!(libraries.len() > 20, "{libraries:?}");
    for path in libraries {
        let file = resolve(&machine.root, &path);
        assert_eq!(files.get(&Path::new("/usr/lib").join(name_of(&path))), file.as_ref(), "for {}", path.display());
    }
    for path in
        ["/usr/bin/nvidia-smi", "/usr/bin/nvidia-cuda-mps-server", "/usr/lib/xorg/modules/drivers/nvidia_drv.so"]
    {
        assert!(files.contains_key(Path::new(path)), "{path}");
    }
    // An image brings libX11 and the like itself.
    let missing = Container::new(&files).missing_libraries();
    assert!(missing.iter().all(|name| !name.contains("nv") && !name.contains("cuda")), "{missing:?}");
}

/// A folder with a link for each mount.
struct Container<'a> {
    root: TempDir,
    files: &'a BTreeMap<PathBuf, PathBuf>,
}

impl<'a> Container<'a> {
    fn new(files: &'a BTreeMap<PathBuf, PathBuf>) -> Self {
        let root = TempDir::new().unwrap();
        for (container_path, file) in files {
            let path = below(root.path(), container_path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            symlink(file, path).unwrap();
        }
        Self { root, files }
    }

    /// What the real loader does not find, of what the libraries need and the ICD files name.
    fn missing_libraries(&self) -> BTreeSet<String> {
        let folder = self.root.path().join("usr/lib");
        let mut missing = BTreeSet::new();
        let mut libraries: BTreeSet<_> =
            self.files.keys().filter(|path| is_library(path)).map(|path| name_of(path).into()).collect();
        libraries.extend(self.files.iter().filter_map(|(path, file)| self.named_by_icd_file(path, file)));
        for library in libraries {
            let mut loader = Command::new(LOADER);
            loader.args(["--inhibit-cache", "--library-path"]).arg(&folder).arg(folder.join(&library));
            let output = run(loader.env("LD_TRACE_LOADED_OBJECTS", "1"), "").ok();
            missing.extend(output.lines().filter_map(|line| line.trim().strip_suffix(" => not found")).map(Into::into));
        }
        missing
    }

    fn named_by_icd_file(&self, container_path: &Path, file: &Path) -> Option<PathBuf> {
        let library = match container_path.extension()?.to_str()? {
            "icd" => fs::read_to_string(file).unwrap().trim().to_owned(),
            "json" => {
                let json: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
                json["ICD"]["library_path"].as_str().or(json["layer"]["library_path"].as_str())?.to_owned()
            }
            _ => return None,
        };
        let is_path = library.contains('/');
        Some(if is_path {
            below(self.root.path(), container_path.with_file_name("").join(library))
        } else {
            library.into()
        })
    }
}

/// Where the kernel says that `path` leads if `root` is `/`.
fn resolve(root: &Path, path: &Path) -> Option<PathBuf> {
    let within = path.strip_prefix(root).unwrap();
    loop {
        match openat2(File::open(root).unwrap(), within, OFlags::PATH, Mode::empty(), ResolveFlags::IN_ROOT) {
            Ok(file) => return Some(fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap()),
            // The kernel gives up on `..` whenever any process renames a file meanwhile.
            Err(rustix::io::Errno::AGAIN) => {}
            Err(rustix::io::Errno::NOENT) => return None,
            Err(error) => panic!("cannot resolve {}: {error}", path.display()),
        }
    }
}

/// Every file and link below `folder`.
fn everything_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_dir() {
            paths.extend(everything_in(&entry.path()));
        } else {
            paths.push(entry.path());
        }
    }
    paths
}

fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}
