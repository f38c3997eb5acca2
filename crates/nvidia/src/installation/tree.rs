//! The part of a host in which a driver is installed.

use std::{
    fs,
    path::{Path, PathBuf},
};

use gpudra_host::{Host, sysfs};

/// A driver's root. It may be a whole system, as a driver container's is, or only a prefix whose links lead out of it.
///
/// Unless it says otherwise, each method takes and gives paths of the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DriverTree {
    pub(crate) host: Host,
    /// Where the tree starts.
    pub(crate) top: PathBuf,
    /// The tree as a system of its own.
    pub(crate) inner: Host,
}

impl DriverTree {
    pub(super) fn new(host: &Host, top: &Path) -> Self {
        let top = host.resolve(top).unwrap_or_else(|| Path::new("/").join(top));
        Self { host: host.clone(), inner: host.subtree(&top), top }
    }

    /// The host's path for what the tree itself calls `path`.
    pub(crate) fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.top.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Where `path` leads, if something is there. Links are read as the tree would, and failing that as the host would.
    pub(crate) fn follow(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        let path = path.as_ref();
        if self.top != Path::new("/")
            && let Ok(within) = path.strip_prefix(&self.top)
            && let Some(found) = self.inner.resolve(within)
        {
            return Some(self.at(found));
        }
        self.host.resolve(path)
    }

    /// Follows an absolute path that one of the driver's files names, which may be the tree's or the host's.
    pub(crate) fn follow_named(&self, path: &Path) -> Option<PathBuf> {
        self.follow(self.at(path)).or_else(|| self.follow(path))
    }

    /// Like [`DriverTree::follow`], for an ordinary file.
    pub(crate) fn file(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        self.follow(path).filter(|file| self.host.local(file).is_file())
    }

    pub(crate) fn read(&self, path: impl AsRef<Path>) -> Option<Vec<u8>> {
        fs::read(self.host.local(self.file(path)?)).ok()
    }

    /// The names in a folder, sorted.
    pub(crate) fn names(&self, folder: impl AsRef<Path>) -> Vec<String> {
        self.follow(folder).map(|folder| sysfs::names(self.host.local(folder))).unwrap_or_default()
    }
}
