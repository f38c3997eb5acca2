use std::{collections::BTreeMap, sync::Arc};

use super::state::{Change, State};
use crate::{Counters, Device, Gpu, Health, PciAddress, PciFunction, Plan, Problem, Setup};

/// Everything that an owner has decided about its GPU, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuView {
    /// Where it is on the bus, or where it last was.
    pub pci: PciFunction,
    pub state: State,
    pub health: Health,
    /// The GPU as it last described itself, also while it is silent or released.
    pub identity: Option<Arc<Gpu>>,
    /// Also those that are not offered, because a claim that has one keeps it.
    pub devices: Vec<Device>,
    /// The plan that its devices follow. `None` until one can be chosen.
    pub plan: Option<Plan>,
    /// The plan that waits for its claims to end.
    pub next_plan: Option<Plan>,
    pub problems: Vec<Problem>,
    /// Goes up whenever the GPU may have been reset, which undoes its settings.
    pub restarts: u64,
    pub(crate) counter_sets: BTreeMap<String, Counters>,
    /// Whether `identity` is how the GPU is now.
    pub(crate) answers: bool,
    pub(crate) is_ignored: bool,
    pub(crate) is_switch_blocked: bool,
    /// What gpudra may have changed on it, and has not undone.
    pub(crate) made: Setup,
    pub(crate) tally: Tally,
}

/// How a GPU counts towards the node's readiness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tally {
    Working,
    Broken,
    NotCounted,
}

impl GpuView {
    pub fn address(&self) -> PciAddress {
        self.pci.address
    }

    /// The GPU as it is now. `None` while it does not answer, and then nothing may be done to it.
    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.identity.as_ref().filter(|_| self.answers)
    }

    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name == name)
    }

    /// Whether gpudra may have left something on it.
    pub fn is_changed(&self) -> bool {
        !self.made.is_empty()
    }

    /// Whether the cluster would see no difference between the two. Making a partition on demand makes none.
    pub fn looks_like(&self, other: &Self) -> bool {
        let is_serving = |state: &State| matches!(state, State::Serving | State::Changing(Change::ForClaims));
        let is_same_device =
            |(ours, theirs): (&Device, &Device)| Device { handle: theirs.handle, ..ours.clone() } == *theirs;

        (self.state == other.state || (is_serving(&self.state) && is_serving(&other.state)))
            && self.health == other.health
            && self.tally == other.tally
            && self.problems == other.problems
            && self.plan == other.plan
            && self.next_plan == other.next_plan
            && self.counter_sets == other.counter_sets
            && self.devices.len() == other.devices.len()
            && self.devices.iter().zip(&other.devices).all(is_same_device)
    }
}
