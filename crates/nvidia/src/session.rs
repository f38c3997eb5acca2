//! Which worker has which GPUs open.
//!
//! One worker serves the node's GPUs and keeps them open. A GPU that is set aside is hidden from it, so that it can be
//! reset. Such a GPU is visited instead, by a worker that ends as soon as it has answered.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use gpudra_host::Host;
use gpudra_model::{PciAddress, SignalSink, lock};

use crate::{
    installation::{Installation, kernel_module_version},
    nodes,
    nvml::{NvmlError, Result},
    worker::{Briefing, GpuFacts, Inspect, Worker},
};

/// A worker that is replaced goes on this long, to deliver the XIDs that came before its successor listened.
const HANDOVER: Duration = Duration::from_millis(500);
/// How long a visit waits for NVML's init. A slower worker is kept, and the next visit uses it.
const VISIT_PATIENCE: Duration = Duration::from_secs(10);
/// After a visit, a GPU is left alone this many times as long as the visit took, so that a reset finds it free.
const REST_FACTOR: u32 = 10;

/// What a worker is started for. NVML counts GPUs once and keeps them open, so any change takes a new one.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Scope {
    pub(crate) driver: Installation,
    kernel_module: Option<String>,
    /// Every GPU that has NVIDIA's kernel driver, wanted or not.
    all: Vec<PciAddress>,
    hidden_nodes: Vec<PathBuf>,
}

pub(crate) struct Session {
    pub(crate) scope: Scope,
    pub(crate) worker: Worker,
    pub(crate) started: Instant,
}

pub(crate) struct Sessions {
    host: Host,
    signals: SignalSink,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    main: Option<Arc<Session>>,
    /// Visitors that are stuck in the driver. Killing one would only leave room for another to get stuck.
    stuck_visitors: BTreeMap<PciAddress, Arc<Session>>,
    /// What the last visit found, and until when that stands.
    visits: BTreeMap<PciAddress, (Result<GpuFacts>, Instant)>,
    /// The last facts of each GPU, which outlast the worker that read them.
    known: BTreeMap<PciAddress, GpuFacts>,
}

impl Scope {
    /// A scope in which NVML opens only those of `all` that are `open`.
    pub(crate) fn new(host: &Host, driver: Installation, all: Vec<PciAddress>, open: &BTreeSet<PciAddress>) -> Self {
        let hidden_nodes =
            all.iter().filter(|gpu| !open.contains(gpu)).filter_map(|&gpu| own_node(host, gpu)).collect();
        Self { driver, kernel_module: kernel_module_version(host), all, hidden_nodes }
    }

    pub(crate) fn open_gpus(&self) -> usize {
        self.all.len() - self.hidden_nodes.len()
    }

    fn is_same_machine(&self, other: &Self) -> bool {
        (&self.driver, &self.kernel_module, &self.all) == (&other.driver, &other.kernel_module, &other.all)
    }
}

/// The node by which NVML opens a GPU, in this process's own `/dev`. One that NVML has not made yet cannot be hidden.
pub(crate) fn own_node(host: &Host, gpu: PciAddress) -> Option<PathBuf> {
    let node = PathBuf::from(format!("/dev/nvidia{}", nodes::minor_of(host, gpu)?));
    node.exists().then_some(node)
}

impl Sessions {
    pub(crate) fn new(host: Host, signals: SignalSink) -> Self {
        Self { host, signals, state: Mutex::default() }
    }

    /// The one that the last survey used.
    pub(crate) fn main(&self) -> Option<Arc<Session>> {
        lock(&self.state).main.clone()
    }

    /// Keeps the main worker if it still fits, and starts another otherwise.
    pub(crate) fn main_for(&self, scope: Scope) -> Result<Arc<Session>> {
        let old = self.main();
        if let Some(old) = old.as_ref().filter(|old| old.scope == scope && !old.worker.is_spent()) {
            return Ok(Arc::clone(old));
        }
        if !old.is_some_and(|old| old.scope.is_same_machine(&scope)) {
            self.end_all();
        }
        let session = self.start(scope)?;
        lock(&self.state).main = Some(Arc::clone(&session));
        Ok(session)
    }

