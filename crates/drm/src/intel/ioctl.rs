//! The one place where gpudra talks to an Intel GPU's kernel driver.
#![allow(unsafe_code)]

use std::{fs::File, io};

use gpudra_host::{Host, PciGpu};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

const I915_QUERY: Opcode = opcode::read_write::<I915Query>(b'd', 0x79);
const XE_DEVICE_QUERY: Opcode = opcode::read_write::<XeQuery>(b'd', 0x40);

const I915_QUERY_TOPOLOGY_INFO: u64 = 1;
const I915_QUERY_MEMORY_REGIONS: u64 = 4;
const XE_QUERY_MEM_REGIONS: u32 = 1;
const XE_QUERY_GT_TOPOLOGY: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Driver {
    I915,
    Xe,
}

impl Driver {
    /// For a function that is bound to one of the two.
    pub(super) fn of(pci: &PciGpu) -> Self {
        if pci.is_bound_to(&["xe"]) { Self::Xe } else { Self::I915 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Query {
    Memory,
    Topology,
}

#[repr(C)]
struct I915Query {
    count: u32,
    flags: u32,
    items: u64,
}

#[repr(C)]
struct I915Item {
    id: u64,
    length: i32,
    flags: u32,
    data: u64,
}

#[repr(C)]
struct XeQuery {
    extensions: u64,
    id: u32,
    size: u32,
    data: u64,
    reserved: [u64; 2],
}

/// Opening its render node wakes a card that sleeps.
pub(super) fn open(host: &Host, pci: &PciGpu) -> io::Result<File> {
    let minor = pci.render_minor.ok_or(io::ErrorKind::NotFound)?;
    File::open(host.local(format!("/dev/dri/renderD{minor}")))
}

/// The driver's raw reply. Both drivers state its length when given no room for it.
pub(super) fn query(node: &File, driver: Driver, query: Query) -> io::Result<Vec<u8>> {
    let ask = |reply: &mut [u8]| match (driver, query) {
        (Driver::I915, Query::Memory) => ask_i915(node, I915_QUERY_MEMORY_REGIONS, reply),
        (Driver::I915, Query::Topology) => ask_i915(node, I915_QUERY_TOPOLOGY_INFO, reply),
        (Driver::Xe, Query::Memory) => ask_xe(node, XE_QUERY_MEM_REGIONS, reply),
        (Driver::Xe, Query::Topology) => ask_xe(node, XE_QUERY_GT_TOPOLOGY, reply),
    };
    let length = ask(&mut [])?;
    let mut reply = vec![0; length];
    ask(&mut reply)?;
    Ok(reply)
}

fn ask_i915(node: &File, id: u64, reply: &mut [u8]) -> io::Result<usize> {
    let length = reply.len().try_into().map_err(io::Error::other)?;
    let mut item = I915Item { id, length, flags: 0, data: reply.as_mut_ptr() as u64 };
    let mut query = I915Query { count: 1, flags: 0, items: &raw mut item as u64 };
    // SAFETY: the opcode takes an `I915Query`. Its item and that item's `length` bytes outlive the call.
    unsafe { ioctl(node, Updater::<I915_QUERY, _>::new(&mut query)) }?;
    // A negative length is the item's error number.
    item.length.try_into().map_err(|_| io::Error::from_raw_os_error(item.length.saturating_neg()))
}

fn ask_xe(node: &File, id: u32, reply: &mut [u8]) -> io::Result<usize> {
    let size = reply.len().try_into().map_err(io::Error::other)?;
    let mut query = XeQuery { extensions: 0, id, size, data: reply.as_mut_ptr() as u64, reserved: [0; 2] };
    // SAFETY: the opcode takes an `XeQuery`, whose `size` bytes outlive the call.
    unsafe { ioctl(node, Updater::<XE_DEVICE_QUERY, _>::new(&mut query)) }?;
    Ok(query.size as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_structs_give_the_kernels_request_numbers() {
        assert_eq!(I915_QUERY, 0xc010_6479);
        assert_eq!(XE_DEVICE_QUERY, 0xc028_6440);
        assert_eq!(size_of::<I915Item>(), 24);
    }
}
