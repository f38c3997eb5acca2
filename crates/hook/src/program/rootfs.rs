//! A container's root file system, before anything runs in it.

use std::{
    ffi::OsString,
    fs::{self, File, FileType, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process,
};

/// The kernel gives up on a chain of links at the same depth.
const MAX_LINKS: usize = 40;

pub(super) struct Rootfs {
    root: PathBuf,
    device: u64,
}

impl Rootfs {
    pub(super) fn at(root: &Path) -> io::Result<Self> {
        let root = fs::canonicalize(root)?;
        if root.parent().is_none() {
            return Err(io::Error::other("its root is the node's"));
        }
        Ok(Self { device: fs::metadata(&root)?.dev(), root })
    }

    /// Opens nothing but an ordinary file of at most `limit` bytes.
    pub(super) fn read(&self, path: &str, limit: u64) -> io::Result<Vec<u8>> {
        let file = self.open(path)?;
        if file.metadata()?.len() > limit {
            return Err(io::Error::other(format!("it may have at most {limit} bytes")));
        }
        let mut bytes = Vec::new();
        file.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Opens nothing but an ordinary file: to open a device or a FIFO has effects, or waits.
    pub(super) fn open(&self, path: &str) -> io::Result<File> {
        let path = self.resolve(path.as_ref())?;
        if !fs::symlink_metadata(&path)?.is_file() {
            return Err(io::Error::other("it is not an ordinary file"));
        }
        File::open(path)
    }

    /// The sorted entries of a folder that has at most `limit`. A name that is not UTF-8 is left out.
    pub(super) fn list(&self, path: &str, limit: usize) -> io::Result<Vec<(String, FileType)>> {
        let mut entries = Vec::new();
        for (index, entry) in fs::read_dir(self.resolve(path.as_ref())?)?.enumerate() {
            if index == limit {
                return Err(io::Error::other(format!("it may hold at most {limit} files")));
            }
            let entry = entry?;
            if let Ok(name) = entry.file_name().into_string() {
                entries.push((name, entry.file_type()?));
            }
        }
        entries.sort_by(|one, other| one.0.cmp(&other.0));
        Ok(entries)
    }

    /// The new file is made at the top and renamed into place. A rename follows no link at its target, and the kernel
    /// refuses one that would leave the mount, so not even a volume of the container can be changed.
    pub(super) fn replace(&self, path: &str, bytes: &[u8]) -> io::Result<()> {
        let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
        let (target, next) =
            (self.resolve(dir.as_ref())?.join(name), self.root.join(format!(".gpudra-{}", process::id())));
        let mut file = File::create_new(&next)?;
        let written = file.write_all(bytes).and_then(|()| file.set_permissions(Permissions::from_mode(0o644)));
        written.and_then(|()| fs::rename(&next, target)).inspect_err(|_| drop(fs::remove_file(&next)))
    }

    /// Follows links by their text, as if the root were `/`, and enters no other file system. The result has no link.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let steps = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut resolved, mut pending, mut links) = (self.root.clone(), steps(path), 0);
        while let Some(step) = pending.pop() {
            match step.to_str() {
                Some("/") => resolved.clone_from(&self.root),
                Some("..") if resolved != self.root => drop(resolved.pop()),
                Some("." | "..") => {}
                _ => {
                    let next = resolved.join(step);
                    let metadata = fs::symlink_metadata(&next)?;
                    links += usize::from(metadata.is_symlink());
                    if links > MAX_LINKS || (metadata.is_dir() && metadata.dev() != self.device) {
                        return Err(io::Error::other("its path loops, or leaves the image"));
                    } else if metadata.is_symlink() {
                        pending.extend(steps(&fs::read_link(next)?));
                    } else {
                        resolved = next;
                    }
                }
            }
        }
        Ok(resolved)
    }
}
