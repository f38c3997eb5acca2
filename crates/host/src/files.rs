//! Writes files that others read.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

/// Readers see the old content or the new, and the disk is left alone if the two are the same.
pub fn replace_file(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let has_mode = fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o777 == mode);
    if has_mode && fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let dir = path.parent().unwrap_or(path);
    fs::create_dir_all(dir)?;
    // The error drops the temporary file's name, which would make each repeat of a failure look like a new problem.
    write_and_rename(dir, path, bytes, mode).map_err(|error| error.kind().into())
}

fn write_and_rename(dir: &Path, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut next = tempfile::NamedTempFile::new_in(dir)?;
    next.write_all(bytes)?;
    next.as_file().set_permissions(Permissions::from_mode(mode))?;
    next.as_file().sync_data()?;
    next.into_temp_path().persist(path)?;
    Ok(())
}
