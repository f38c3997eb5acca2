use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink},
    path::Path,
    str::FromStr,
};

use gpudra_model::{DeviceNode, Problem, Reason};
use rustix::fs::{CWD, FileType, Mode, major, makedev, minor, mknodat};

use crate::{Host, sysfs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl FromStr for DeviceNumber {
    type Err = ();

    /// Reads a sysfs `dev` file: `226:128`.
    fn from_str(text: &str) -> Result<Self, ()> {
        let (major, minor) = text.split_once(':').ok_or(())?;
        Ok(Self { major: major.parse().map_err(drop)?, minor: minor.parse().map_err(drop)? })
    }
}

pub struct Majors(String);

impl Majors {
    /// Of the first of `drivers` that is loaded.
    pub fn of(&self, drivers: &[&str]) -> Option<u32> {
        let characters = || self.0.lines().take_while(|line| !line.starts_with("Block"));
        let major =
            |name| characters().find_map(|line| line.trim().strip_suffix(name)?.strip_suffix(' ')?.parse().ok());
        drivers.iter().copied().find_map(major)
    }
}

impl Host {
    /// The majors that the kernel has given to the character drivers that are loaded.
    pub fn char_majors(&self) -> Majors {
        Majors(sysfs::text(self.local("/proc/devices")).unwrap_or_default())
    }

    /// The node at `path` of this tree, for the same path in a container.
    ///
    /// `number` is the kernel's word, and wins over the node's own, which may date from before a module reload.
    pub fn existing_node(&self, path: &str, number: Option<DeviceNumber>) -> Result<DeviceNode, Problem> {
        let host_path = self.on_node(path);
        let missing = |why: &str| Problem::new(Reason::DeviceNodeMissing, format!("{} {why}", host_path.display()));
        let metadata = fs::metadata(self.local(path)).map_err(|error| missing(&format!("is missing: {error}")))?;
        let on_disk = DeviceNumber { major: major(metadata.rdev()), minor: minor(metadata.rdev()) };
        let DeviceNumber { major, minor } = number
            .or(metadata.file_type().is_char_device().then_some(on_disk))
            .ok_or_else(|| missing("is not a character device"))?;
        Ok(DeviceNode { container_path: path.into(), host_path, major, minor })
    }

    /// Like [`Host::existing_node`], for drivers that leave it to user space to create their nodes.
    pub fn ensure_node(&self, path: &str, number: DeviceNumber, mode: u32) -> Result<DeviceNode, Problem> {
        let link = format!("/dev/char/{}:{}", number.major, number.minor);
        let to_be_made = |path: &str, lack: &str| {
            Err(Problem::new(
                Reason::DeviceNodeNotCreated,
                format!("{} is missing{lack}", self.on_node(path).display()),
            ))
        };
        let local = self.local(path);
        if !local.exists() {
            if !self.creates_nodes {
                return to_be_made(path, "");
            }
            if let Err(error) = make_node(&local, number, mode)
                && error.kind() != io::ErrorKind::AlreadyExists
            {
                let cause = format!("{} is missing and cannot be created: {error}", self.on_node(path).display());
                return Err(Problem::new(Reason::DeviceNodeMissing, cause));
            }
        }
        // systemd finds a container's devices by these links at each reload, and udev makes none for this driver.
        if fs::symlink_metadata(self.local(&link)).is_err() && self.local("/dev/char").is_dir() {
            if !self.creates_nodes {
                return to_be_made(&link, ", so a reload of systemd would take the GPU from its containers");
            }
            match symlink(path.replacen("/dev", "..", 1), self.local(&link)) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    tracing::warn!(
                        "cannot create {link}, so a reload of systemd may take {path} from containers: {error}"
                    );
                }
                _ => {}
            }
        }
        let DeviceNumber { major, minor } = number;
        Ok(DeviceNode { container_path: path.into(), host_path: self.on_node(path), major, minor })
    }

    /// A node in `/dev/dri`, by its name: `card1` or `renderD128`.
    pub fn dri_node(&self, name: &str) -> Result<DeviceNode, Problem> {
        let number = sysfs::value(self.local(format!("/sys/class/drm/{name}/dev")));
        self.existing_node(&format!("/dev/dri/{name}"), number)
    }
}

fn make_node(path: &Path, number: DeviceNumber, mode: u32) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(number.major, number.minor))?;
    // Set apart from mknod, which obeys the umask.
    fs::set_permissions(path, Permissions::from_mode(mode))
}
