//! The files of the host's driver that a container needs, and where each goes in it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use gpudra_host::{Host, sysfs};
use gpudra_model::Mount;

use crate::{
    elf,
    installation::{Installation, library_dirs},
};

/// Where loaders look with no cache and no setting: the first for Debian's glibc and musl, the second for Red Hat's.
const LOADER_DIRS: [&str; 2] = ["/usr/lib", "/usr/lib64"];
/// Libraries that come with the driver but carry a version of their own.
const OTHERWISE_VERSIONED: [&str; 3] = ["libnvidia-egl-", "libnvidia-nvvm70.", "libnvidia-api."];
/// Further names that programs link or load.
const ALIASES: [(&str, &str); 2] = [("libcuda.so.1", "libcuda.so"), ("libnvidia-ml.so.1", "libnvidia-ml.so")];

pub(crate) const TOOL_DIRS: [&str; 4] = ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/bin"];
const TOOLS: [&str; 7] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];

const CONFIG_ROOTS: [&str; 5] = ["/etc", "/usr/share", "/usr/local/share", "/usr/local/etc", "/"];
/// ICD files and the like: where they go, their folder, and what their names contain.
const CONFIGS: [(&str, &str, &str); 6] = [
    ("/etc", "vulkan/icd.d", "nvidia_icd"),
    ("/etc", "vulkan/implicit_layer.d", "nvidia_layers"),
    ("/etc", "OpenCL/vendors", "nvidia.icd"),
    ("/usr/share", "glvnd/egl_vendor.d", "nvidia"),
    ("/usr/share", "egl/egl_external_platform.d", "nvidia"),
    ("/usr/share", "nvidia", "nvoptix.bin"),
];
const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];

/// By path in the container. The first file found for a path keeps it.
#[derive(Default)]
struct Files(BTreeMap<PathBuf, PathBuf>);

impl Files {
    fn add(&mut self, tree: &Host, source: impl AsRef<Path>, target: impl Into<PathBuf>) {
        if let Some(source) = tree.resolve(source).filter(|source| !tree.local(source).is_dir()) {
            self.0.entry(target.into()).or_insert_with(|| tree.on_node(source));
        }
    }
}

pub(crate) fn driver_files(host: &Host, driver: &Installation, version: &str) -> Arc<[Mount]> {
    let (root, mut files) = (&driver.root, Files::default());
    let names = |dir: &Path| root.resolve(dir).map(|dir| sysfs::names(root.local(dir))).unwrap_or_default();

    let suffix = format!(".so.{version}");
    let is_ours =
        |name: &String| name.ends_with(&suffix) || OTHERWISE_VERSIONED.iter().any(|lib| name.starts_with(lib));
    for dir in library_dirs(root).into_iter().flat_map(|dir| [dir.join("vdpau"), dir]) {
        for name in names(&dir).into_iter().filter(is_ours) {
            add_library(&mut files, root, &dir.join(name));
        }
    }
    add_library(&mut files, root, &driver.nvml);

    for (dir, tool) in TOOL_DIRS.iter().flat_map(|dir| TOOLS.map(|tool| (Path::new(dir), tool))) {
        files.add(root, dir.join(tool), Path::new("/usr/bin").join(tool));
    }
    for (target_root, folder, part) in CONFIGS {
        for dir in CONFIG_ROOTS.map(|config_root| Path::new(config_root).join(folder)) {
            for name in names(&dir).iter().filter(|name| name.contains(part) && !name.contains("i686")) {
                files.add(root, dir.join(name), Path::new(target_root).join(folder).join(name));
            }
        }
    }
    let firmware = Path::new("/lib/firmware/nvidia").join(version);
    for name in names(&firmware).iter().filter(|name| name.starts_with("gsp")) {
        files.add(root, firmware.join(name), firmware.join(name));
    }
    for (tree, socket) in [root, host].into_iter().flat_map(|tree| SOCKETS.map(|socket| (tree, socket))) {
        files.add(tree, socket, socket);
    }
    files.0.into_iter().map(|(container_path, host_path)| Mount { container_path, host_path }).collect()
}

/// Each library goes in under its soname, so that it loads whether or not the hook can list it in the cache.
fn add_library(files: &mut Files, root: &Host, path: &Path) {
    let Some(file) = root.resolve(path) else { return };
    let Some(library) = elf::native_library(&root.local(&file)) else { return };
    let Some(soname) = library.soname.as_deref().or_else(|| path.file_name()?.to_str()) else { return };
    let aliases = ALIASES.iter().filter(|(name, _)| *name == soname).map(|(_, alias)| *alias);
    for name in aliases.chain([soname]) {
        for dir in LOADER_DIRS {
            files.0.entry(Path::new(dir).join(name)).or_insert_with(|| root.on_node(&file));
        }
    }
}
