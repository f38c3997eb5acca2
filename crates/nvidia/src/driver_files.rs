//! The files of the host's driver that a container needs, and where each goes in it.

use std::{
    collections::BTreeMap,
    env::consts::ARCH,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use gpudra_host::sysfs;
use gpudra_model::{Mount, Problem, Reason};

use crate::installation::{
    DriverTree, Installation, LIBCUDA, Libraries, Manifest,
    names::{self, file_name},
};

/// Debian's glibc and musl look here with no cache and no setting, and the hook lists it in the cache for the others.
const LIBRARY_FOLDER: &str = "/usr/lib";
/// Red Hat's glibc looks here. Each mount costs a pod's start time, so it gets only the names that most programs use.
const FALLBACK_FOLDER: &str = "/usr/lib64";
const FALLBACK_ALIASES: [&str; 2] = ["libcuda.so", "libnvidia-ml.so"];
/// Names that programs link or load, and that not every host has. Each follows the stem of its library.
const ALIASES: [(&str, &str); 7] = [
    ("libcuda", "libcuda.so"),
    ("libnvidia-ml", "libnvidia-ml.so"),
    ("libnvcuvid", "libnvcuvid.so"),
    ("libnvidia-encode", "libnvidia-encode.so"),
    ("libnvidia-opticalflow", "libnvidia-opticalflow.so"),
    ("libnvidia-vulkan-producer", "libnvidia-vulkan-producer.so"),
    ("libGLX_nvidia", "libGLX_indirect.so.0"),
];
/// Libraries that an image's libgbm and libvdpau open by a path below their own folder.
const BACKENDS: [(&str, &str); 2] =
    [("libnvidia-allocator", "gbm/nvidia-drm_gbm.so"), ("libvdpau_nvidia", "vdpau/libvdpau_nvidia.so.1")];

/// X.org's modules, each with its folder below `xorg/modules`.
const XORG_MODULES: [(&str, &str); 2] = [("drivers", "nvidia_drv.so"), ("extensions", "libglxserver_nvidia.so")];

const TOOLS: [&str; 7] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];
const OPTIX_DATA: &str = "nvoptix.bin";
const OPTIX_FOLDERS: [&str; 5] =
    ["/etc/nvidia", "/usr/share/nvidia", "/usr/local/share/nvidia", "/usr/local/etc/nvidia", "/nvidia"];
const FIRMWARE_FOLDERS: [&str; 3] = ["/lib/firmware", "/usr/lib/firmware", "/lib/firmware/updates"];
const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

/// Fails if they would not include libcuda, without which next to nothing can use a GPU.
pub(crate) fn driver_files(driver: &Installation, version: Option<&str>) -> Result<Arc<[Mount]>, Problem> {
    let manifests = driver.manifests();
    let libraries = driver.libraries(&manifests, version);
    if libraries.named(LIBCUDA).is_none() {
        let nvml = driver.root.on_node(&driver.nvml);
        let of_version = version.map(|version| format!(" of version {version}")).unwrap_or_default();
        let cause = format!(
            "the driver has {} but no 64-bit {LIBCUDA}{of_version}, so containers could not use CUDA",
            nvml.display()
        );
        return Err(Problem::new(Reason::LibraryMissing, cause));
    }

    let mut files = Files { tree: &driver.tree, by_container_path: BTreeMap::new() };
    files.add_libraries(&libraries);
    files.add_manifests(&manifests, &libraries);
    files.add_xorg_modules(driver, &libraries, version);
    files.add_optix_data(&libraries);
    for tool in TOOLS {
        files.add_first(driver.program(tool), Path::new("/usr/bin").join(tool));
    }
    if let Some(version) = version {
        files.add_firmware(version);
    }
    files.add_sockets();

    let host = &driver.tree.host;
    let mounts = files.by_container_path.into_iter();
    Ok(mounts.map(|(container_path, file)| Mount { container_path, host_path: host.on_node(file) }).collect())
}

struct Files<'a> {
    tree: &'a DriverTree,
    by_container_path: BTreeMap<PathBuf, PathBuf>,
}

