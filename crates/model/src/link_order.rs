//! The order of whole GPUs that gives a request for several of them GPUs that are linked.
//!
//! The scheduler takes the first free devices, and a class cannot carry a constraint. So the link group with the most
//! free GPUs has to come first, and the order changes as claims come and go.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{Device, PciAddress, Value, Vendor};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Linked(String),
    Alone(PciAddress),
}

impl Group {
    fn of(device: &Device) -> Self {
        match device.attributes.get("linkGroup") {
            Some(Value::String(name)) => Self::Linked(name.clone()),
            _ => Self::Alone(device.gpu),
        }
    }
}

/// Moves each vendor's whole GPUs among the positions that they have. All other devices stay where they are.
pub(crate) fn put_free_link_groups_first(devices: &mut [Device], held: &BTreeSet<PciAddress>) {
    for vendor in Vendor::ALL {
        let is_whole =
            |device: &Device| device.vendor == vendor && device.partition.is_none() && device.share.is_none();
        let mut groups = BTreeMap::<Group, Vec<Device>>::new();
        for device in devices.iter().filter(|device| is_whole(device)) {
            groups.entry(Group::of(device)).or_default().push(device.clone());
        }
        if !groups.keys().any(|group| matches!(group, Group::Linked(_))) {
            continue;
        }

        let is_free = |gpu: &&Device| gpu.offered && gpu.taints.is_empty() && !held.contains(&gpu.gpu);
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|gpus| {
            // A group with one free GPU is no better than a GPU that is alone, and to move it would only cost a write.
            let free = gpus.iter().filter(is_free).count().max(1);
            (Reverse(free), gpus.iter().map(|gpu| gpu.gpu).min())
        });
        for (position, gpu) in devices.iter_mut().filter(|device| is_whole(device)).zip(groups.into_iter().flatten()) {
            *position = gpu;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Gpu, fixtures::plain_gpu};

    /// Each letter is the link group of one GPU, and a dash is a GPU without links.
    fn order(groups: &str, held: &[u8]) -> Vec<u8> {
        let gpu = |(bus, group): (u8, char)| Gpu { link_group: (group != '-').then(|| group.into()), ..plain_gpu(bus) };
        let mut devices: Vec<_> = (0..).zip(groups.chars()).map(|it| gpu(it).whole_device()).collect();
        put_free_link_groups_first(&mut devices, &held.iter().map(|&bus| plain_gpu(bus).pci.address).collect());
        devices.iter().map(|device| device.gpu.bus).collect()
    }

    #[test]
    fn the_group_with_the_most_free_gpus_comes_first() {
        assert_eq!(order("aabb", &[]), [0, 1, 2, 3]);
        assert_eq!(order("abab", &[]), [0, 2, 1, 3]);
        assert_eq!(order("-aa-", &[]), [1, 2, 0, 3]);
        assert_eq!(order("aabb", &[0]), [2, 3, 0, 1]);
        assert_eq!(order("aabb", &[0, 1, 2]), [0, 1, 2, 3]);
        assert_eq!(order("aaaa", &[1]), [0, 1, 2, 3]);
        assert_eq!(order("----", &[0]), [0, 1, 2, 3]);
    }
}
