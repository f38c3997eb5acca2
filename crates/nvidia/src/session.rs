//! One worker, with the GPUs that it was started for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::OnceLock,
    time::{Duration, Instant},
};

use gpudra_host::Host;
use gpudra_model::PciAddress;

use crate::{
    nodes,
    worker::{CallError, DescribeSystem, GpuFacts, Inspect, Worker},
};

/// Which GPUs a worker opens. NVML opens them all at its start and keeps them open, so any change takes a new worker.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Scope {
    /// The GPUs that had NVIDIA's kernel driver when the worker started. It is empty where the PCI bus is hidden.
    all: BTreeSet<PciAddress>,
    /// Those that the worker must not open, with their device nodes.
    hidden: BTreeMap<PciAddress, PathBuf>,
}

impl Scope {
    /// Hides each of `all` that is not in `open`, as far as that can be done.
    pub(crate) fn new(host: &Host, all: BTreeSet<PciAddress>, open: &BTreeSet<PciAddress>) -> Self {
        let hidden = all.difference(open).filter_map(|&gpu| Some((gpu, own_node(host, gpu)?))).collect();
        Self { all, hidden }
    }

    /// Whether the worker cannot be asked about this GPU, because it is hidden or has got its driver since.
    pub(crate) fn lacks(&self, gpu: PciAddress) -> bool {
        let is_newcomer = !self.all.is_empty() && !self.all.contains(&gpu);
        is_newcomer || self.hidden.contains_key(&gpu)
    }

    pub(crate) fn has_same_gpus(&self, all: &BTreeSet<PciAddress>) -> bool {
        self.all == *all
    }

    pub(crate) fn hidden_nodes(&self) -> Vec<PathBuf> {
        self.hidden.values().cloned().collect()
    }

    pub(crate) fn open_gpus(&self) -> usize {
        self.all.len() - self.hidden.len()
    }
}

/// The node by which NVML opens a GPU, in this process's own `/dev`. One that NVML has not made yet cannot be hidden.
pub(crate) fn own_node(host: &Host, gpu: PciAddress) -> Option<PathBuf> {
    let node = PathBuf::from(format!("/dev/nvidia{}", nodes::minor_of(host, gpu)?));
    node.exists().then_some(node)
}

pub(crate) struct Session {
    pub(crate) scope: Scope,
    pub(crate) worker: Worker,
    started: Instant,
    first_used: OnceLock<Instant>,
}

impl Session {
    pub(crate) fn new(scope: Scope, worker: Worker) -> Self {
        Self { scope, worker, started: Instant::now(), first_used: OnceLock::new() }
    }

    pub(crate) fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// The time since this was first asked, which leaves out a slow init.
    pub(crate) fn time_in_use(&self) -> Duration {
        self.first_used.get_or_init(Instant::now).elapsed()
    }

    /// Waits for NVML's init until the worker is `limit` old. False if the init is still under way then.
    pub(crate) fn wait_for_init(&self, limit: Duration) -> bool {
        self.worker.wait_for_init(limit.saturating_sub(self.age()))
    }

    /// Asks all of `gpus` at once. The outer error says that the worker or its library does not answer at all.
    pub(crate) fn inspect(&self, gpus: &[PciAddress]) -> Result<Inspections, CallError> {
        let mut inspections = self.ask_each(gpus);
        let is_silent = |gpu: &PciAddress| matches!(inspections.get(gpu), Some(Err(CallError::Hung(_))));
        let silent: Vec<_> = gpus.iter().copied().filter(is_silent).collect();
        if !silent.is_empty() {
            // The whole process may have stood still. A GPU is blamed only if it stays silent while the library answers.
            self.worker.ask(DescribeSystem {})?;
            inspections.extend(self.ask_each(&silent));
        }
        Ok(inspections)
    }

    fn ask_each(&self, gpus: &[PciAddress]) -> Inspections {
        let outcomes = self.worker.ask_all(gpus.iter().map(|&gpu| Inspect { gpu }));
        gpus.iter().copied().zip(outcomes).collect()
    }
}

pub(crate) type Inspections = BTreeMap<PciAddress, Result<GpuFacts, CallError>>;
