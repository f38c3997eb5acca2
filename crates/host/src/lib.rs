//! How gpudra reads a node. Every backend goes through a [`Host`], so a folder can stand in for a machine.

mod device_node;
mod files;
mod other_gpus;
mod pci;
pub mod sysfs;
pub mod uevent;

use std::{
    ffi::OsString,
    fs,
    path::{Component, Path, PathBuf},
};

pub use device_node::{DeviceNumber, Majors, NodeRules};
pub use files::replace_file;
pub use pci::{Bus, PciGpu};

/// The kernel gives up on a chain of links at the same depth.
const MAX_LINKS: usize = 40;

/// A file tree on the node, and the way to it from this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// The tree's root as the node sees it.
    root: PathBuf,
    /// Where this process sees the node's `/`.
    mount: PathBuf,
    missing_nodes: MissingNodes,
}

/// What becomes of a device node that a container needs and that is not there yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum MissingNodes {
    Created,
    Reported,
    Assumed,
}

impl Host {
    pub fn new(root: impl Into<PathBuf>, mount: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), mount: mount.into(), missing_nodes: MissingNodes::Created }
    }

    /// For a diagnosis, which reports a missing device node instead of creating it.
    pub fn untouched(self) -> Self {
        Self { missing_nodes: MissingNodes::Reported, ..self }
    }

    /// For a preview, which changes nothing either, and names a missing device node as if it had been created.
    pub fn previewed(self) -> Self {
        Self { missing_nodes: MissingNodes::Assumed, ..self }
    }

    /// Whether this is for a diagnosis, which must change nothing.
    pub fn is_untouched(&self) -> bool {
        self.missing_nodes != MissingNodes::Created
    }

    /// The node's own `/`, also where this tree is a simulated machine on it.
    pub fn node(&self) -> Self {
        Self { root: "/".into(), ..self.clone() }
    }

    pub fn boot_id(&self) -> String {
        sysfs::text(self.local("/proc/sys/kernel/random/boot_id")).unwrap_or_default()
    }

    /// The tree that starts at `path` of this one, such as a driver container's.
    pub fn subtree(&self, path: impl AsRef<Path>) -> Self {
        let path = self.resolve(&path).unwrap_or_else(|| path.as_ref().to_owned());
        Self { root: self.on_node(path), ..self.clone() }
    }

    /// `path` as the container runtime must be told it.
    pub fn on_node(&self, path: impl AsRef<Path>) -> PathBuf {
        below(&self.root, path.as_ref())
    }

    /// `path` as this process can open it.
    pub fn local(&self, path: impl AsRef<Path>) -> PathBuf {
        below(&self.mount, &self.on_node(path))
    }

    /// Follows links as if this tree were `/`: left to the kernel, an absolute link would lead into our own image.
    /// Gives the path within the tree, if something is there.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let steps = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut resolved, mut pending, mut links) = (PathBuf::from("/"), steps(path.as_ref()), 0);
        while let Some(step) = pending.pop() {
            if step == ".." {
                resolved.pop();
                continue;
            }
            let next = resolved.join(step);
            let local = self.local(&next);
            if next.parent().is_some() && fs::symlink_metadata(&local).ok()?.is_symlink() {
                links += 1;
                if links > MAX_LINKS {
                    return None;
                }
                pending.extend(steps(&fs::read_link(local).ok()?));
            } else {
                resolved = next.components().collect();
            }
        }
        Some(resolved)
    }

    /// The text of an ordinary file, which may be reached through links.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let bytes = fs::read(self.local(self.resolve(path)?)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn below(base: &Path, path: &Path) -> PathBuf {
    base.components().chain(path.components().filter(|part| *part != Component::RootDir)).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_node_and_this_process_see_different_paths() {
        let host = Host::new("/sim", "/host");
        assert_eq!(host.on_node("/dev/kfd"), Path::new("/sim/dev/kfd"));
        assert_eq!(host.local("/dev/kfd"), Path::new("/host/sim/dev/kfd"));
    }

    #[test]
    fn links_never_lead_out_of_the_tree() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("usr/lib")).unwrap();
        fs::write(dir.path().join("usr/lib/real"), "").unwrap();
        for (link, target) in
            [("lib", "/usr/lib"), ("usr/lib/up", "../../../../lib/./real"), ("out", "/etc/passwd"), ("loop", "loop")]
        {
            symlink(target, dir.path().join(link)).unwrap();
        }
        let host = Host::new(dir.path(), "/");
        assert_eq!(host.resolve("/lib/up"), Some("/usr/lib/real".into()));
        assert_eq!(host.resolve("/out"), None);
        assert_eq!(host.resolve("/loop"), None);
    }
}
