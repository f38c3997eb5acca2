//! The numbers by which the kernel knows character devices.

use std::str::FromStr;

use crate::{host::Host, sysfs};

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
        match (major.parse(), minor.parse()) {
            (Ok(major), Ok(minor)) => Ok(Self { major, minor }),
            _ => Err(()),
        }
    }
}

/// The text of `/proc/devices`.
pub struct Majors(String);

impl Majors {
    /// The major of the first of `drivers` that is loaded.
    pub fn of(&self, drivers: &[&str]) -> Option<u32> {
        drivers.iter().find_map(|driver| self.of_driver(driver))
    }

    fn of_driver(&self, driver: &str) -> Option<u32> {
        let mut character_devices = self.0.lines().take_while(|line| !line.starts_with("Block"));
        character_devices.find_map(|line| {
            let (major, name) = line.trim().split_once(' ')?;
            if name == driver { major.parse().ok() } else { None }
        })
    }
}

impl Host {
    /// The majors that the kernel has given to the character drivers that are loaded.
    pub fn char_majors(&self) -> Majors {
        Majors(sysfs::text(self.local("/proc/devices")).unwrap_or_default())
    }
}
