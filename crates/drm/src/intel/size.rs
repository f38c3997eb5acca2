//! How much memory and how many Xe cores a GPU or a virtual function has.

use dashmap::DashMap;
use gpudra_host::{Host, PciGpu, sysfs};
use gpudra_model::{PciAddress, PciId};

use super::{
    ioctl::{self, Driver, Query},
    replies,
};

#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub(super) memory: Option<u64>,
    pub(super) xe_cores: Option<u32>,
}

/// Asking wakes a sleeping card, so a GPU is asked until it has answered, and no more.
#[derive(Default)]
pub(super) struct Sizes(DashMap<PciAddress, (PciId, Size)>);

impl Sizes {
    pub(super) fn of(&self, host: &Host, pci: &PciGpu) -> Size {
        let known = self.0.get(&pci.function.address).map(|entry| *entry);
        if let Some((id, size)) = known
            && id == pci.function.id
        {
            return size;
        }
        let size = Size::ask(host, pci);
        if size.memory.is_some() || size.xe_cores.is_some() {
            self.0.insert(pci.function.address, (pci.function.id, size));
        }
        size
    }

    /// Another card may take the slot of one that has left.
    pub(super) fn forget_all_but(&self, gpus: &[PciGpu]) {
        self.0.retain(|address, _| gpus.iter().any(|pci| pci.function.address == *address));
    }
}

impl Size {
    /// A GPU serves without its size, so a query that fails is only logged.
    pub(super) fn ask(host: &Host, pci: &PciGpu) -> Self {
        let mut size = Self::ask_driver(host, pci);
        if size.memory.is_none() {
            size.memory = memory_in_sysfs(pci);
        }
        size
    }

    fn ask_driver(host: &Host, pci: &PciGpu) -> Self {
        let address = pci.function.address;
        let driver = Driver::of(pci);
        let node = match ioctl::open(host, pci) {
            Ok(node) => node,
            Err(error) => {
                tracing::debug!("cannot open {address} to ask for its size: {error}");
                return Self::default();
            }
        };
        let ask = |query| match ioctl::query(&node, driver, query) {
            Ok(reply) => Some(reply),
            Err(error) => {
                tracing::debug!("{address} did not answer the {query:?} query: {error}");
                None
            }
        };
        Self {
            memory: ask(Query::Memory).and_then(|reply| replies::memory(driver, &reply)),
            xe_cores: ask(Query::Topology).and_then(|reply| replies::xe_cores(driver, &reply)),
        }
    }
}

/// Some xe kernels and Intel's out-of-tree i915 state the size in sysfs, which needs no right to open the card.
fn memory_in_sysfs(pci: &PciGpu) -> Option<u64> {
    let tiles = sysfs::numbered(&pci.dir, "tile");
    let sizes = tiles.iter().filter_map(|(_, tile)| sysfs::text(tile.join("physical_vram_size_bytes")));
    let of_tiles = sizes.filter_map(|size| hex_or_decimal(&size)).reduce(u64::saturating_add);
    of_tiles.or_else(|| sysfs::value(pci.dir.join(format!("drm/card{}/lmem_total_bytes", pci.card?))))
}

fn hex_or_decimal(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}
