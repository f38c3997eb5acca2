//! Everything known about a node's GPUs at one moment, as a pure function of what is seen and what is asked for.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    CORDON_PREFIX, Cluster, Commitment, Counters, Device, Dialect, Features, Gpu, HealthLog, Layout, Mount, Obstacle,
    Obstacles, PciAddress, PciFunction, Plan, Policy, Problem, Reason, Signal, Survey, Taint, UNCORDON_PREFIX, Vendor,
    hindrance::Hindrances, node_labels::node_labels, offer::Offer,
};

/// The latest word from each source.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    surveys: BTreeMap<Vendor, Survey>,
    health: HealthLog,
    cluster: Option<Cluster>,
    boot_id: String,
    /// `None` while there has never been a good one, so that nothing is offered which it might have ignored.
    pub policy: Option<Policy>,
    pub commitments: BTreeMap<PciAddress, Commitment>,
    /// The vendors whose GPUs are offered in their own dialect.
    pub dialects: BTreeSet<Vendor>,
    /// `None` until it is known who else holds the GPUs.
    pub obstacles: Option<Obstacles>,
    /// The GPUs that the policy ignored when `obstacles` were found. Anybody may have taken one since.
    left_to_others: BTreeSet<PciAddress>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// In the order in which the scheduler should try them.
    pub devices: Vec<Device>,
    pub counter_sets: BTreeMap<String, Counters>,
    /// The GPUs that answer.
    pub gpus: BTreeMap<PciAddress, Arc<Gpu>>,
    /// The plan that each GPU's devices follow.
    pub plans: BTreeMap<PciAddress, Plan>,
    /// The plans that wait for a GPU's claims to end.
    pub next_plans: BTreeMap<PciAddress, Plan>,
    pub problems: Vec<Problem>,
    /// `None` until the cluster has answered. Labels, cordons and holders are unknown so long, and nothing is published.
    pub features: Option<Features>,
    /// GPUs are present or expected, and none of them works.
    pub nothing_works: bool,
    /// GPUs are withheld until pods or claims have ended, which no watch will tell.
    pub awaits_holders: bool,
    /// The policy ignores other GPUs than when holders were last looked for.
    pub needs_look: bool,
    pub node_labels: BTreeMap<String, String>,
    driver_files: BTreeMap<Vendor, Arc<[Mount]>>,
    blocked_switches: BTreeSet<PciAddress>,
}

impl Inventory {
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name == name)
    }

    pub fn offered(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.offered)
    }

    /// Whether the kernel is known to refuse a switch of this GPU's compute mode now.
    pub fn is_switch_blocked(&self, gpu: PciAddress) -> bool {
        self.blocked_switches.contains(&gpu)
    }

    /// The first problem of this GPU that is more than a notice.
    pub fn fault_of(&self, gpu: PciAddress) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.gpu == Some(gpu) && problem.costs_a_gpu())
    }

    pub fn driver_files(&self, vendor: Vendor) -> Arc<[Mount]> {
        self.driver_files.get(&vendor).cloned().unwrap_or_default()
    }
}

impl Inputs {
    pub fn new(boot_id: &str, health: HealthLog, policy: Option<Policy>) -> Self {
        Self {
            health: health.for_boot(boot_id),
            boot_id: boot_id.into(),
            policy,
            obstacles: Some(Obstacles::new()),
            ..Self::default()
        }
    }

    pub fn health(&self) -> &HealthLog {
        &self.health
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref()
    }

    pub fn survey(&self, vendor: Vendor) -> Option<&Survey> {
        self.surveys.get(&vendor)
    }

    pub fn set_survey(&mut self, vendor: Vendor, survey: Survey) {
        self.health.observe(vendor, &survey);
        self.surveys.insert(vendor, survey);
    }

    pub fn set_cluster(&mut self, cluster: Cluster) {
        for (key, token) in &cluster.annotations {
            if let Some(gpu) = key.strip_prefix(UNCORDON_PREFIX).and_then(PciAddress::from_device_name) {
                self.health.uncordon(gpu, token);
            }
        }
        self.cluster = Some(cluster);
    }