    /// Ends every worker, and forgets what they have read.
    pub(crate) fn end_all(&self) {
        *lock(&self.state) = State::default();
    }

    /// Ends a worker that is no longer the main one, once its successor watches for XIDs.
    pub(crate) fn dismiss(&self, old: Arc<Session>) {
        if self.main().is_some_and(|main| !Arc::ptr_eq(&main, &old)) {
            // If no thread can be had, the worker ends at once.
            let _ = thread::Builder::new().spawn(move || {
                thread::sleep(HANDOVER);
                drop(old);
            });
        }
    }

    pub(crate) fn remember(&self, gpu: PciAddress, facts: &GpuFacts) {
        lock(&self.state).known.insert(gpu, facts.clone());
    }

    /// The facts of a GPU that is to stay aside. `None` if the main worker should take it, because its health has
    /// changed: it may be offered again at once, and then somebody must be watching for its XIDs.
    pub(crate) fn look_at(&self, gpu: PciAddress) -> Option<Result<GpuFacts>> {
        let recent = lock(&self.state).visits.get(&gpu).filter(|(_, until)| Instant::now() < *until).cloned();
        if let Some((facts, _)) = recent {
            return Some(facts);
        }
        let began = Instant::now();
        let facts = self.visit(gpu, |session| session.worker.ask(Inspect { gpu })).and_then(|answer| answer);
        let mut state = lock(&self.state);
        if facts.as_ref().is_ok_and(|facts| state.known.get(&gpu).is_none_or(|known| known.health != facts.health)) {
            state.visits.remove(&gpu);
            return None;
        }
        state.visits.insert(gpu, (facts.clone(), Instant::now() + began.elapsed() * REST_FACTOR));
        Some(facts)
    }

    /// Runs `work` with a worker that has the GPU open, which is the main one unless the GPU is set aside.
    pub(crate) fn with_gpu<T>(&self, gpu: PciAddress, work: impl FnOnce(&Session) -> T) -> Result<T> {
        let main = self.main().ok_or(NvmlError::NOT_INITIALIZED)?;
        if !own_node(&self.host, gpu).is_some_and(|node| main.scope.hidden_nodes.contains(&node)) {
            return Ok(work(&main));
        }
        let outcome = self.visit(gpu, work);
        // The work may have changed the GPU.
        lock(&self.state).visits.remove(&gpu);
        outcome
    }

    fn visit<T>(&self, gpu: PciAddress, work: impl FnOnce(&Session) -> T) -> Result<T> {
        let Scope { driver, all, .. } = self.main().ok_or(NvmlError::NOT_INITIALIZED)?.scope.clone();
        let stuck = lock(&self.state).stuck_visitors.remove(&gpu).filter(|visitor| !visitor.worker.is_spent());
        let visitor = match stuck {
            Some(visitor) => visitor,
            None => self.start(Scope::new(&self.host, driver, all, &BTreeSet::from([gpu])))?,
        };
        let has_started = visitor.worker.wait_for_init(VISIT_PATIENCE.saturating_sub(visitor.started.elapsed()));
        let outcome = if has_started { Ok(work(&visitor)) } else { Err(NvmlError::Hung(VISIT_PATIENCE.as_secs())) };
        if !has_started || visitor.worker.is_stuck() {
            lock(&self.state).stuck_visitors.insert(gpu, visitor);
        }
        outcome
    }

    fn start(&self, scope: Scope) -> Result<Arc<Session>> {
        let briefing = Briefing { hidden_nodes: scope.hidden_nodes.clone(), known: lock(&self.state).known.clone() };
        let library = scope.driver.root.local(&scope.driver.nvml);
        let worker = Worker::spawn(&library, &briefing, Arc::clone(&self.signals));
        let worker = worker.map_err(|error| NvmlError::Worker(error.to_string()))?;
        Ok(Arc::new(Session { scope, worker, started: Instant::now() }))
    }

    /// The GPUs that shut down whenever nothing has them open.
    pub(crate) fn without_persistence(&self) -> Vec<PciAddress> {
        let state = lock(&self.state);
        state.known.iter().filter(|(_, facts)| facts.is_persistent == Some(false)).map(|(&gpu, _)| gpu).collect()
    }
}
