//! The file operations behind the checkpoint and the CDI specs. Tests put a disk here that crashes and loses power.

#[cfg(test)]
pub(crate) mod fake;

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Differs whenever a file has been written or replaced.
pub(crate) type Stamp = [u64; 4];

pub(crate) trait Disk: Send + Sync {
    /// `None` if the file does not exist.
    fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>>;
    fn stamp(&self, path: &Path) -> io::Result<Option<Stamp>>;
    /// Empty if the folder does not exist.
    fn list(&self, dir: &Path) -> io::Result<Vec<PathBuf>>;
    /// Creates the file and its folders as needed.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// After a failure the file is as it was, unless the process dies first.
    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// Fails if a file cannot be written in `dir`. It leaves no name there, so no runtime is woken.
    fn probe(&self, dir: &Path) -> io::Result<()>;
    /// Makes a file's content, or a folder's names, outlast a power loss.
    fn sync(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Succeeds if the file does not exist.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Keeps other processes out of `dir` until the result is dropped.
    fn lock(&self, dir: &Path) -> io::Result<Option<File>>;
}

pub(crate) struct RealDisk;

impl Disk for RealDisk {
    fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        if_present(fs::read(path))
    }

    fn stamp(&self, path: &Path) -> io::Result<Option<Stamp>> {
        let stamp = |file: fs::Metadata| [file.ino(), file.len(), file.mtime() as u64, file.mtime_nsec() as u64];
        if_present(fs::metadata(path).map(stamp))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        if_present(fs::read_dir(dir))?.into_iter().flatten().map(|entry| Ok(entry?.path())).collect()
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        if if_present(fs::write(path, bytes))?.is_none() {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, bytes)?;
        }
        Ok(())
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut file = File::options().append(true).open(path)?;
        let length = file.metadata()?.len();
        // Half a line that a full disk has left would look like damage at the next start.
        file.write_all(bytes).or_else(|error| file.set_len(length).and(Err(error)))
    }

    fn probe(&self, dir: &Path) -> io::Result<()> {
        fs::create_dir_all(dir)?;
        tempfile::tempfile_in(dir)?.write_all(b"\n")
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_data()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        if_present(fs::remove_file(path))?;
        Ok(())
    }

    fn lock(&self, dir: &Path) -> io::Result<Option<File>> {
        // The folder itself is the lock, so that taking it needs no space and no right to write.
        let dir = File::open(dir).or_else(|_| fs::create_dir_all(dir).and_then(|()| File::open(dir)))?;
        dir.lock()?;
        Ok(Some(dir))
    }
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}
