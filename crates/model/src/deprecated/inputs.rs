use std::collections::{BTreeMap, BTreeSet};

use super::survey::Survey;
use crate::{
    Attention, Cluster, Commitment, Entry, HealthLog, Inventory, NodeState, Obstacles, PciAddress, PciFunction, Policy,
    Signal, Vendor,
};

/// The latest word from each source.
#[derive(Clone, Debug, Default)]
#[deprecated(note = "use `NodeState`")]
pub struct Inputs {
    /// It is told the public fields only when it is used, because they can be assigned at any time.
    node: NodeState,
    surveys: BTreeMap<Vendor, Survey>,
    health: HealthLog,
    /// `None` while there has never been a good one, so that nothing is offered which it might have ignored.
    pub policy: Option<Policy>,
    pub commitments: BTreeMap<PciAddress, Commitment>,
    /// The vendors whose GPUs are offered in their own dialect.
    pub dialects: BTreeSet<Vendor>,
    /// `None` until it is known who else holds the GPUs.
    pub obstacles: Option<Obstacles>,
}

impl Inputs {
    pub fn new(boot_id: &str, health: HealthLog, policy: Option<Policy>) -> Self {
        let node = NodeState::new(boot_id, health, BTreeSet::new());
        Self { health: node.health_log(), node, policy, obstacles: Some(Obstacles::new()), ..Self::default() }
    }

    pub fn health(&self) -> &HealthLog {
        &self.health
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.node.cluster()
    }

    pub fn survey(&self, vendor: Vendor) -> Option<&Survey> {
        self.surveys.get(&vendor)
    }

    pub fn set_survey(&mut self, vendor: Vendor, survey: Survey) {
        self.surveys.insert(vendor, survey.clone());
        self.change(|node| {
            let now = node.now();
            node.take_survey(vendor, survey.into(), now);
        });
    }

    pub fn set_cluster(&mut self, cluster: Cluster) {
        self.change(|node| node.set_cluster(cluster));
    }

    /// Whether a GPU is to be looked at, while claims hold these GPUs.
    pub fn wants(&self, held: &BTreeSet<PciAddress>) -> impl Fn(&PciFunction) -> bool + use<> {
        let attention = self.current(held).attention();
        move |pci| attention(pci) != Attention::None
    }

    /// `is_complete` says that the node's pods have just been looked at.
    pub fn obstruct(&mut self, obstacles: Obstacles, is_complete: bool) {
        self.obstacles = Some(obstacles.clone());
        if is_complete {
            self.change(|node| node.set_checked_obstacles(obstacles));
        }
    }

    pub fn signal(&mut self, gpu: PciAddress, signal: Signal) {
        self.change(|node| {
            node.signal(gpu, signal);
        });
    }

    pub fn inventory(&self) -> Inventory {
        let mut inventory = self.current(&BTreeSet::new()).inventory();
        inventory.features = inventory.features.filter(|_| self.obstacles.is_some());
        inventory.awaits_holders = inventory.has_gpu_awaiting_holders();
        inventory.needs_look = inventory.has_unchecked_gpu();
        inventory
    }

    fn change(&mut self, change: impl FnOnce(&mut NodeState)) {
        self.node = self.current(&BTreeSet::new());
        change(&mut self.node);
        self.health = self.node.health_log();
    }

    fn current(&self, held: &BTreeSet<PciAddress>) -> NodeState {
        let mut node = self.node.clone();
        node.set_dialects(self.dialects.clone());
        if let Some(policy) = &self.policy {
            node.set_policy(policy.clone());
        }
        if let Some(obstacles) = &self.obstacles {
            node.set_obstacles(obstacles.clone());
        }
        let entries = self.commitments.iter().map(|(&gpu, commitment)| (gpu, Entry::new(commitment.clone(), None)));
        node.load(&entries.collect(), held);
        node
    }
}
