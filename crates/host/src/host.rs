//! The node's files, by the paths that the node and this process each have for them.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use crate::{links, sysfs};

/// A file tree on the node, and the way to it from this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// The tree's root as the node sees it.
    pub(crate) root: PathBuf,
    /// Where this process sees the node's `/`.
    mount: PathBuf,
    pub(crate) missing_nodes: MissingNodes,
}

/// What becomes of a device node that a container needs and that is not there yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MissingNodes {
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

    /// Whether this is for a diagnosis or a preview, which must change nothing.
    pub fn is_untouched(&self) -> bool {
        self.missing_nodes != MissingNodes::Created
    }

    /// The node's own `/`, even if this tree is a simulated machine in one of the node's folders.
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

    /// Follows links as if this tree were `/`. Left to the kernel, an absolute link would lead into our own image.
    /// Gives the path within the tree, if something is there.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let within = links::resolve(&self.local("/"), path.as_ref())?;
        Some(below(Path::new("/"), &within))
    }

    /// The text of an ordinary file, which may be reached through links.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        let resolved = self.resolve(path)?;
        let bytes = fs::read(self.local(resolved)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Unlike [`Path::join`], this keeps `base` when `path` is absolute.
fn below(base: &Path, path: &Path) -> PathBuf {
    let relative = path.components().filter(|part| *part != Component::RootDir);
    base.components().chain(relative).collect()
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
    fn a_resolved_path_starts_at_the_root_of_the_tree() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("usr/lib")).unwrap();
        symlink("/usr/lib", dir.path().join("lib")).unwrap();
        assert_eq!(Host::new(dir.path(), "/").resolve("/lib"), Some("/usr/lib".into()));
    }
}
