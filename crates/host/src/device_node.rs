//! Finds the device nodes that containers need, and makes those that drivers leave to user space.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown, symlink},
    path::Path,
};

use gpudra_model::{DeviceNode, Problem, Reason};
use rustix::fs::{CWD, FileType, Mode, major, makedev, minor, mknodat};

use crate::{
    device_number::DeviceNumber,
    host::{Host, MissingNodes},
    sysfs,
};

/// How a driver wants its nodes to be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeRules {
    pub mode: u32,
    /// Without a user or a group, a node gets those of the process that makes it.
    pub user: Option<u32>,
    pub group: Option<u32>,
    /// False where the administrator makes the nodes.
    pub may_create: bool,
}

impl NodeRules {
    pub fn with_mode(mode: u32) -> Self {
        Self { mode, user: None, group: None, may_create: true }
    }
}

impl Host {
    /// The node at `path` of this tree, for the same path in a container.
    ///
    /// `number` is what sysfs says. It wins over the node's own number, which may date from before a module reload.
    pub fn existing_node(&self, path: &str, number: Option<DeviceNumber>) -> Result<DeviceNode, Problem> {
        let host_path = self.on_node(path);
        let missing = |why: &str| Problem::new(Reason::DeviceNodeMissing, format!("{} {why}", host_path.display()));
        let metadata = fs::metadata(self.local(path)).map_err(|error| missing(&format!("is missing: {error}")))?;
        let DeviceNumber { major, minor } = match number {
            Some(number) => number,
            None if metadata.file_type().is_char_device() => {
                DeviceNumber { major: major(metadata.rdev()), minor: minor(metadata.rdev()) }
            }
            None => return Err(missing("is not a character device")),
        };
        Ok(DeviceNode { container_path: path.into(), host_path, major, minor })
    }

    /// Like [`Host::existing_node`], for drivers that leave it to user space to create their nodes.
    pub fn ensure_node(&self, path: &str, number: DeviceNumber, mode: u32) -> Result<DeviceNode, Problem> {
        self.ensure_node_in(self, path, number, NodeRules::with_mode(mode))
    }

    /// Like [`Host::ensure_node`], for a node in the `/dev` of `tree`, which is this host or a driver container on it.
    pub fn ensure_node_in(
        &self,
        tree: &Host,
        path: &str,
        number: DeviceNumber,
        rules: NodeRules,
    ) -> Result<DeviceNode, Problem> {
        let host_path = tree.on_node(path);
        if self.missing_nodes != MissingNodes::Assumed {
            if rules.may_create {
                tree.create_node(path, number, rules)?;
            }
            self.link_by_number(&host_path, number)?;
        }
        let DeviceNumber { major, minor } = number;
        Ok(DeviceNode { container_path: path.into(), host_path, major, minor })
    }

    fn create_node(&self, path: &str, number: DeviceNumber, rules: NodeRules) -> Result<(), Problem> {
        let local = self.local(path);
        let host_path = self.on_node(path);
        if let Ok(present) = fs::metadata(&local) {
            // A module may get another major each time that it is loaded.
            let is_stale =
                present.file_type().is_char_device() && present.rdev() != makedev(number.major, number.minor);
            if !is_stale || self.is_untouched() {
                return Ok(());
            }
            if let Err(error) = fs::remove_file(&local) {
                // Containers get the number from the spec, so a stale node that stays does them no harm.
                tracing::debug!("cannot remove the stale node {}: {error}", host_path.display());
                return Ok(());
            }
        }
        if self.is_untouched() {
            return Err(Problem::new(Reason::DeviceNodeNotCreated, format!("{} is missing", host_path.display())));
        }
        match make_node(&local, number, rules) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                let cause = format!("{} is missing and cannot be created: {error}", host_path.display());
                Err(Problem::new(Reason::DeviceNodeMissing, cause))
            }
            _ => Ok(()),
        }
    }

    /// systemd finds a container's devices by the links in the host's `/dev/char` at each reload, and udev makes none
    /// for a driver that does not tell it of its nodes.
    fn link_by_number(&self, host_path: &Path, number: DeviceNumber) -> Result<(), Problem> {
        let link = format!("/dev/char/{}:{}", number.major, number.minor);
        if fs::symlink_metadata(self.local(&link)).is_ok() || !self.local("/dev/char").is_dir() {
            return Ok(());
        }
        if self.is_untouched() {
            let link = self.on_node(link);
            let cause =
                format!("{} is missing, so a reload of systemd would take the GPU from its containers", link.display());
            return Err(Problem::new(Reason::DeviceNodeNotCreated, cause));
        }
        let within = host_path.strip_prefix(&self.root).unwrap_or(host_path);
        let target = match within.strip_prefix("dev") {
            Ok(name) => Path::new("..").join(name),
            Err(_) => Path::new("../..").join(within),
        };
        if let Err(error) = symlink(target, self.local(&link))
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            let node = host_path.display();
            tracing::warn!("cannot create {link}, so a reload of systemd may take {node} from containers: {error}");
        }
        Ok(())
    }

    /// A node in `/dev/dri`, by its name: `card1` or `renderD128`.
    pub fn dri_node(&self, name: &str) -> Result<DeviceNode, Problem> {
        let number = sysfs::value(self.local(format!("/sys/class/drm/{name}/dev")));
        self.existing_node(&format!("/dev/dri/{name}"), number)
    }
}

fn make_node(path: &Path, number: DeviceNumber, rules: NodeRules) -> io::Result<()> {
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir)?;
    }
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(number.major, number.minor))?;
    // The mode is set apart from mknod, which obeys the umask.
    let finished = chown(path, rules.user, rules.group)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(rules.mode)));
    if finished.is_err() {
        // The next attempt would take it for a good node. If it cannot be removed, the first error says more.
        let _ = fs::remove_file(path);
    }
    finished
}
