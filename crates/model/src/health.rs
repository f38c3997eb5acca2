//! Which GPUs are sick. The log holds what was seen in this boot, and the policy says what that means.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Gpu, PciAddress, Problem, Reading, Reason, Signal, Survey, Vendor, Version, policy::HealthPolicy, xid};

/// From this version on, NVIDIA's driver says whether a GPU needs a recovery.
const TELLS_RECOVERY_ACTION: Version = Version::new(570, 0, 0);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthLog {
    boot_id: String,
    gpus: BTreeMap<PciAddress, Record>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// As last described, so that a GPU which no longer answers can be tainted rather than dropped.
    known: Option<Gpu>,
    removed: bool,
    faults: BTreeSet<(Reason, String)>,
    counters: BTreeMap<String, Counter>,
    xids: BTreeSet<u32>,
    wedged: bool,
    /// The GPU has shown damage since those events. When it stops showing any, it has been reset and they are over.
    damage_seen: bool,
    last_uncordon: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Counter {
    forgiven: u64,
    now: u64,
}

impl HealthLog {
    /// A reboot ends every fault that the hardware does not show again.
    pub fn for_boot(self, boot_id: &str) -> Self {
        if self.boot_id == boot_id { self } else { Self { boot_id: boot_id.into(), gpus: BTreeMap::new() } }
    }

    pub(crate) fn observe(&mut self, vendor: Vendor, survey: &Survey) {
        for gpu in &survey.gpus {
            let address = gpu.pci.address;
            let readings = survey.readings.iter().filter(|(source, _)| *source == address);
            self.gpus.entry(address).or_default().observe(gpu, readings.map(|(_, reading)| reading));
        }
        for (address, record) in &mut self.gpus {
            let is_theirs = record.known.as_ref().is_some_and(|gpu| gpu.pci.vendor == vendor);
            if !is_theirs || survey.gpus.iter().any(|gpu| gpu.pci.address == *address) {
                continue;
            }
            let present = survey.present.iter().find(|pci| pci.address == *address);
            record.removed = present.is_none();
            // Whatever brings it back from here starts the GPU afresh.
            let needs_reset =
                |problem: &Problem| problem.gpu == Some(*address) && problem.reason == Reason::ResetRequired;
            record.damage_seen |=
                present.is_none_or(|pci| pci.driver.is_none()) || survey.problems.iter().any(needs_reset);
            if present.is_some() && survey.problems.iter().all(|problem| problem.gpu != Some(*address)) {
                record.known = None; // ignored, released, or given to a virtual machine
            }
        }
    }

    pub(crate) fn signal(&mut self, gpu: PciAddress, signal: Signal, policy: &HealthPolicy) {
        match signal {
            Signal::Xid(xid) if xid::is_fatal(xid) || policy.condemns(xid) => {
                self.gpus.entry(gpu).or_default().xids.insert(xid);
            }
            Signal::Xid(_) => {}
            Signal::Wedged => self.gpus.entry(gpu).or_default().wedged = true,
            Signal::Bound => self.gpus.get_mut(&gpu).into_iter().for_each(Record::end_events),
        }
    }

    /// Forgives what has happened so far, once for each `token`. A fault that the GPU still shows stays.
    pub(crate) fn uncordon(&mut self, gpu: PciAddress, token: &str) {
        let record = self.gpus.entry(gpu).or_default();
        if record.last_uncordon.replace(token.into()).as_deref() != Some(token) {
            record.end_events();
            record.counters.values_mut().for_each(|counter| counter.forgiven = counter.now);
            record.known.take_if(|_| record.removed);
        }
    }

    /// Every GPU seen in this boot and not put to another use since, whether or not it still answers.
    pub(crate) fn known(&self) -> impl Iterator<Item = &Gpu> {
        self.gpus.values().filter_map(|record| record.known.as_ref())
    }

    pub(crate) fn verdict(&self, gpu: PciAddress, policy: &HealthPolicy) -> Vec<Problem> {
        let Some(record) = self.gpus.get(&gpu) else { return Vec::new() };
        if record.removed {
            return vec![Problem::new(Reason::GpuRemoved, "it has left the PCI bus").on(gpu)];
        }
        let is_cleared = |xid| policy.defers_to_driver(xid) && record.driver_sees_no_need_for_recovery();
        let xids = record.xids.iter().filter(|&&xid| policy.condemns(xid) && !is_cleared(xid));
        let xids = xids.map(|xid| Problem::new(Reason::FatalXid, record.about_xid(*xid)));
        let risen = record.counters.iter().filter(|(_, counter)| counter.now > counter.forgiven);
        let errors = risen.map(|(block, _)| {
            Problem::new(Reason::UncorrectedMemoryError, format!("it has uncorrected errors in {block}"))
        });
        let wedged = record.wedged.then(|| Problem::new(Reason::GpuWedged, "its kernel driver declared it wedged"));
        // Where an XID explains the call for a reset, the policy on that XID decides.
        let shown =
            record.faults.iter().filter(|(reason, _)| *reason != Reason::ResetRequired || record.xids.is_empty());
        let shown = shown.map(|(reason, cause)| Problem::new(*reason, cause));
        let all = xids.chain(errors).chain(wedged).chain(shown);
        all.filter(|problem| !policy.ignores(problem.reason)).map(|problem| problem.on(gpu)).collect()
    }
}

impl Record {
    fn observe<'a>(&mut self, gpu: &Gpu, readings: impl Iterator<Item = &'a Reading>) {
        if self
            .known
            .as_ref()
            .is_some_and(|known| known.driver_version.zip(gpu.driver_version).is_some_and(|(a, b)| a != b))
        {
            self.end_events();
        }
        (self.known, self.removed) = (Some(gpu.clone()), false);
        self.faults.clear();
        for reading in readings {
            match reading {
                &Reading::Fault(reason, cause) => drop(self.faults.insert((reason, cause.into()))),
                &Reading::ErrorsSinceReset(count) => self.count("its memory", count, 0),
                Reading::ErrorTotal { block, count } => self.count(&format!("its {block} block"), *count, *count),
            }
        }
        let damaged =
            self.faults.iter().any(|(reason, _)| !matches!(reason, Reason::FabricNotReady | Reason::DeviceNodeMissing))
                || self.counters.values().any(|counter| counter.now > counter.forgiven);
        if self.damage_seen && !damaged {
            self.end_events();
        }
        self.damage_seen = damaged;
    }

    /// The driver's call for a recovery is not shown beside an XID, so what it asks for is said here.
    fn about_xid(&self, xid: u32) -> String {
        match self.faults.iter().find(|(reason, _)| *reason == Reason::ResetRequired) {
            Some((_, request)) => format!("it reported XID {xid}, and {request}"),
            None => format!("it reported XID {xid}"),
        }
    }

    fn driver_sees_no_need_for_recovery(&self) -> bool {
        let can_tell = self.known.as_ref().is_some_and(|gpu| gpu.driver_version >= Some(TELLS_RECOVERY_ACTION));
        can_tell && self.faults.iter().all(|(reason, _)| *reason != Reason::ResetRequired)
    }

    /// A counter that cannot be read keeps its last value.
    fn count(&mut self, block: &str, now: u64, forgiven_at_first: u64) {
        let counter = self.counters.entry(block.into()).or_insert(Counter { forgiven: forgiven_at_first, now });
        *counter = Counter { forgiven: counter.forgiven.min(now), now };
    }

    fn end_events(&mut self) {
        self.xids.clear();
        (self.wedged, self.damage_seen) = (false, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Policy, fixtures::plain_gpu};

    const RESET: Reading = Reading::Fault(Reason::ResetRequired, "it asks for a reset");

    struct Bench(HealthLog, HealthPolicy, Version);

    impl Bench {
        fn new(policy: &str) -> Self {
            Self::on_driver(535, policy)
        }

        fn on_driver(branch: u32, policy: &str) -> Self {
            let policy = Policy::parse(policy.as_bytes()).unwrap().health;
            let mut bench = Self(HealthLog::default(), policy, Version::new(branch, 0, 0));
            bench.read([]);
            bench
        }

        fn read<const N: usize>(&mut self, readings: [Reading; N]) -> Vec<Reason> {
            let gpu = Gpu { driver_version: Some(self.2), ..plain_gpu(1) };
            let (address, readings) = (gpu.pci.address, readings.map(|reading| (gpu.pci.address, reading)).into());
            self.0.observe(Vendor::Nvidia, &Survey { gpus: vec![gpu], readings, ..Survey::default() });
            self.0.verdict(address, &self.1).iter().map(|problem| problem.reason).collect()
        }

        fn xid(&mut self, xid: u32) -> Vec<Reason> {
            self.0.signal(plain_gpu(1).pci.address, Signal::Xid(xid), &self.1);
            self.read([])
        }

        fn uncordon(&mut self, token: &str) {
            self.0.uncordon(plain_gpu(1).pci.address, token);
        }
    }

    #[test]
    fn r27_an_applications_fault_condemns_nothing_unless_the_policy_says_so() {
        for xid in [13, 31, 43, 45, 63, 68, 92, 94, 9000] {
            assert_eq!(Bench::new("").xid(xid), [], "{xid}");
        }
        assert_eq!(Bench::new("").xid(109), [Reason::FatalXid]);
        assert_eq!(Bench::new("health: {fatalXids: [94]}").xid(94), [Reason::FatalXid]);
        let mut lenient = Bench::new("health: {ignoreXids: [109], ignore: [UncorrectedMemoryError]}");
        lenient.xid(109);
        assert_eq!(lenient.read([RESET, Reading::ErrorsSinceReset(1)]), []);
    }

    #[test]
    fn an_xid_that_may_be_harmless_condemns_only_a_gpu_whose_driver_asks_for_a_recovery() {
        for xid in [109, 144, 147, 150] {
            let mut bench = Bench::on_driver(580, "");
            assert_eq!(bench.xid(xid), [], "{xid}");
            assert_eq!(bench.read([RESET]), [Reason::FatalXid], "{xid}");
            assert_eq!(bench.read([]), [], "{xid}");
            assert_eq!(Bench::on_driver(550, "").xid(xid), [Reason::FatalXid], "this driver cannot tell");
        }
        let mut lenient = Bench::on_driver(580, "health: {ignore: [UncorrectedMemoryError]}");
        lenient.xid(109);
        assert_eq!(lenient.read([Reading::ErrorsSinceReset(1)]), [], "other damage does not revive it");
        assert_eq!(Bench::on_driver(580, "").xid(119), [Reason::FatalXid]);
        assert_eq!(Bench::on_driver(580, "health: {fatalXids: [147]}").xid(147), [Reason::FatalXid]);
    }

    #[test]
    fn an_xid_outlasts_a_harmless_one_and_ends_with_a_visible_reset() {
        let mut bench = Bench::new("");
        bench.xid(119);
        assert_eq!(bench.xid(13), [Reason::FatalXid]);
        assert_eq!(bench.read([RESET]), [Reason::FatalXid]);
        assert_eq!(bench.read([]), []);
    }

    #[test]
    fn one_uncordon_forgives_only_what_came_before_it() {
        let mut bench = Bench::new("");
        bench.xid(74);
        bench.uncordon("first");
        assert_eq!(bench.read([]), []);
        bench.xid(74);
        bench.uncordon("first");
        assert_eq!(bench.read([]), [Reason::FatalXid]);
    }

    #[test]
    fn an_error_total_is_a_fault_only_once_it_rises() {
        let (mut bench, total) = (Bench::new(""), |count| [Reading::ErrorTotal { block: "umc".into(), count }]);
        assert_eq!(bench.read(total(2)), []);
        assert_eq!(bench.read(total(3)), [Reason::UncorrectedMemoryError]);
        assert_eq!(bench.read([]), [Reason::UncorrectedMemoryError], "unreadable during a reset");
        bench.uncordon("first");
        assert_eq!(bench.read(total(3)), []);
        assert_eq!(bench.read(total(0)), []);
        assert_eq!(bench.read(total(1)), [Reason::UncorrectedMemoryError]);
    }
}
