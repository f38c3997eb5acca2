//! Reads GPUs off the PCI bus.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use gpudra_model::{PciAddress, PciFunction, PciId, Vendor};

use crate::{
    host::Host,
    sysfs::{self, Fields},
};

pub(crate) const BUS: &str = "/sys/bus/pci/devices";
const CLASS_DISPLAY: u32 = 0x03;
const CLASS_ACCELERATOR: u32 = 0x12;
/// The ATI ES1000, a console chip of server boards. The other such chips are not from a GPU vendor.
const BMC_GRAPHICS: PciId = PciId { vendor: 0x1002, device: 0x515e };

/// A GPU on the PCI bus, with its sysfs folder.
#[derive(Clone, Debug)]
pub struct PciGpu {
    pub function: PciFunction,
    pub dir: PathBuf,
    /// The numbers of its `/dev/dri/card*` and `/dev/dri/renderD*`.
    pub card: Option<u32>,
    pub render_minor: Option<u32>,
}

impl PciGpu {
    pub fn is_bound_to(&self, drivers: &[&str]) -> bool {
        self.function.driver.as_deref().is_some_and(|driver| drivers.contains(&driver))
    }

    pub(crate) fn is_virtual_function(&self) -> bool {
        self.dir.join("physfn").exists()
    }
}

impl Host {
    /// A sandbox may hide the bus. Drivers' own lists are then all there is to go by.
    pub fn shows_pci_bus(&self) -> bool {
        fs::read_dir(self.local(BUS)).is_ok_and(|mut entries| entries.next().is_some())
    }

    /// The sysfs folder of the function at `address`, whether or not there is one.
    pub fn pci_dir(&self, address: PciAddress) -> PathBuf {
        self.local(format!("{BUS}/{address}"))
    }

    /// The function at `address`, if it is a GPU of `vendor`. No other function is read, unless the bus is hidden.
    pub fn pci_gpu(&self, vendor: Vendor, address: PciAddress) -> Option<PciGpu> {
        if let Some(gpu) = self.read_gpu(self.pci_dir(address), vendor) {
            return Some(gpu);
        }
        if self.shows_pci_bus() {
            return None;
        }
        self.pci_gpus(vendor).into_iter().find(|gpu| gpu.function.address == address)
    }

    /// In the order of their addresses.
    pub(crate) fn pci_gpus(&self, vendor: Vendor) -> Vec<PciGpu> {
        let bus = self.local(BUS);
        let mut dirs: Vec<_> = sysfs::names(&bus).iter().map(|name| bus.join(name)).collect();
        // A partial copy of sysfs may have the DRM class and no bus.
        for (_, card) in sysfs::numbered(self.local("/sys/class/drm"), "card") {
            dirs.push(card.join("device"));
        }

        let mut gpus = BTreeMap::new();
        for dir in dirs {
            if let Some(gpu) = self.read_gpu(dir, vendor) {
                gpus.entry(gpu.function.address).or_insert(gpu);
            }
        }
        gpus.into_values().collect()
    }

    /// Most facts are both in `uevent` and in a file of their own, and a partial copy of sysfs may have either.
    fn read_gpu(&self, dir: PathBuf, vendor: Vendor) -> Option<PciGpu> {
        // Servers have hundreds of functions, and `vendor` is the cheapest file to rule one out by.
        if sysfs::hex(dir.join("vendor")).is_some_and(|id| id != u32::from(vendor.pci_vendor())) {
            return None;
        }
        let uevent = Fields::read(dir.join("uevent"));
        let id = uevent.get("PCI_ID").or_else(|| id_from_files(&dir))?;
        if id.vendor != vendor.pci_vendor() || id == BMC_GRAPHICS {
            return None;
        }

        let card = first_drm_node(&dir, "card");
        let render_minor = first_drm_node(&dir, "renderD");
        let is_gpu = match base_class(&dir, &uevent) {
            Some(CLASS_DISPLAY) => true,
            // AMD's MI300 has this class. Intel's devices of this class are NPUs.
            Some(CLASS_ACCELERATOR) => vendor == Vendor::Amd,
            Some(_) => false,
            None => render_minor.is_some(),
        };
        if !is_gpu {
            return None;
        }

        let real_dir = fs::canonicalize(&dir).ok()?;
        let function = PciFunction {
            address: uevent.get("PCI_SLOT_NAME").or_else(|| real_dir.file_name()?.to_str()?.parse().ok())?,
            vendor,
            id,
            driver: uevent.get("DRIVER").or_else(|| sysfs::link_name(dir.join("driver"))),
            // A machine without NUMA says -1, which does not parse.
            numa_node: sysfs::value(dir.join("numa_node")),
            pcie_root: self.pcie_root(&real_dir),
        };
        Some(PciGpu { function, dir, card, render_minor })
    }

    /// The folder of `/sys/devices` that holds a function: `pci0000:00`.
    fn pcie_root(&self, real_dir: &Path) -> Option<String> {
        let devices = fs::canonicalize(self.local("/sys/devices")).ok()?;
        let within = real_dir.strip_prefix(devices).ok()?;
        let root = within.iter().next()?.to_str()?;
        root.starts_with("pci").then(|| root.to_owned())
    }
}

fn id_from_files(dir: &Path) -> Option<PciId> {
    let number = |name| u16::try_from(sysfs::hex(dir.join(name))?).ok();
    Some(PciId { vendor: number("vendor")?, device: number("device")? })
}

fn base_class(dir: &Path, uevent: &Fields) -> Option<u32> {
    let from_uevent = uevent.get::<String>("PCI_CLASS").and_then(|class| u32::from_str_radix(&class, 16).ok());
    let class = from_uevent.or_else(|| sysfs::hex(dir.join("class")))?;
    Some(class >> 16)
}

fn first_drm_node(dir: &Path, prefix: &str) -> Option<u32> {
    let nodes = sysfs::numbered(dir.join("drm"), prefix);
    nodes.first().map(|&(number, _)| number)
}
