//! Decodes what [`super::ioctl::query`] returns.

use std::collections::BTreeSet;

use super::ioctl::Driver;

const REGION_SIZE: usize = 88;
const CLASS_DEVICE_MEMORY: u16 = 1;
/// The kinds of xe topology mask that list Xe cores: for geometry and for compute.
const XE_CORE_MASKS: [u16; 2] = [1, 2];

/// The card's own memory. An integrated GPU has none.
pub(super) fn memory(driver: Driver, reply: &[u8]) -> Option<u64> {
    let header = match driver {
        Driver::I915 => 16,
        Driver::Xe => 8,
    };
    let count = u32_at(reply, 0)? as usize;
    let regions = reply.get(header..)?.get(..count.checked_mul(REGION_SIZE)?)?;
    let own_regions = regions.chunks_exact(REGION_SIZE).filter(|region| u16_at(region, 0) == Some(CLASS_DEVICE_MEMORY));
    own_regions.filter_map(|region| u64_at(region, 8)).reduce(u64::saturating_add)
}

pub(super) fn xe_cores(driver: Driver, reply: &[u8]) -> Option<u32> {
    let count = match driver {
        Driver::I915 => i915_subslices(reply)?,
        Driver::Xe => xe_subslices(reply)?,
    };
    u32::try_from(count).ok().filter(|&count| count > 0)
}

/// Eight `u16`s, then data that holds one subslice mask for each slice.
fn i915_subslices(reply: &[u8]) -> Option<usize> {
    let slices = usize::from(u16_at(reply, 2)?);
    let offset = usize::from(u16_at(reply, 8)?);
    let stride = usize::from(u16_at(reply, 10)?);
    let masks = reply.get(16 + offset..)?.get(..slices * stride)?;
    Some(set_bits(masks).count())
}

/// A run of masks, each after a `u16` GT, a `u16` kind and a `u32` length. One core can be in both kinds.
fn xe_subslices(mut reply: &[u8]) -> Option<usize> {
    let mut cores = BTreeSet::new();
    while !reply.is_empty() {
        let gt = u16_at(reply, 0)?;
        let kind = u16_at(reply, 2)?;
        let length = u32_at(reply, 4)? as usize;
        let (mask, rest) = reply.get(8..)?.split_at_checked(length)?;
        if XE_CORE_MASKS.contains(&kind) {
            cores.extend(set_bits(mask).map(|bit| (gt, bit)));
        }
        reply = rest;
    }
    Some(cores.len())
}

fn set_bits(mask: &[u8]) -> impl Iterator<Item = usize> {
    (0..mask.len() * 8).filter(|bit| mask[bit / 8] & (1 << (bit % 8)) != 0)
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn regions(header: usize, regions: &[(u16, u64)]) -> Vec<u8> {
        let mut reply = (regions.len() as u32).to_ne_bytes().to_vec();
        reply.resize(header, 0);
        for (class, size) in regions {
            reply.extend([&class.to_ne_bytes()[..], &[0xff; 6], &size.to_ne_bytes(), &[0xff; 72]].concat());
        }
        reply
    }

    fn xe_mask(gt: u16, kind: u16, mask: &[u8]) -> Vec<u8> {
        [&gt.to_ne_bytes()[..], &kind.to_ne_bytes(), &(mask.len() as u32).to_ne_bytes(), mask].concat()
    }

    #[test]
    fn memory_is_the_sum_of_the_device_regions() {
        for (driver, header) in [(Driver::I915, 16), (Driver::Xe, 8)] {
            let two_tiles = regions(header, &[(0, 512 << 30), (1, 64 << 30), (1, 64 << 30)]);
            assert_eq!(memory(driver, &two_tiles), Some(128 << 30));
            assert_eq!(memory(driver, &regions(header, &[(0, 16 << 30)])), None, "integrated");
            for length in 0..two_tiles.len() {
                assert_eq!(memory(driver, &two_tiles[..length]), None, "cut at {length}");
            }
        }
    }

    #[test]
    fn i915_counts_subslices_and_not_execution_units() {
        let header = [0u16, 1, 16, 16, 1, 2, 3, 2].map(u16::to_ne_bytes).concat();
        let reply = [&header[..], &[0x01, 0x0f, 0xf0, 0xff, 0xff]].concat();
        assert_eq!(xe_cores(Driver::I915, &reply), Some(8));
        assert_eq!(xe_cores(Driver::I915, &reply[..18]), None);
    }

    #[test]
    fn xe_counts_each_core_of_each_tile_once() {
        let masks = [xe_mask(0, 1, &[0x0f, 0]), xe_mask(0, 2, &[0xff, 0]), xe_mask(0, 4, &[0xff]), xe_mask(1, 2, &[3])];
        let reply = masks.concat();
        assert_eq!(xe_cores(Driver::Xe, &reply), Some(10));
        assert_eq!(xe_cores(Driver::Xe, &reply[..reply.len() - 1]), None);
    }
}