impl Files<'_> {
    /// The first file found for a path keeps it.
    fn add(&mut self, file: &Path, container_path: PathBuf) {
        self.by_container_path.entry(container_path).or_insert_with(|| file.to_owned());
    }

    /// Adds the first of `paths` that leads to a file.
    fn add_first(&mut self, paths: impl IntoIterator<Item = PathBuf>, container_path: PathBuf) {
        if let Some(file) = paths.into_iter().find_map(|path| self.tree.file(path)) {
            self.add(&file, container_path);
        }
    }

    /// Each name is a mount of its own, so that a library loads whether or not the hook can run.
    fn add_libraries(&mut self, libraries: &Libraries) {
        let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
        for library in &libraries.all {
            let stem = names::stem(&library.soname);
            let aliases = ALIASES.iter().filter(|(of, _)| *of == stem).map(|(_, alias)| *alias);
            for name in library.names.iter().map(String::as_str).chain(aliases) {
                self.add(&library.file, Path::new(LIBRARY_FOLDER).join(name));
                if name == library.soname || FALLBACK_ALIASES.contains(&name) {
                    self.add(&library.file, Path::new(FALLBACK_FOLDER).join(name));
                }
            }
            for (_, path) in BACKENDS.iter().filter(|(of, _)| *of == stem) {
                for folder in [LIBRARY_FOLDER, FALLBACK_FOLDER, &multiarch] {
                    self.add(&library.file, Path::new(folder).join(path));
                }
            }
            for path in &library.needed_paths {
                self.add_library_at(libraries, file_name(path), path);
            }
        }
    }

    /// A manifest goes in as it is, so a library that it names by a path must be at that path too.
    fn add_manifests(&mut self, manifests: &[Manifest], libraries: &Libraries) {
        for manifest in manifests {
            if self.by_container_path.contains_key(&manifest.container_path) {
                continue;
            }
            self.add(&manifest.file, manifest.container_path.clone());
            for path in &manifest.library_paths {
                let file = manifest.library(self.tree, path);
                let name = file_name(file.as_deref().unwrap_or(path));
                self.add_library_at(libraries, name, &manifest.container_path.with_file_name("").join(path));
            }
        }
    }

    /// Nothing is added if `name` is not the driver's.
    fn add_library_at(&mut self, libraries: &Libraries, name: &str, container_path: &Path) {
        if let Some(library) = libraries.named(name) {
            self.add(&library.file, without_dots(container_path));
        }
    }

    fn add_xorg_modules(&mut self, driver: &Installation, libraries: &Libraries, version: Option<&str>) {
        let version = version.unwrap_or_default();
        let series = version.split('.').next().unwrap_or_default();
        // Debian has them in the folder of the driver's programs, and NixOS in the `lib` beside that.
        let programs = driver.program("nvidia-smi").map(|smi| smi.with_file_name(""));
        let beside_programs = programs.as_ref().map(|programs| programs.with_file_name("lib"));
        let mut folders = Vec::new();
        for base in libraries.folders.iter().chain(&beside_programs) {
            for below in ["xorg/modules/updates", "xorg/modules", "nvidia/xorg", &format!("nvidia-{series}/xorg")] {
                folders.extend(self.tree.follow(base.join(below)));
            }
        }
        folders.extend(programs);
        folders.extend(libraries.named(LIBCUDA).map(|libcuda| libcuda.file.with_file_name("")));

        for (kind, module) in XORG_MODULES {
            let places = folders.iter().flat_map(|folder| [folder.join(kind), folder.clone()]);
            let mut paths = places.flat_map(|place| [place.join(format!("{module}.{version}")), place.join(module)]);
            let Some(file) = paths.find_map(|path| self.tree.file(path)) else { continue };
            for folder in [LIBRARY_FOLDER, FALLBACK_FOLDER] {
                self.add(&file, Path::new(folder).join("xorg/modules").join(kind).join(module));
            }
        }
    }

    /// Some hosts keep it beside its library.
    fn add_optix_data(&mut self, libraries: &Libraries) {
        let usual = OPTIX_FOLDERS.map(|folder| self.tree.at(folder).join(OPTIX_DATA));
        let beside = libraries.named("libnvoptix.so.1").map(|library| library.file.with_file_name(OPTIX_DATA));
        self.add_first(usual.into_iter().chain(beside), Path::new("/usr/share/nvidia").join(OPTIX_DATA));
    }

    fn add_firmware(&mut self, version: &str) {
        // A system that keeps its firmware elsewhere has told the kernel so.
        let set_in_kernel = sysfs::text(self.tree.host.local("/sys/module/firmware_class/parameters/path"));
        let usual = FIRMWARE_FOLDERS.map(|folder| self.tree.at(folder));
        let below = Path::new("nvidia").join(version);
        for folder in usual.into_iter().chain(set_in_kernel.map(PathBuf::from)).map(|base| base.join(&below)) {
            for name in self.tree.names(&folder).iter().filter(|name| name.starts_with("gsp")) {
                self.add_first([folder.join(name)], Path::new("/lib/firmware").join(&below).join(name));
            }
        }
    }

    fn add_sockets(&mut self) {
        for socket in SOCKETS.map(Path::new) {
            if let Some(file) = self.tree.follow_named(socket).filter(|file| !self.tree.host.local(file).is_dir()) {
                self.add(&file, socket.to_owned());
            }
        }
    }
}

/// `/usr/lib/../x` as `/usr/x`, which is how a runtime wants a mount's path.
fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    plain
}
