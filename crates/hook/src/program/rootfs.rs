//! A container's root file system, before anything runs in it.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    process,
};

use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, open, openat, openat2, renameat, statat, unlinkat},
    io::Errno,
};

use super::error::Error;

pub(super) struct Rootfs {
    /// It has no link in it.
    path: PathBuf,
    root: File,
}

/// A name in a folder. If it is a link, then so is its kind.
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) kind: FileType,
}

impl Rootfs {
    pub(super) fn at(path: &Path) -> Result<Self, Error> {
        let path = fs::canonicalize(path)?;
        if path.parent().is_none() {
            return Err(Error::NodesRoot);
        }
        let root = open(&path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { path, root: root.into() })
    }

    /// Reads nothing but an ordinary file of at most `limit` bytes.
    pub(super) fn read(&self, path: &str, limit: u64) -> Result<Vec<u8>, Error> {
        let file = self.open(path)?;
        if file.metadata()?.len() > limit {
            return Err(Error::TooLarge(limit));
        }
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Opens nothing but an ordinary file, because opening a device has effects and opening a FIFO waits.
    pub(super) fn open(&self, path: &str) -> Result<File, Error> {
        let unopened = File::from(self.open_within(path, OFlags::PATH)?);
        if !unopened.metadata()?.is_file() {
            return Err(Error::NotOrdinary);
        }
        Ok(self.open_within(path, OFlags::RDONLY | OFlags::NONBLOCK)?.into())
    }

    /// The sorted entries of a folder that has at most `limit`. A name that is not UTF-8 is left out.
    pub(super) fn list(&self, path: &str, limit: usize) -> Result<Vec<Entry>, Error> {
        let folder = self.open_within(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut entries = Vec::new();
        let mut count = 0;
        for entry in Dir::read_from(&folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            count += 1;
            if count > limit {
                return Err(Error::TooManyFiles(limit));
            }
            if let Ok(name) = name.to_str() {
                // Some file systems leave the kind out of a listing.
                let mode = statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode;
                entries.push(Entry { name: name.to_owned(), kind: FileType::from_raw_mode(mode) });
            }
        }
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(entries)
    }

    /// The new file is made at the top and renamed into place. A rename follows no link at its target, and the kernel
    /// refuses one that would leave the mount, so not even a volume of the container can be changed.
    pub(super) fn replace(&self, path: &str, bytes: &[u8]) -> Result<(), Error> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let folder = self.open_within(&format!("/{folder}"), OFlags::PATH | OFlags::DIRECTORY)?;
        let temporary = format!(".gpudra-{}", process::id());
        let create_new = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = openat(&self.root, &temporary, create_new, Mode::RUSR | Mode::WUSR)?;

        let outcome = fill(file.into(), bytes).and_then(|()| Ok(renameat(&self.root, &temporary, &folder, name)?));
        if outcome.is_err()
            && let Err(error) = unlinkat(&self.root, &temporary, AtFlags::empty())
        {
            eprintln!("gpudra cannot remove the container's /{temporary}: {error}");
        }
        Ok(outcome?)
    }

    /// Follows links as if the root were `/`, and opens nothing on another file system.
    fn open_within(&self, path: &str, flags: OFlags) -> Result<OwnedFd, Error> {
        let flags = flags | OFlags::CLOEXEC;
        let rules = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
        match openat2(&self.root, path, flags, Mode::empty(), rules) {
            // Kernels before 5.6 lack the call, and it gives up when it races with any rename on the node.
            Err(Errno::NOSYS | Errno::AGAIN) => self.open_by_text(path, flags),
            opened => Ok(opened?),
        }
    }

    /// Follows the links first and opens afterwards, which is safe while nothing runs in the container.
    fn open_by_text(&self, path: &str, flags: OFlags) -> Result<OwnedFd, Error> {
        let within = safe_path::scoped_resolve(&self.path, path).map_err(Error::BadPath)?;
        let device = self.root.metadata()?.dev();
        let mut resolved = self.path.clone();
        for name in &within {
            resolved.push(name);
            let metadata = fs::symlink_metadata(&resolved)?;
            // On an overlay only the folders have the root's device number.
            if metadata.is_symlink() || (metadata.is_dir() && metadata.dev() != device) {
                return Err(Errno::XDEV.into());
            }
        }
        Ok(open(&resolved, flags | OFlags::NOFOLLOW, Mode::empty())?)
    }
}

fn fill(mut file: File, bytes: &[u8]) -> io::Result<()> {
    file.write_all(bytes)?;
    file.set_permissions(Permissions::from_mode(0o644))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_in_the_root_with_or_without_the_kernels_help() {
        let node = tempfile::tempdir().unwrap();
        let root = node.path().join("rootfs");
        fs::create_dir_all(root.join("etc")).unwrap();
        fs::write(root.join("file"), "the image's").unwrap();
        for name in ["file", "other"] {
            fs::write(node.path().join(name), "the node's").unwrap();
        }
        for (link, target) in [("absolute", "/file"), ("up", "../../file"), ("out", "../../other"), ("loop", "loop")] {
            symlink(target, root.join("etc").join(link)).unwrap();
        }

        let rootfs = Rootfs::at(&root).unwrap();
        for open in [Rootfs::open_within, Rootfs::open_by_text] {
            let open = |path| open(&rootfs, path, OFlags::RDONLY).map(File::from);
            for path in ["/etc/absolute", "/etc/up"] {
                assert_eq!(io::read_to_string(open(path).unwrap()).unwrap(), "the image's", "{path}");
            }
            assert!(open("/etc/out").unwrap_err().is_not_found());
            assert!(matches!(open("/etc/loop"), Err(Error::BadPath(_))));
        }
    }
}
