//! One installed driver: where its NVML is, and the way to its other files.

use std::{
    collections::HashSet,
    env, fs, iter,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use gpudra_host::{Host, sysfs};
use gpudra_model::{Problem, Reason, Version};

use super::{
    libraries::{self, Libraries},
    loader,
    manifests::{self, Manifest},
    names::{self, file_name},
    tree::DriverTree,
};
use crate::elf;

/// A driver container, GKE, then the host itself.
const ROOTS: [&str; 3] = ["/run/nvidia/driver", "/home/kubernetes/bin/nvidia", "/"];
const NVML: &str = "libnvidia-ml.so.";
pub(crate) const LIBCUDA: &str = "libcuda.so.1";
/// The usual `PATH`, then Flatcar's, Bottlerocket's and that of NixOS.
pub(crate) const PROGRAM_FOLDERS: [&str; 9] = [
    "/usr/bin",
    "/usr/sbin",
    "/usr/local/bin",
    "/bin",
    "/sbin",
    "/usr/local/sbin",
    "/opt/bin",
    "/usr/libexec/nvidia/tesla/bin",
    "/run/current-system/sw/bin",
];

/// One version of the driver's files, in one tree.
#[derive(Clone, Debug)]
pub(crate) struct Installation {
    /// The driver's root, or the host if NVML's links lead out of that.
    pub(crate) root: Host,
    /// NVML's own file, within `root`.
    pub(crate) nvml: PathBuf,
    /// As in the libraries' names: `545.23.08`.
    pub(crate) version: Option<String>,
    pub(crate) tree: DriverTree,
    /// The host's folder that holds NVML's own file.
    home: PathBuf,
    /// Changes when the file is replaced by another of the same name.
    stamp: (u64, i64, i64),
    /// Where the tree's own loader looks for libraries, in its order.
    loader_folders: Vec<PathBuf>,
}

impl Installation {
    /// Hosts keep leftovers of other versions, so the one that matches the kernel module is preferred.
    pub(crate) fn find(host: &Host, driver_root: Option<&Path>) -> Result<Self, Problem> {
        let tops = match driver_root {
            Some(root) => vec![root],
            None => ROOTS.map(Path::new).to_vec(),
        };
        let trees: Vec<_> = tops.into_iter().map(|top| DriverTree::new(host, top)).collect();
        let kernel = kernel_module_version(host);

        let mut first = None;
        for tree in trees.iter().filter(|tree| host.local(&tree.top).is_dir()) {
            for found in Self::all_in(tree) {
                if kernel.is_none() || found.version == kernel {
                    return Ok(found);
                }
                first.get_or_insert(found);
            }
        }
        first.ok_or_else(|| {
            let roots = listed(trees.iter().map(|tree| host.on_node(&tree.top)));
            let folders = listed(loader::default_folders());
            let cause = format!(
                "no 64-bit {NVML}1 below {roots}; tried ld.so.cache, the folders that ld.so.conf and the driver's ICD \
                 files name, and {folders}"
            );
            Problem::new(Reason::LibraryMissing, cause)
        })
    }

    /// Whether both have the very same file for NVML, so that a worker which has loaded one serves for the other.
    pub(crate) fn has_same_nvml(&self, other: &Self) -> bool {
        self.root == other.root && self.nvml == other.nvml && self.version == other.version && self.stamp == other.stamp
    }

    /// One of the driver's programs, set up to run from this process: the loader would not find the driver's libraries.
    pub(crate) fn tool(&self, name: &str) -> Option<Command> {
        let mut command = Command::new(self.tree.host.local(self.program(name)?));
        // Not LD_LIBRARY_PATH: those folders may also hold the host's libc, which this image's loader cannot run.
        let libraries = [Some(self.root.local(&self.nvml)), self.libcuda()].into_iter().flatten();
        command.arg0(name).env("LD_PRELOAD", env::join_paths(libraries).ok()?);
        Some(command)
    }

    /// The host's file for one of the driver's programs.
    pub(crate) fn program(&self, name: &str) -> Option<PathBuf> {
        let on_path = PROGRAM_FOLDERS.iter().map(|folder| self.tree.at(folder));
        // A driver with a prefix of its own has its programs there, and Debian has a folder for each series.
        let own = [self.home.with_file_name("bin"), self.tree.at("/usr/lib/nvidia").join(file_name(&self.home))];
        let file = on_path.chain(own).find_map(|folder| self.tree.file(folder.join(name)))?;
        // NixOS makes its programs ask for a loader in its store, and keeps an unchanged copy for containers.
        let unchanged = file.with_file_name("").with_file_name("origBin").join(name);
        self.tree.file(unchanged).or(Some(file))
    }

    /// As this process can open it.
    pub(crate) fn libcuda(&self) -> Option<PathBuf> {
        self.library(LIBCUDA)
    }

    /// One of the driver's libraries, as this process can open it.
    pub(crate) fn library(&self, soname: &str) -> Option<PathBuf> {
        let version = self.version.clone().or_else(|| kernel_module_version(&self.tree.host));
        let libraries = self.libraries(&self.manifests(), version.as_deref());
        libraries.named(soname).map(|library| self.tree.host.local(&library.file))
    }

    pub(crate) fn manifests(&self) -> Vec<Manifest> {
        manifests::find(&self.tree)
    }

    /// Files that carry another version than `version` are leftovers, and are passed over.
    pub(crate) fn libraries(&self, manifests: &[Manifest], version: Option<&str>) -> Libraries {
        let mut folders = self.loader_folders.clone();
        folders.push(self.home.clone());
        folders.extend(manifest_folders(&self.tree, manifests));
        Libraries::find(&self.tree, folders, version)
    }

    /// In the loader's order. Each folder is read only if those before it had nothing that fits.
    fn all_in(tree: &DriverTree) -> impl Iterator<Item = Self> {
        let named_by_manifests = iter::once_with(|| manifest_folders(tree, &manifests::find(tree))).flatten();
        let loader_folders = loader::folders(tree);
        let mut seen = HashSet::new();
        let folders = loader_folders.clone().into_iter().chain(named_by_manifests);
        let folders = folders.filter_map(|folder| tree.follow(folder)).filter(move |found| seen.insert(found.clone()));
        let files = folders.flat_map(|folder| nvml_files(tree, &folder));
        files.filter_map(move |path| Self::with_nvml_at(tree, &path, &loader_folders))
    }

    fn with_nvml_at(tree: &DriverTree, path: &Path, loader_folders: &[PathBuf]) -> Option<Self> {
        let file = tree.follow(path).filter(|file| !libraries::is_stub(file))?;
        let local = tree.host.local(&file);
        elf::native_library(&local)?;
        let metadata = fs::metadata(local).ok()?;
        let version = names::driver_version(file_name(&file)).or(names::driver_version(file_name(path)));
        let (root, nvml) = match file.strip_prefix(&tree.top) {
            Ok(within) => (&tree.inner, Path::new("/").join(within)),
            Err(_) => (&tree.host, file.clone()),
        };
        Some(Self {
            root: root.clone(),
            nvml,
            version: version.map(str::to_owned),
            tree: tree.clone(),
            home: file.parent()?.to_owned(),
            stamp: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
            loader_folders: loader_folders.to_vec(),
        })
    }
}

/// The version of the loaded `nvidia` module, as in the libraries' names.
pub(crate) fn kernel_module_version(host: &Host) -> Option<String> {
    sysfs::text(host.local("/sys/module/nvidia/version")).or_else(|| {
        let banner = sysfs::text(host.local("/proc/driver/nvidia/version"))?;
        let is_version = |word: &&str| word.contains('.') && Version::from_vendor(word).is_some();
        banner.lines().next()?.split_whitespace().find(is_version).map(str::to_owned)
    })
}

/// Sorted, so that the soname comes first.
fn nvml_files(tree: &DriverTree, folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(tree.host.local(folder)).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut files: Vec<_> = names.filter(|name| name.starts_with(NVML)).map(|name| folder.join(name)).collect();
    files.sort();
    files
}

/// The folders of the libraries that ICD files name by a path.
fn manifest_folders(tree: &DriverTree, manifests: &[Manifest]) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for manifest in manifests {
        for path in &manifest.library_paths {
            folders.extend(manifest.library(tree, path).and_then(|file| Some(file.parent()?.to_owned())));
        }
    }
    folders
}

fn listed(paths: impl IntoIterator<Item = PathBuf>) -> String {
    paths.into_iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
}