    /// Whether a GPU is to be looked at. One that the policy ignores still is while a claim holds it, or gpudra has
    /// something to undo on it.
    pub fn wants(&self, held: &BTreeSet<PciAddress>) -> impl Fn(&PciFunction) -> bool + use<> {
        let (policy, cluster) = (self.policy.clone().unwrap_or_default(), self.cluster.clone().unwrap_or_default());
        let changed =
            self.commitments.iter().filter(|(_, commitment)| !commitment.made.is_empty()).map(|(&gpu, _)| gpu);
        let held: BTreeSet<_> = changed.chain(held.iter().copied()).collect();
        move |pci| {
            !cluster.releases(pci.vendor)
                && (held.contains(&pci.address) || !policy.ignores_unseen(pci, &cluster.labels))
        }
    }

    /// `is_complete` says that the node's pods have just been looked at.
    pub fn obstruct(&mut self, obstacles: Obstacles, is_complete: bool) {
        self.obstacles = Some(obstacles);
        if is_complete {
            self.left_to_others = self.ignored().into_keys().collect();
        }
    }

    fn ignored(&self) -> BTreeMap<PciAddress, Vendor> {
        let Some((policy, cluster)) = self.policy.as_ref().zip(self.cluster.as_ref()) else { return BTreeMap::new() };
        let is_ignored = |pci: &&PciFunction| match self.health.known().find(|gpu| gpu.pci.address == pci.address) {
            Some(gpu) => policy.rule_for(gpu, &cluster.labels).ignore,
            None => policy.ignores_unseen(pci, &cluster.labels),
        };
        let present =
            self.surveys.values().flat_map(|survey| &survey.present).chain(self.health.known().map(|gpu| &gpu.pci));
        present.filter(is_ignored).map(|pci| (pci.address, pci.vendor)).collect()
    }

    pub fn signal(&mut self, gpu: PciAddress, signal: Signal) {
        self.health.signal(gpu, signal, &self.policy.clone().unwrap_or_default().health);
    }

    pub fn inventory(&self) -> Inventory {
        let (policy, cluster) = (self.policy.clone().unwrap_or_default(), self.cluster.clone().unwrap_or_default());
        let features = self.obstacles.as_ref().and(self.cluster.as_ref()).map(|cluster| cluster.features);
        let mut inventory = Inventory { features, ..Inventory::default() };
        let ignored = self.ignored();
        inventory.needs_look = !ignored.keys().eq(&self.left_to_others);
        let mut broken = 0;
        for (&vendor, survey) in &self.surveys {
            inventory.driver_files.insert(vendor, survey.driver_files.clone());
            inventory.gpus.extend(survey.gpus.iter().map(|gpu| (gpu.pci.address, Arc::new(gpu.clone()))));
            if cluster.releases(vendor) && !survey.present.is_empty() {
                inventory
                    .problems
                    .push(Problem::new(Reason::DriverReleased, format!("gpudra has let go of the {vendor} driver")));
            }
            let before = inventory.problems.len();
            inventory.problems.extend(
                survey
                    .problems
                    .iter()
                    .filter(|problem| !Hindrances::includes(problem))
                    .filter(|problem| !problem.gpu.is_some_and(|gpu| ignored.contains_key(&gpu)))
                    .cloned(),
            );
            broken += inventory.problems[before..].iter().filter(|problem| problem.costs_a_gpu()).count();
        }

        let served: Vec<_> = self.health.known().filter(|gpu| !ignored.contains_key(&gpu.pci.address)).collect();
        inventory.node_labels = node_labels(&served);
        let mut working = 0;
        for gpu in self.health.known() {
            let obstacle = self.obstacle_to(gpu, &ignored);
            let is_unchecked =
                self.left_to_others.contains(&gpu.pci.address) && !ignored.contains_key(&gpu.pci.address);
            inventory.awaits_holders |= obstacle.is_some_and(|obstacle| *obstacle != Obstacle::RivalSlices);
            let problem = obstacle.map(|obstacle| obstacle.problem(gpu.pci.vendor));
            inventory.problems.extend(problem.filter(|problem| !inventory.problems.contains(problem)));
            match self.add_gpu(&mut inventory, gpu, &policy, &cluster, obstacle.is_some() || is_unchecked) {
                Some(true) if obstacle.is_none_or(Obstacle::is_ours) => working += 1,
                Some(_) => broken += 1,
                None => {}
            }
        }
        inventory.devices.sort_by_key(|device| (device.rank.0, device.consumes.as_ref().map(|_| device.rank.1)));

        let expected = policy.expected_gpus(&cluster.labels);
        if working < expected {
            let cause = format!("the policy expects {expected} GPUs, and {working} work");
            inventory.problems.push(Problem::new(Reason::FewerGpusThanExpected, cause));
        }
        inventory.nothing_works = working == 0 && (broken > 0 || expected > 0);
        inventory
    }

