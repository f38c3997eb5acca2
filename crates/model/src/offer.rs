//! The devices that one GPU offers under a plan, with the counters that keep overlapping ones apart.

use std::collections::BTreeMap;

use crate::{Counters, Cut, Device, Gpu, Layout, Plan, Setup, plan::Shares};

#[derive(Default)]
pub(crate) struct Offer {
    pub(crate) devices: Vec<Device>,
    pub(crate) counter_sets: BTreeMap<String, Counters>,
}

impl Offer {
    pub(crate) fn new(gpu: &Gpu, plan: &Plan, made: &Setup) -> Self {
        let mut offer = Self::default();
        let foreign = made.foreign_on(gpu);
        // A GPU that cannot be whole always has partitions to offer, whoever made them.
        let is_found = |label: &String| foreign.contains(label) || !gpu.can_be_whole();
        let found = gpu.partitions.iter().flatten().filter(|partition| is_found(&partition.label));
        let found = found.map(|partition| gpu.partition_device(partition));
        let can_be_whole = foreign.is_empty() && !made.mode_is_foreign_on(gpu) && gpu.can_be_whole();
        match &plan.layout {
            Layout::AsFound if can_be_whole => offer.add(gpu.whole_device(), plan.shares),
            Layout::AsFound => found.for_each(|device| offer.add(device, plan.shares)),
            Layout::Fixed(labels) => {
                for label in labels {
                    let existing = gpu.partition(label).map(|partition| gpu.partition_device(partition));
                    offer.add(existing.unwrap_or_else(|| gpu.cut_device(label, gpu.cut(label))), plan.shares);
                }
            }
            Layout::OnDemand if !gpu.can_be_whole() => {
                // Partitions on demand have no shares, so a rule with shares keeps those that there are.
                if made.may_switch(gpu) && plan.shares.is_none() {
                    offer.add_on_demand(gpu, None, |_| false, false);
                } else {
                    found.for_each(|device| offer.add(device, plan.shares));
                }
            }
            Layout::OnDemand => {
                found.for_each(|device| offer.add(device, plan.shares));
                offer.add_on_demand(gpu, plan.shares, |label| foreign.contains(label), can_be_whole);
            }
        }
        offer
    }

    /// A GPU or partition that overlaps nothing but its own shares.
    fn add(&mut self, unit: Device, shares: Option<Shares>) {
        match shares {
            None => self.devices.push(unit),
            Some(Shares { count, pooled, or_whole: false }) => self.devices.extend(shares_of(&unit, count, pooled)),
            Some(shares) => self.add_counted(unit, Some(shares), [("shares".into(), shares.count.into())].into()),
        }
    }

    /// The unit takes all of `counters`, and each share one of every counter.
    fn add_counted(&mut self, mut unit: Device, shares: Option<Shares>, counters: Counters) {
        let set = unit.name.clone();
        if let Some(Shares { count, pooled, .. }) = shares {
            unit.consumes = Some((set.clone(), counters.keys().map(|name| (name.clone(), 1)).collect()));
            self.devices.extend(shares_of(&unit, count, pooled));
        }
        self.devices.push(Device { consumes: Some((set.clone(), counters.clone())), ..unit });
        self.counter_sets.insert(set, counters);
    }

    fn add_on_demand(
        &mut self,
        gpu: &Gpu,
        shares: Option<Shares>,
        is_foreign: impl Fn(&str) -> bool,
        can_be_whole: bool,
    ) {
        let taken: Vec<_> = gpu.cuts.iter().filter(|cut| is_foreign(&cut.label)).collect();
        // Scaled so that every share fits, and none beside a partition, which uses up some counter.
        let scale = u64::from(shares.map_or(1, |shares| shares.count));
        let implied = gpu.implied_counters();
        let scaled = |counters: &Counters| {
            let needed = counters.iter().filter(|(name, _)| !implied.contains(name));
            needed.map(|(name, amount)| (name.clone(), amount * scale)).collect::<Counters>()
        };
        let Some(room) = gpu.room_beside(taken.iter().copied()).as_ref().map(scaled) else { return };
        let set = gpu.pci.address.gpu_name();

        let cuts = gpu.cuts_for_first_fit();
        let smallest = || cuts.iter().take_while(|cut| cuts.first().is_some_and(|first| first.profile == cut.profile));
        let displaced = |cut: &Cut| smallest().filter(|small| gpu.room_beside([cut, small]).is_none()).count();
        for cut in cuts.iter().filter(|cut| gpu.room_beside(taken.iter().chain([*cut]).copied()).is_some()) {
            // By size first and by GPU second, so that one GPU fills up before the next is cut. A placement that wastes
            // room, as 3g does in the lower half, comes after the others of every GPU.
            let (size, best) =
                cuts.iter().enumerate().find(|(_, other)| other.profile == cut.profile).unwrap_or((0, cut));
            let rank = (0, 2 * size + usize::from(displaced(cut) > displaced(best)));
            let consumes = Some((set.clone(), scaled(&cut.uses)));
            self.devices.push(Device { consumes, rank, ..gpu.cut_device(&cut.label, Some(cut)) });
            self.counter_sets.entry(set.clone()).or_insert_with(|| room.clone());
        }
        if can_be_whole {
            self.add_counted(gpu.whole_device(), shares, room);
        }
    }
}

fn shares_of(unit: &Device, count: u32, pooled: bool) -> Vec<Device> {
    if pooled {
        vec![unit.shared(None, count)]
    } else {
        (0..count).map(|index| unit.shared(Some(index), count)).collect()
    }
}
