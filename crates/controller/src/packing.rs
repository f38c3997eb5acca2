//! Which devices and counter sets go in which slice. The API's rules differ between 1.34 and later versions.

use std::collections::BTreeSet;

use gpudra_model::{Counters, Device, Dialect, Inventory, Version};

pub(crate) const MAX_DEVICES: usize = 128;
const MAX_DEVICES_WITH_TAINTS_OR_COUNTERS: usize = 64;
const MAX_COUNTER_SETS: usize = 8;
const MAX_COUNTERS_IN_1_34: usize = 32;
const MAX_CONSUMED_COUNTERS_IN_1_34: usize = 1024;

/// A counter set with its name.
type CounterSet<'a> = (&'a String, &'a Counters);

/// What one slice holds.
#[derive(Clone, Default)]
pub(crate) struct Contents<'a> {
    pub(crate) devices: Vec<&'a Device>,
    pub(crate) counter_sets: Vec<CounterSet<'a>>,
}

impl<'a> Contents<'a> {
    fn of_devices(devices: &[&'a Device]) -> Self {
        Self { devices: devices.to_vec(), counter_sets: Vec::new() }
    }

    fn of_counter_sets(counter_sets: &[CounterSet<'a>]) -> Self {
        Self { devices: Vec::new(), counter_sets: counter_sets.to_vec() }
    }

    /// `counter_sets` with those of `devices` that draw on them.
    fn with_consumers(counter_sets: Vec<CounterSet<'a>>, devices: &[&'a Device]) -> Self {
        let draws_on_one =
            |device: &&Device| counter_sets.iter().any(|&(name, _)| counter_set_of(device) == Some(name));
        let devices = devices.iter().copied().filter(draws_on_one).collect();
        Self { devices, counter_sets }
    }

    fn fits_in_1_34(&self) -> bool {
        let defined: usize = self.counter_sets.iter().map(|(_, counters)| counters.len()).sum();
        let consumptions = self.devices.iter().filter_map(|device| device.consumes.as_ref());
        let consumed: usize = consumptions.map(|(_, counters)| counters.len()).sum();
        self.devices.len() <= MAX_DEVICES
            && defined <= MAX_COUNTERS_IN_1_34
            && consumed <= MAX_CONSUMED_COUNTERS_IN_1_34
    }
}

/// From 1.35 on, counter sets have slices of their own. Before, they are in their devices' slice.
pub(crate) fn counters_stand_apart(version: Version) -> bool {
    version >= Version::new(1, 35, 0)
}

/// The slices of one dialect's pool. Devices keep their order within each slice.
pub(crate) fn pack(inventory: &Inventory, dialect: Dialect) -> Vec<Contents<'_>> {
    let devices: Vec<_> = inventory.offered().filter(|device| device.dialect == dialect).collect();
    let sets_in_use: BTreeSet<_> = devices.iter().filter_map(|device| counter_set_of(device)).collect();
    let sets: Vec<_> = inventory.counter_sets.iter().filter(|(name, _)| sets_in_use.contains(name)).collect();
    if !counters_stand_apart(inventory.features.unwrap_or_default().version) {
        return pack_for_1_34(devices, sets);
    }
    let mut slices = split(&devices);
    slices.extend(sets.chunks(MAX_COUNTER_SETS).map(Contents::of_counter_sets));
    slices
}

fn pack_for_1_34<'a>(devices: Vec<&'a Device>, sets: Vec<CounterSet<'a>>) -> Vec<Contents<'a>> {
    let is_pooled = |device: &&Device| device.share.is_some_and(|share| share.pooled);
    let (pooled, others): (Vec<_>, Vec<_>) = devices.into_iter().partition(is_pooled);
    let (counted, plain): (Vec<_>, Vec<_>) = others.into_iter().partition(|device| device.consumes.is_some());

    let mut slices = split(&plain);
    slices.extend(with_their_counters(&counted, sets));
    // The 1.34 scheduler checks a request for capacity against the first device of the slice, so each stands alone.
    slices.extend(pooled.chunks(1).map(Contents::of_devices));
    slices
}

fn counter_set_of(device: &Device) -> Option<&String> {
    device.consumes.as_ref().map(|(set, _)| set)
}

fn split<'a>(devices: &[&'a Device]) -> Vec<Contents<'a>> {
    let has_taints_or_counters = devices.iter().any(|device| !device.taints.is_empty() || device.consumes.is_some());
    let limit = if has_taints_or_counters { MAX_DEVICES_WITH_TAINTS_OR_COUNTERS } else { MAX_DEVICES };
    devices.chunks(limit).map(Contents::of_devices).collect()
}

/// As few slices as will do, since the order of slices is not defined in 1.34 and that of devices is.
fn with_their_counters<'a>(devices: &[&'a Device], sets: Vec<CounterSet<'a>>) -> Vec<Contents<'a>> {
    let mut slices: Vec<Contents> = Vec::new();
    for set in sets {
        if let Some(last) = slices.last_mut() {
            let mut more_sets = last.counter_sets.clone();
            more_sets.push(set);
            let grown = Contents::with_consumers(more_sets, devices);
            if grown.fits_in_1_34() {
                *last = grown;
                continue;
            }
        }
        slices.push(Contents::with_consumers(vec![set], devices));
    }
    slices
}
