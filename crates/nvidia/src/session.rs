//! The worker that serves the node's GPUs and keeps them open, and its replacement by another.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock},
    thread,
    time::{Duration, Instant},
};

use gpudra_host::Host;
use gpudra_model::{PciAddress, SignalSink, lock};

use crate::{
    installation::{Installation, kernel_module_version},
    nodes,
    nvml::{NvmlError, Result},
    worker::{Briefing, GpuFacts, Worker},
};

/// A worker that is replaced goes on this long, to deliver the XIDs that came before its successor listened.
const HANDOVER: Duration = Duration::from_millis(500);
/// How long a survey waits for a successor's init. After that the old worker serves it, and a later survey looks again.
const SUCCESSOR_WAIT: Duration = Duration::from_secs(3);

/// What a worker is started for. NVML counts GPUs once and keeps them open, so any change takes a new one.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Scope {
    pub(crate) driver: Installation,
    kernel_module: Option<String>,
    /// Every GPU that has NVIDIA's kernel driver, wanted or not.
    all: Vec<PciAddress>,
    /// The GPUs that the worker must not open, with their device nodes.
    hidden: BTreeMap<PciAddress, PathBuf>,
}

pub(crate) struct Session {
    pub(crate) scope: Scope,
    pub(crate) worker: Worker,
    pub(crate) started: Instant,
    first_used: OnceLock<Instant>,
}

pub(crate) struct Sessions {
    signals: SignalSink,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    main: Option<Arc<Session>>,
    /// It takes over once its init has ended, which a broken GPU can hold up for long.
    successor: Option<Arc<Session>>,
    /// The last facts of each GPU, which outlast the worker that read them.
    known: BTreeMap<PciAddress, GpuFacts>,
    /// Each change that is under way holds a clone of this.
    changes: Arc<()>,
}

impl Scope {
    pub(crate) fn new(host: &Host, driver: Installation, all: Vec<PciAddress>) -> Self {
        Self { driver, kernel_module: kernel_module_version(host), all, hidden: BTreeMap::new() }
    }

    /// The same machine, with every GPU hidden that is not `open`.
    pub(crate) fn opening(&self, host: &Host, open: &BTreeSet<PciAddress>) -> Self {
        let others = self.all.iter().filter(|gpu| !open.contains(gpu));
        Self { hidden: others.filter_map(|&gpu| Some((gpu, own_node(host, gpu)?))).collect(), ..self.clone() }
    }

    pub(crate) fn hides(&self, gpu: PciAddress) -> bool {
        self.hidden.contains_key(&gpu)
    }

    pub(crate) fn open_gpus(&self) -> usize {
        self.all.len() - self.hidden.len()
    }

    fn is_same_machine(&self, other: &Self) -> bool {
        self.driver == other.driver && self.kernel_module == other.kernel_module && self.all == other.all
    }
}

/// The node by which NVML opens a GPU, in this process's own `/dev`. One that NVML has not made yet cannot be hidden.
pub(crate) fn own_node(host: &Host, gpu: PciAddress) -> Option<PathBuf> {
    let node = PathBuf::from(format!("/dev/nvidia{}", nodes::minor_of(host, gpu)?));
    node.exists().then_some(node)
}

impl Session {
    /// The time since this was first asked, which leaves out a slow init.
    pub(crate) fn time_in_use(&self) -> Duration {
        self.first_used.get_or_init(Instant::now).elapsed()
    }
}

impl Sessions {
    pub(crate) fn new(signals: SignalSink) -> Self {
        Self { signals, state: Mutex::default() }
    }

    /// The one that the last survey used.
    pub(crate) fn main(&self) -> Option<Arc<Session>> {
        lock(&self.state).main.clone()
    }

    /// Runs a change with the main worker, which is not replaced meanwhile. A new one would see the change half made.
    pub(crate) fn change_with_main<T>(&self, change: impl FnOnce(&Session) -> T) -> Option<T> {
        let (main, _under_way) = {
            let state = lock(&self.state);
            (state.main.clone()?, Arc::clone(&state.changes))
        };
        Some(change(&main))
    }

    /// Ends every worker and forgets what they have read, if the driver or the GPUs are no longer those of `machine`.
    pub(crate) fn end_unless_on(&self, machine: &Scope) {
        if !self.main().is_some_and(|main| main.scope.is_same_machine(machine)) {
            self.end_all();
        }
    }

    pub(crate) fn end_all(&self) {
        *lock(&self.state) = State::default();
    }

    /// The worker for a survey. It may be the old one with another scope, while its successor is not ready.
    pub(crate) fn main_for(&self, scope: Scope) -> Result<Arc<Session>> {
        let Some(old) = self.main().filter(|old| !old.worker.has_ended()) else {
            let session = self.start(scope)?;
            lock(&self.state).main = Some(Arc::clone(&session));
            return Ok(session);
        };
        let successor = lock(&self.state).successor.take();
        if old.scope == scope && !old.worker.is_spent() {
            return Ok(old);
        }
        let successor = match successor.filter(|next| next.scope == scope && !next.worker.has_ended()) {
            Some(successor) => successor,
            None => self.start(scope)?,
        };
        let has_started = successor.worker.wait_for_init(SUCCESSOR_WAIT.saturating_sub(successor.started.elapsed()));

        let mut state = lock(&self.state);
        let is_changing = Arc::strong_count(&state.changes) > 1;
        if has_started && !is_changing {
            state.main = Some(Arc::clone(&successor));
            Ok(successor)
        } else {
            state.successor = Some(successor);
            Ok(old)
        }
    }

    /// Ends a worker that is no longer the main one. Call it once its successor watches for XIDs.
    pub(crate) fn dismiss(&self, old: Arc<Session>) {
        if self.main().is_some_and(|main| !Arc::ptr_eq(&main, &old)) {
            // If no thread can be had, the worker ends at once.
            let _ = thread::Builder::new().spawn(move || {
                thread::sleep(HANDOVER);
                drop(old);
            });
        }
    }

    /// Starts a worker, and leaves it to the caller.
    pub(crate) fn start(&self, scope: Scope) -> Result<Arc<Session>> {
        let briefing = Briefing { hidden_nodes: scope.hidden.values().cloned().collect(), known: self.known() };
        let library = scope.driver.root.local(&scope.driver.nvml);
        let worker = Worker::spawn(&library, &briefing, Arc::clone(&self.signals));
        let worker = worker.map_err(|error| NvmlError::Worker(error.to_string()))?;
        Ok(Arc::new(Session { scope, worker, started: Instant::now(), first_used: OnceLock::new() }))
    }

    pub(crate) fn remember(&self, gpu: PciAddress, facts: &GpuFacts) {
        lock(&self.state).known.insert(gpu, facts.clone());
    }

    pub(crate) fn known(&self) -> BTreeMap<PciAddress, GpuFacts> {
        lock(&self.state).known.clone()
    }
}
