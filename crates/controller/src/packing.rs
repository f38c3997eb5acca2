//! Which devices and counter sets go in which slice. The API's rules differ between 1.34 and later versions.

use std::collections::{BTreeMap, BTreeSet};

use gpudra_model::{Counters, Device, Dialect, Inventory, Version};

const MAX_DEVICES: usize = 128;
const MAX_DEVICES_WITH_TAINTS_OR_COUNTERS: usize = 64;
const MAX_COUNTER_SETS: usize = 8;
const MAX_COUNTERS_IN_1_34: usize = 32;
const MAX_CONSUMED_COUNTERS_IN_1_34: usize = 1024;

#[derive(Default)]
pub(crate) struct Contents<'a> {
    pub(crate) devices: Vec<&'a Device>,
    pub(crate) counter_sets: Vec<(&'a String, &'a Counters)>,
}

/// From 1.35 on, counter sets have slices of their own. Before, they are in their devices' slice.
pub(crate) fn counters_stand_apart(version: Version) -> bool {
    version >= Version::new(1, 35, 0)
}

/// Devices keep their order within each slice.
pub(crate) fn pack(inventory: &Inventory, dialect: Dialect) -> Vec<Contents<'_>> {
    let devices: Vec<_> = inventory.offered().filter(|device| device.dialect == dialect).collect();
    let used: BTreeSet<_> = devices.iter().filter_map(|device| set_of(device)).collect();
    let sets: Vec<_> = inventory.counter_sets.iter().filter(|(name, _)| used.contains(name)).collect();
    if counters_stand_apart(inventory.features.unwrap_or_default().version) {
        let of_sets =
            sets.chunks(MAX_COUNTER_SETS).map(|sets| Contents { counter_sets: sets.into(), ..Contents::default() });
        return split(&devices).chain(of_sets).collect();
    }

    // The 1.34 scheduler checks a request for capacity against the first device of the slice.
    let (pooled, rest): (Vec<_>, Vec<_>) =
        devices.into_iter().partition(|device| device.share.is_some_and(|share| share.pooled));
    let (counted, plain): (Vec<_>, Vec<_>) = rest.into_iter().partition(|device| device.consumes.is_some());
    let alone = pooled.into_iter().map(|device| Contents { devices: vec![device], ..Contents::default() });
    split(&plain).chain(with_their_counters(&counted, sets)).chain(alone).collect()
}

fn set_of(device: &Device) -> Option<&String> {
    device.consumes.as_ref().map(|(set, _)| set)
}

fn split<'a>(devices: &[&'a Device]) -> impl Iterator<Item = Contents<'a>> {
    let is_heavy = devices.iter().any(|device| !device.taints.is_empty() || device.consumes.is_some());
    let limit = if is_heavy { MAX_DEVICES_WITH_TAINTS_OR_COUNTERS } else { MAX_DEVICES };
    devices.chunks(limit).map(|devices| Contents { devices: devices.into(), ..Contents::default() })
}

/// As few slices as will do, since the order of slices is not defined in 1.34 and that of devices is.
fn with_their_counters<'a>(devices: &[&'a Device], sets: Vec<(&'a String, &'a Counters)>) -> Vec<Contents<'a>> {
    let contents = |counter_sets: Vec<(&'a String, &'a Counters)>| {
        let names: BTreeMap<_, _> = counter_sets.iter().copied().collect();
        let devices =
            devices.iter().copied().filter(|device| set_of(device).is_some_and(|set| names.contains_key(set)));
        Contents { devices: devices.collect(), counter_sets }
    };
    let fits = |slice: &Contents| {
        let defined: usize = slice.counter_sets.iter().map(|(_, counters)| counters.len()).sum();
        let consumed: usize =
            slice.devices.iter().filter_map(|device| device.consumes.as_ref()).map(|(_, uses)| uses.len()).sum();
        slice.devices.len() <= MAX_DEVICES
            && defined <= MAX_COUNTERS_IN_1_34
            && consumed <= MAX_CONSUMED_COUNTERS_IN_1_34
    };
    let mut slices: Vec<Contents> = Vec::new();
    for set in sets {
        match slices.last().map(|last| contents([&last.counter_sets[..], &[set]].concat())).filter(fits) {
            Some(grown) => drop(slices.splice(slices.len() - 1.., [grown])),
            None => slices.push(contents(vec![set])),
        }
    }
    slices
}
