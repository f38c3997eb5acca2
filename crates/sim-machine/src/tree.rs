//! A set of files in memory, and how it gets onto the disk.

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

#[derive(PartialEq, Eq)]
enum Entry {
    Dir,
    File { bytes: Vec<u8>, mode: u32 },
    Link(PathBuf),
    Node { major: u32, minor: u32, group: Option<u32> },
}

/// Paths are relative to the machine's folder.
#[derive(Default)]
pub struct Tree(BTreeMap<PathBuf, Entry>);

impl Tree {
    pub fn dir(&mut self, path: impl Into<PathBuf>) {
        self.0.insert(path.into(), Entry::Dir);
    }

    /// A file as sysfs writes them, with a newline at its end.
    pub fn text(&mut self, path: impl Into<PathBuf>, text: impl Display) {
        self.file(path, format!("{text}\n").into_bytes(), 0o644);
    }

    pub fn file(&mut self, path: impl Into<PathBuf>, bytes: Vec<u8>, mode: u32) {
        self.0.insert(path.into(), Entry::File { bytes, mode });
    }

    /// A relative link, as in sysfs.
    pub fn link(&mut self, path: impl Into<PathBuf>, target: impl AsRef<Path>) {
        let path = path.into();
        let up: PathBuf = path.iter().skip(1).map(|_| "..").collect();
        self.0.insert(path, Entry::Link(up.join(target)));
    }

    /// A link with exactly this text.
    pub fn literal_link(&mut self, path: impl Into<PathBuf>, text: impl Into<PathBuf>) {
        self.0.insert(path.into(), Entry::Link(text.into()));
    }

    /// A character device, open to everybody or only to root and `group`.
    pub fn node(&mut self, path: impl Into<PathBuf>, major: u32, minor: u32, group: Option<u32>) {
        self.0.insert(path.into(), Entry::Node { major, minor, group });
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.0.keys().cloned().collect()
    }

    /// Writes the entries that differ from those of `present`.
    pub fn write(&self, root: &Path, present: &Self) -> Result<()> {
        // Links last: they are how readers find a device, which must be whole by then.
        let (links, rest): (Vec<_>, Vec<_>) = self.0.iter().partition(|(_, entry)| matches!(entry, Entry::Link(_)));
        for (path, entry) in rest.into_iter().chain(links.into_iter().rev()) {
            if present.0.get(path) != Some(entry) {
                let path = root.join(path);
                write(&path, entry).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(())
    }

    /// Removes those of `paths` that this tree lacks, and the folders that this leaves empty.
    pub fn remove_others(&self, root: &Path, paths: &[PathBuf]) -> Result<()> {
        for path in paths.iter().filter(|path| !self.0.contains_key(*path)) {
            match fs::remove_file(root.join(path)) {
                Err(error) if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::IsADirectory) => {
                    return Err(error).with_context(|| format!("cannot remove {}", root.join(path).display()));
                }
                _ => {}
            }
            for dir in path.ancestors().take_while(|dir| !self.keeps_folder(dir)) {
                // This fails for a folder that is not empty, which is to stay.
                let _ = fs::remove_dir(root.join(dir));
            }
        }
        Ok(())
    }

    /// Whether the folder stays even when it is empty.
    fn keeps_folder(&self, dir: &Path) -> bool {
        let is_top_level = dir.iter().count() <= 1;
        is_top_level || dir == Path::new(crate::LIVE_FILES) || self.0.contains_key(dir)
    }
}

/// Replaces by a rename, since a process may be reading the old file or have it mapped.
fn write(path: &Path, entry: &Entry) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let next = path.with_file_name(".next");
    let _ = fs::remove_file(&next);
    match entry {
        Entry::Dir => return fs::create_dir_all(path),
        Entry::File { bytes, .. } if fs::read(path).is_ok_and(|present| present == *bytes) => return Ok(()),
        Entry::File { bytes, mode } => {
            fs::write(&next, bytes)?;
            fs::set_permissions(&next, Permissions::from_mode(*mode))?;
        }
        Entry::Link(target) => symlink(target, &next)?,
        &Entry::Node { major, minor, group } => {
            // Without root an empty file stands in, which serves everything short of a real container.
            match mknodat(CWD, &next, FileType::CharacterDevice, Mode::empty(), makedev(major, minor)) {
                Ok(()) => chown(&next, None, group)?,
                Err(_) => fs::write(&next, "")?,
            }
            fs::set_permissions(&next, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o666 }))?;
        }
    }
    fs::rename(next, path)
}
