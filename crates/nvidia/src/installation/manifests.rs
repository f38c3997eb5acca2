//! The files by which Vulkan, EGL, OpenCL and X.org find the driver: ICD files and the like.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::tree::DriverTree;

/// Where hosts keep them. GKE has its folders at the top of the driver's root, and NixOS below `/run`.
const HOST_FOLDERS: [&str; 8] = [
    "/etc",
    "/usr/share",
    "/usr/local/share",
    "/usr/local/etc",
    "/",
    "/share",
    "/run/opengl-driver/share",
    "/run/opengl-driver/etc",
];

struct Kind {
    folder: &'static str,
    /// What the driver's files there have in their names.
    mark: &'static str,
    /// Where an image's programs look for `folder`.
    in_container: &'static str,
}

const KINDS: [Kind; 8] = [
    Kind { folder: "vulkan/icd.d", mark: "nvidia", in_container: "/etc" },
    Kind { folder: "vulkan/implicit_layer.d", mark: "nvidia_layers", in_container: "/etc" },
    Kind { folder: "vulkansc/icd.d", mark: "nvidia", in_container: "/etc" },
    Kind { folder: "OpenCL/vendors", mark: "nvidia.icd", in_container: "/etc" },
    Kind { folder: "glvnd/egl_vendor.d", mark: "nvidia", in_container: "/usr/share" },
    Kind { folder: "egl/egl_external_platform.d", mark: "nvidia", in_container: "/usr/share" },
    // Other files in this folder are the administrator's, and describe the host's screens.
    Kind { folder: "X11/xorg.conf.d", mark: "10-nvidia.conf", in_container: "/usr/share" },
    Kind { folder: "X11/xorg.conf.d", mark: "nvidia-drm-outputclass.conf", in_container: "/usr/share" },
];

pub(crate) struct Manifest {
    /// The file itself, with no link in its path.
    pub(crate) file: PathBuf,
    pub(crate) container_path: PathBuf,
    /// The libraries that it names by a path. That is absolute, or starts from the manifest's folder.
    pub(crate) library_paths: Vec<PathBuf>,
    /// Where the host's programs find it.
    folder: PathBuf,
}

impl Manifest {
    /// The host's file for one of `library_paths`.
    pub(crate) fn library(&self, tree: &DriverTree, path: &Path) -> Option<PathBuf> {
        if path.is_absolute() { tree.follow_named(path) } else { tree.follow(self.folder.join(path)) }
    }
}

pub(super) fn find(tree: &DriverTree) -> Vec<Manifest> {
    let bases: Vec<_> = HOST_FOLDERS.iter().filter_map(|base| tree.follow(tree.at(base))).collect();
    let mut manifests = Vec::new();
    for kind in &KINDS {
        for folder in bases.iter().map(|base| base.join(kind.folder)) {
            for name in tree.names(&folder) {
                if !name.contains(kind.mark) || name.contains("i686") {
                    continue;
                }
                let Some(file) = tree.file(folder.join(&name)) else { continue };
                let text = tree.read(&file).unwrap_or_default();
                manifests.push(Manifest {
                    file,
                    container_path: Path::new(kind.in_container).join(kind.folder).join(&name),
                    library_paths: library_paths(&name, &text),
                    folder: folder.clone(),
                });
            }
        }
    }
    manifests
}

/// A name with no slash is left out, because the loader finds that library like any other.
fn library_paths(name: &str, text: &[u8]) -> Vec<PathBuf> {
    let mut libraries = Vec::new();
    if name.ends_with(".icd") {
        libraries.push(String::from_utf8_lossy(text).trim().to_owned());
    } else if let Ok(json) = serde_json::from_slice::<Value>(text) {
        let layers = json["layers"].as_array().into_iter().flatten();
        let entries = [&json["ICD"], &json["layer"]].into_iter().chain(layers);
        libraries.extend(entries.filter_map(|entry| entry["library_path"].as_str()).map(str::to_owned));
    }
    libraries.into_iter().filter(|library| library.contains('/')).map(PathBuf::from).collect()
}
