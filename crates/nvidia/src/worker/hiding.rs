//! Keeps NVML from opening some GPUs. It has no option for that, and opens each that it can.
#![allow(unsafe_code)]

use std::{io, path::PathBuf};

use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount},
    thread::{UnshareFlags, unshare_unsafe},
};

/// Makes these device nodes refuse this process, as a container's device cgroup would. Call it before any thread starts.
pub(super) fn hide(nodes: &[PathBuf]) -> io::Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    // SAFETY: only unsharing the table of open files is unsafe, and this unshares the mounts alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    // The host's mounts still reach this process, and its own reach nobody.
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    for node in nodes {
        mount_bind(node, node)?;
        mount_remount(node, MountFlags::BIND | MountFlags::NODEV, "")?;
    }
    Ok(())
}