    /// Where the policy leaves some of a vendor's GPUs to another plugin, that plugin's slices are no obstacle, and its
    /// pods only to a GPU that gpudra has never had.
    fn obstacle_to(&self, gpu: &Gpu, ignored: &BTreeMap<PciAddress, Vendor>) -> Option<&Obstacle> {
        let (vendor, address) = (gpu.pci.vendor, gpu.pci.address);
        let is_divided = !self.dialects.contains(&vendor) && ignored.values().any(|other| *other == vendor);
        self.obstacles.as_ref()?.get(&vendor).filter(|obstacle| match obstacle {
            _ if ignored.contains_key(&address) => false,
            Obstacle::RivalSlices => !is_divided,
            Obstacle::RivalPods(_) => !is_divided || !self.commitments.contains_key(&address),
            _ => true,
        })
    }

    /// Whether the GPU works, or `None` if the policy ignores it.
    fn add_gpu(
        &self,
        inventory: &mut Inventory,
        gpu: &Gpu,
        policy: &Policy,
        cluster: &Cluster,
        is_obstructed: bool,
    ) -> Option<bool> {
        let (address, rule) = (gpu.pci.address, policy.rule_for(gpu, &cluster.labels));
        let commitment = self.commitments.get(&address);
        let made = commitment.map(|commitment| commitment.made_in(&self.boot_id)).unwrap_or_default();
        let reachable = inventory.gpus.contains_key(&address);

        let can_decide = inventory.features.is_some() && self.policy.is_some() && reachable && !is_obstructed;
        let committed = commitment.map(|commitment| &commitment.plan);
        let hindrances = self.survey(gpu.pci.vendor).map(|survey| Hindrances::of(address, survey)).unwrap_or_default();
        let (mut wanted, mut shortfall, mut is_put_off) = (None, None, false);
        if can_decide {
            (wanted, shortfall) = Plan::wanted(&rule, gpu, &made, &cluster.features);
            // To stay as it is, with a layout that it can no longer have, would keep the GPU out of service for good.
            if wanted.is_none() && committed.is_some_and(|plan| plan.is_impossible_on(gpu)) {
                wanted = Some(Plan::default());
            }
            let stand_in =
                wanted.as_ref().or(committed).and_then(|aim| hindrances.stand_in(aim, committed, gpu, &made));
            is_put_off = stand_in.is_some();
            wanted = stand_in.or(wanted);
        }
        // A GPU with no commitment has never been offered, so no claim can stand in a plan's way.
        let plan = committed.or(wanted.as_ref()).cloned().unwrap_or_default();
        let next = wanted.filter(|wanted| *wanted != plan);
        let is_unmade = plan.is_unmade(gpu, &made);
        let is_on_demand = plan.layout == Layout::OnDemand;

        let verdict = self.health.verdict(address, &policy.health);
        let silence = inventory.fault_of(address).filter(|_| !reachable);
        let sickness = verdict.first().or(silence).cloned().map(|problem| {
            // Running pods outlive a driver upgrade or a slow library, so only the GPU's own faults evict them.
            let evicts = policy.health.evict && (!verdict.is_empty() || problem.reason == Reason::GpuUnresponsive);
            Taint { key: Taint::UNHEALTHY, problem, evicts }
        });
        let pause = |key, reason, cause| Taint { key, problem: Problem::new(reason, cause).on(address), evicts: false };
        let change = (next.is_some() || is_unmade)
            .then(|| pause(Taint::RECONFIGURING, Reason::Reconfiguring, "its layout is changing"));
        let cordon = cluster
            .about(CORDON_PREFIX, address)
            .map(|_| pause(Taint::CORDONED, Reason::Cordoned, "it is cordoned and takes no new claims"));
        let mut problems: Vec<_> =
            shortfall.into_iter().chain(cordon.clone().map(|taint| taint.problem)).chain(verdict).collect();

        if let Some(blocked) = hindrances.blocked_switch {
            inventory.blocked_switches.insert(address);
            if is_put_off || is_on_demand {
                problems.push(blocked.clone());
            }
        }

        let mut offer = Offer::new(gpu, &plan, &made);
        let has_nothing = offer.devices.is_empty() && next.is_none();
        problems
            .extend(has_nothing.then(|| {
                Problem::new(Reason::NoPartitions, "it is set to be partitioned and has no usable partition")
            }));
        let works = reachable && sickness.is_none() && !has_nothing && self.policy.is_some();
        let taints: Vec<_> = [change, cordon, sickness].into_iter().flatten().collect();
        let dialect = Dialect::from(self.dialects.get(&gpu.pci.vendor).copied());
        let may_offer = !rule.ignore
            && !is_obstructed
            && self.policy.is_some()
            && if taints.is_empty() { reachable } else { cluster.features.taints };
        let shared: BTreeSet<_> =
            offer.devices.iter().filter(|device| device.share.is_some()).map(|device| device.unit.clone()).collect();
        for device in &mut offer.devices {
            // The kernel has room for only so many DRM devices, and leaves out the rest of a mode's partitions.
            let is_left_out = device.handle.is_none() && !is_on_demand && !is_unmade;
            problems.extend(
                is_left_out.then(|| {
                    Problem::new(Reason::DeviceNodeMissing, format!("the kernel has not made {}", device.unit))
                }),
            );
            device.handle = device.handle.filter(|_| reachable);
            // A vendor's class cannot tell a share from the whole, which would always be taken first.
            let hides_shares = !dialect.is_native() && device.share.is_none() && shared.contains(&device.unit);
            let is_ruled_out = is_on_demand && hindrances.rule_out(device, gpu);
            device.offered = may_offer && !is_left_out && !hides_shares && !is_ruled_out;
            device.taints.clone_from(&taints);
            (device.dialect, device.translation) = (dialect, dialect.translate(device, gpu));
        }

        inventory.devices.extend(offer.devices);
        inventory.counter_sets.extend(offer.counter_sets);
        inventory.next_plans.extend(next.map(|next| (address, next)));
        inventory.plans.extend((can_decide || commitment.is_some()).then_some((address, plan)));
        if rule.ignore {
            return None;
        }
        inventory.problems.extend(problems.into_iter().map(|problem| hindrances.explain(problem).on(address)));
        Some(works)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::plain_gpu;

    fn survey_with(reasons: &[Reason], gpus: Vec<Gpu>) -> Survey {
        let pci = plain_gpu(1).pci;
        let problems = reasons.iter().map(|&reason| Problem::new(reason, "a cause").on(pci.address)).collect();
        Survey { present: vec![pci], gpus, problems, ..Survey::default() }
    }

    fn inputs() -> Inputs {
        let mut inputs = Inputs::new("boot", HealthLog::default(), Some(Policy::default()));
        inputs.set_cluster(Cluster::default());
        inputs
    }

    #[test]
    fn a_notice_about_a_gpu_does_not_count_it_as_broken() {
        let mut inputs = inputs();
        inputs.set_survey(Vendor::Nvidia, survey_with(&[Reason::DeviceNodeNotCreated], Vec::new()));
        assert!(!inputs.inventory().nothing_works);
        inputs.set_survey(Vendor::Nvidia, survey_with(&[Reason::KernelDriverMissing], Vec::new()));
        assert!(inputs.inventory().nothing_works);
    }

    #[test]
    fn a_silent_gpu_is_explained_by_its_fault_and_not_by_a_notice() {
        let mut inputs = inputs();
        inputs.set_survey(Vendor::Nvidia, survey_with(&[], vec![plain_gpu(1)]));
        let reasons = [Reason::DeviceNodeNotCreated, Reason::GpuUnresponsive];
        inputs.set_survey(Vendor::Nvidia, survey_with(&reasons, Vec::new()));
        let inventory = inputs.inventory();
        assert_eq!(inventory.devices[0].sickness().map(|problem| problem.reason), Some(Reason::GpuUnresponsive));
    }
}
