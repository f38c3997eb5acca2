//! The folders in which the daemons meet their clients.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use gpudra_host::Host;
use rustix::fs::{XattrFlags, setxattr};

/// Under the usual SELinux policy every container may use a file with this label. New files inherit their folder's.
const CONTAINER_LABEL: &str = "system_u:object_r:container_file_t:s0";

/// Makes a folder in which any user of any container can make files.
pub(super) fn open_to_containers(host: &Host, dir: &Path) -> io::Result<()> {
    // Its parent is never made here: that may be a device's folder, which gpudra has just removed.
    match fs::create_dir(dir) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
        _ => fs::set_permissions(dir, Permissions::from_mode(0o1777))?,
    }
    let has_selinux = host.local("/sys/fs/selinux/enforce").exists();
    if has_selinux
        && let Err(error) = setxattr(dir, "security.selinux", CONTAINER_LABEL.as_bytes(), XattrFlags::empty())
    {
        // A policy that has no such label, or does not enforce it, may still let the clients in.
        tracing::warn!("cannot label {} {CONTAINER_LABEL}, so SELinux may refuse MPS clients: {error}", dir.display());
    }
    Ok(())
}

pub(super) fn remove_if_present(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Removes all that clients have left in `dir`. They chose how deep it goes, so folders are taken apart from the top,
/// where `fs::remove_dir_all` would need a stack frame and an open file for each level.
pub(super) fn empty(dir: &Path) -> io::Result<()> {
    let mut names = (0_u64..).map(|number| dir.join(format!(".leftover-{number}")));
    let mut pending = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    while let Some(path) = pending.pop() {
        if !fs::symlink_metadata(&path)?.is_dir() {
            fs::remove_file(&path)?;
            continue;
        }
        for entry in fs::read_dir(&path)? {
            let free_name = names.find(|name| fs::symlink_metadata(name).is_err()).ok_or(io::ErrorKind::StorageFull)?;
            fs::rename(entry?.path(), &free_name)?;
            pending.push(free_name);
        }
        fs::remove_dir(&path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn emptying_follows_no_link_and_goes_deeper_than_a_path_can() {
        let scratch = tempfile::tempdir().unwrap();
        let shared = scratch.path().join("shared");
        let canary = scratch.path().join("canary/file");
        fs::create_dir_all(shared.join(".leftover-0")).unwrap();
        fs::create_dir(canary.parent().unwrap()).unwrap();
        fs::write(&canary, "").unwrap();
        symlink(canary.parent().unwrap(), shared.join(".leftover-0/link")).unwrap();
        for _ in 0..1000 {
            fs::create_dir(shared.join("next")).unwrap();
            fs::rename(shared.join(".leftover-0"), shared.join("next/a-level-deeper")).unwrap();
            fs::rename(shared.join("next"), shared.join(".leftover-0")).unwrap();
        }

        empty(&shared).unwrap();
        assert_eq!(fs::read_dir(&shared).unwrap().count(), 0);
        assert!(canary.exists());
    }
}
