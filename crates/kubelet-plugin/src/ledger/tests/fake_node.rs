//! Four GPUs that refuse what hardware would: a plain one, a shared one, and two with four-slot MIG on demand, the
//! second of which has an administrator's instance in its last slot.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{Arc, Mutex},
};

use gpudra_model::{
    Access, Backend, Cluster, Commitment, Cut, Device, DeviceNode, Features, Gpu, Handle, Hardware, HealthLog, Inputs,
    Interval, Inventory, Limits, Partition, Partitioning, PciAddress, PciFunction, Policy, Problem, Reason, Step,
    Survey, Vendor, lock,
};

use crate::disk::fake::{Burn, Fuse};

const POLICY: &str = "gpus:
  - {match: {pciAddress: '01:00.0'}}
  - {match: {pciAddress: '02:00.0'}, shares: 2}
  - {partitions: {onDemand: true}, shares: 2}";
pub(super) const CUTS: [(&str, Range<u32>); 6] =
    [("1g-0", 0..1), ("1g-1", 1..2), ("1g-2", 2..3), ("1g-3", 3..4), ("2g-0", 0..2), ("2g-2", 2..4)];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Card {
    pub(super) lost: bool,
    pub(super) mig: bool,
    pub(super) instances: BTreeSet<String>,
    pub(super) time_slice: Interval,
    pub(super) mps: BTreeSet<Option<String>>,
}

/// What outlives a process.
pub(super) struct Metal {
    fuse: Fuse,
    /// By bus.
    pub(super) cards: Mutex<BTreeMap<u8, Card>>,
    boots: Mutex<u32>,
}

impl Metal {
    pub(super) fn new(fuse: Fuse) -> Self {
        Self { fuse, cards: Mutex::new(Self::at_power_on()), boots: Mutex::default() }
    }

    pub(super) fn at_power_on() -> BTreeMap<u8, Card> {
        let administered = Card { mig: true, instances: ["1g-3".into()].into(), ..Card::default() };
        [(1, Card::default()), (2, Card::default()), (3, Card::default()), (4, administered)].into()
    }

    pub(super) fn reboot(&self) {
        *lock(&self.cards) = Self::at_power_on();
        *lock(&self.boots) += 1;
    }
}

fn slots(label: &str) -> Range<u32> {
    CUTS.into_iter().find(|(known, _)| *known == label).unwrap().1
}

impl Card {
    fn describe(&self, bus: u8) -> Gpu {
        let handle = Handle::Nvidia { minor: Some(bus.into()) };
        let gpu = Gpu::new(PciFunction::new(PciAddress { bus, ..PciAddress::default() }, Vendor::Nvidia, 0), handle);
        if bus < 3 {
            return gpu;
        }
        let uses = |slots: Range<u32>| slots.map(|slot| (format!("slot-{slot}"), 1)).collect();
        let (memory, compute_units) = (None, None);
        let cut = |(label, slots): (&str, _)| Cut {
            label: label.into(),
            profile: label[..2].into(),
            memory,
            compute_units,
            uses: uses(slots),
            exists: self.instances.contains(label),
            engines: Default::default(),
        };
        let partition = |label: &String| Partition {
            label: label.clone(),
            profile: None,
            uuid: None,
            address: None,
            memory,
            compute_units,
            handle,
        };
        let partitions = self.mig.then(|| self.instances.iter().map(partition).collect());
        Gpu { partitioning: Partitioning::Mig, partitions, cuts: CUTS.map(cut).into(), counters: uses(0..4), ..gpu }
    }

    fn perform(&mut self, step: &Step) -> bool {
        match step.clone() {
            _ if self.lost => return false,
            Step::Mig(on)
                if self.instances.is_empty() && self.mps.is_empty() && self.time_slice == Interval::Default =>
            {
                self.mig = on
            }
            Step::CreateInstance(label) => {
                let is_free =
                    |other: &String| *other == label || slots(other).all(|slot| !slots(&label).contains(&slot));
                let fits = self.mig && self.instances.iter().all(is_free);
                self.instances.extend(fits.then_some(label));
                return fits;
            }
            Step::DestroyInstance(label) if !self.mps.contains(&Some(label.clone())) => {
                _ = self.instances.remove(&label)
            }
            Step::TimeSlice(interval) if !self.mig && self.mps.is_empty() => self.time_slice = interval,
            Step::StartMps(unit) if unit.as_ref().map_or(!self.mig, |label| self.instances.contains(label)) => {
                _ = self.mps.insert(unit)
            }
            Step::StopMps(unit) => _ = self.mps.remove(&unit),
            _ => return false,
        }
        true
    }
}

/// One process's view of the metal.
pub(super) struct FakeNode {
    metal: Arc<Metal>,
    boot_id: String,
    inputs: Mutex<(Inputs, Option<Arc<Inventory>>)>,
}

impl FakeNode {
    pub(super) fn new(metal: Arc<Metal>) -> Self {
        let boot_id = lock(&metal.boots).to_string();
        let mut inputs = Inputs::new(&boot_id, HealthLog::default(), Policy::parse(POLICY.as_bytes()).ok());
        inputs.set_cluster(Cluster {
            features: Features { counters: true, ..Features::default() },
            ..Cluster::default()
        });
        let node = Self { metal, boot_id, inputs: Mutex::new((inputs, None)) };
        node.resurvey(Vendor::Nvidia);
        node
    }
}

impl Hardware for FakeNode {
    fn backend(&self, _: Vendor) -> &dyn Backend {
        self
    }

    fn inventory(&self) -> Arc<Inventory> {
        let (inputs, inventory) = &mut *lock(&self.inputs);
        inventory.get_or_insert_with(|| Arc::new(inputs.inventory())).clone()
    }

    fn resurvey(&self, _: Vendor) {
        let (inputs, inventory) = &mut *lock(&self.inputs);
        inputs.set_survey(Vendor::Nvidia, self.survey(&|_| true));
        *inventory = None;
    }

    fn commit(&self, commitments: &BTreeMap<PciAddress, Commitment>, _: BTreeSet<PciAddress>) {
        let (inputs, inventory) = &mut *lock(&self.inputs);
        if inputs.commitments != *commitments {
            (inputs.commitments, *inventory) = (commitments.clone(), None);
        }
    }

    fn boot_id(&self) -> &str {
        &self.boot_id
    }
}

impl Backend for FakeNode {
    fn survey(&self, _: &dyn Fn(&PciFunction) -> bool) -> Survey {
        let gpus = lock(&self.metal.cards)
            .iter()
            .filter(|(_, card)| !card.lost)
            .map(|(&bus, card)| card.describe(bus))
            .collect();
        Survey { gpus, ..Survey::default() }
    }

    fn access(&self, device: &Device, _: &Limits) -> Result<Access, Problem> {
        let node = DeviceNode {
            container_path: "/dev/gpu".into(),
            host_path: "/dev/gpu".into(),
            major: 60,
            minor: device.gpu.bus.into(),
        };
        Ok(Access { nodes: vec![node], ..Access::default() })
    }

    /// When the fuse blows here, the step has happened and nobody hears of it.
    fn perform(&self, gpu: &Gpu, step: &Step) -> Result<(), Problem> {
        let perform = || lock(&self.metal.cards).get_mut(&gpu.pci.address.bus).unwrap().perform(step);
        let succeeded = match self.metal.fuse.burn() {
            Burn::Passes => perform(),
            Burn::Blows => (perform(), false).1,
            Burn::Dead => false,
        };
        succeeded.then_some(()).ok_or_else(|| Problem::new(Reason::SetupFailed, format!("{step:?}")))
    }
}
