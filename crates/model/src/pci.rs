//! Addresses and ids on the PCI bus, and the device names that come from them.

use std::{fmt, str::FromStr};

use crate::{ParseError, Vendor, text::serde_as_text};

/// Leaves room for `-share-NN` within the API server's 63 characters.
const MAX_UNIT_NAME: usize = 54;

/// Where a function sits on the PCI bus. It is a GPU's identity: minors and indices change between boots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// The name of the GPU at this address, which also starts the names of its parts.
    pub fn gpu_name(self) -> String {
        format!("gpu-{self}").replace([':', '.'], "-")
    }

    /// The device name of the GPU at this address, or of its partition with this label.
    pub fn unit_name(self, label: Option<&str>) -> String {
        let Some(label) = label else { return self.gpu_name() };
        // `+me` and `-me` are different MIG profiles, and both signs become a dash below.
        let label = label.replace("gb-me", "gb-nome");
        let to_valid = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
        let name: String = format!("{}-{label}", self.gpu_name()).chars().map(to_valid).take(MAX_UNIT_NAME).collect();
        name.trim_end_matches('-').to_owned()
    }

    /// The GPU that a device belongs to. The name tells, even when the device is gone.
    pub fn from_device_name(name: &str) -> Option<Self> {
        let mut parts = name.strip_prefix("gpu-")?.split('-');
        let domain = hex(parts.next()?)?;
        let bus = hex(parts.next()?)?;
        let device = hex(parts.next()?)?;
        let function = hex(parts.next()?)?;
        Some(Self { domain, bus, device, function })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{:x}", self.domain, self.bus, self.device, self.function)
    }
}

impl FromStr for PciAddress {
    type Err = ParseError;

    /// Reads the spellings of sysfs (`0000:3b:00.0`), lspci (`3b:00.0`) and NVML (`00000000:3B:00.0`).
    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_address(text).ok_or_else(|| ParseError::new(text, "a PCI address such as 0000:3b:00.0"))
    }
}

fn parse_address(text: &str) -> Option<PciAddress> {
    let (rest, function) = text.rsplit_once('.')?;
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let address = PciAddress { domain: hex(domain)?, bus: hex(bus)?, device: hex(device)?, function: hex(function)? };
    let is_possible = address.device < 32 && address.function < 8;
    is_possible.then_some(address)
}

serde_as_text!(PciAddress);

/// What kind of chip a PCI function is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciId {
    pub vendor: u16,
    pub device: u16,
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

impl FromStr for PciId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_id(text).ok_or_else(|| ParseError::new(text, "a PCI id such as 1002:1681"))
    }
}

fn parse_id(text: &str) -> Option<PciId> {
    let (vendor, device) = text.split_once(':')?;
    Some(PciId { vendor: hex(vendor)?, device: hex(device)? })
}

serde_as_text!(PciId);

/// A GPU as the PCI bus shows it, whether or not a driver can use it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PciFunction {
    pub address: PciAddress,
    pub vendor: Vendor,
    pub id: PciId,
    /// The kernel driver that is bound to it.
    pub driver: Option<String>,
    pub numa_node: Option<u32>,
    pub pcie_root: Option<String>,
}

impl PciFunction {
    /// A function of which only the address and id are known.
    pub fn new(address: PciAddress, vendor: Vendor, device_id: u16) -> Self {
        let id = PciId { vendor: vendor.pci_vendor(), device: device_id };
        Self { address, vendor, id, driver: None, numa_node: None, pcie_root: None }
    }
}

fn hex<T: TryFrom<u32>>(text: &str) -> Option<T> {
    // `from_str_radix` would take a sign.
    if text.starts_with('+') {
        return None;
    }
    let number = u32::from_str_radix(text, 16).ok()?;
    number.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_address_names_the_same_gpu() {
        for text in ["0000:3b:00.0", "3b:00.0", "00000000:3B:00.0", "0:3b:0.0"] {
            assert_eq!(text.parse::<PciAddress>().unwrap().gpu_name(), "gpu-0000-3b-00-0", "{text}");
        }
        assert_eq!("10000:01:00.0".parse::<PciAddress>().unwrap().domain, 0x10000);
    }

    #[test]
    fn impossible_addresses_are_refused() {
        for text in ["", "3b:00", "100:00.0", "3b:20.0", "3b:00.8", "+3b:00.0", "0:0:0:0.0", "FFFFFFFF:FF:FF.0"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
