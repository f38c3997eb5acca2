//! GPUs that are set aside, so that they can be reset.
//!
//! The main worker does not open such a GPU. It is visited instead, by a worker that ends as soon as it has answered.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use gpudra_host::Host;
use gpudra_model::{PciAddress, lock};

use crate::{
    nvml::{NvmlError, Result},
    session::{Scope, Session, Sessions, own_node},
    worker::{GpuFacts, Inspect},
};

/// How long a visit waits for NVML's init. Persistence mode makes that quick.
const INIT_WAIT: Duration = Duration::from_secs(5);
/// After a visit, a GPU is left alone this many times as long as the visit took, so that a reset finds it free.
const REST_FACTOR: u32 = 10;

#[derive(Default)]
pub(crate) struct Aside(Mutex<State>);

#[derive(Default)]
struct State {
    requested: BTreeSet<PciAddress>,
    gpus: BTreeMap<PciAddress, LastVisit>,
    /// Visitors that are stuck in the driver. Killing one would only leave room for another to get stuck.
    stuck: BTreeMap<PciAddress, Arc<Session>>,
}

struct LastVisit {
    found: Result<GpuFacts>,
    /// `None` puts it before all others.
    next: Option<Instant>,
}

impl Aside {
    pub(crate) fn request(&self, gpus: BTreeSet<PciAddress>) {
        lock(&self.0).requested = gpus;
    }

    /// Those of the `wanted` GPUs that are aside for this survey, each with what was last read of it.
    ///
    /// It visits one GPU at most, so that many sick ones cannot hold up the survey of the others.
    pub(crate) fn survey(
        &self,
        host: &Host,
        sessions: &Sessions,
        machine: &Scope,
        wanted: &BTreeSet<PciAddress>,
    ) -> BTreeMap<PciAddress, Result<GpuFacts>> {
        let known = sessions.known();
        // Without persistence mode, a GPU that nobody has open shuts down and forgets its errors. It would look cured.
        let can_be_aside = |gpu: &PciAddress| {
            let is_persistent = known.get(gpu).is_some_and(|facts| facts.is_persistent == Some(true));
            is_persistent && wanted.contains(gpu) && own_node(host, *gpu).is_some()
        };
        let due = {
            let state = &mut *lock(&self.0);
            let aside: BTreeSet<_> = state.requested.iter().copied().filter(can_be_aside).collect();
            state.gpus.retain(|gpu, _| aside.contains(gpu));
            state.stuck.retain(|gpu, visitor| aside.contains(gpu) && visitor.worker.is_stuck());
            let now = Instant::now();
            for (&gpu, facts) in known.iter().filter(|(gpu, _)| aside.contains(gpu)) {
                state.gpus.entry(gpu).or_insert_with(|| LastVisit { found: Ok(facts.clone()), next: Some(now) });
            }
            state
                .gpus
                .iter()
                .filter(|(_, last)| last.next <= Some(now))
                .min_by_key(|(_, last)| last.next)
                .map(|(&gpu, _)| gpu)
        };

        if let Some(gpu) = due {
            let began = Instant::now();
            let found =
                self.visit(host, sessions, machine, gpu, |visitor| visitor.worker.ask(Inspect { gpu })).flatten();
            let has_changed =
                found.as_ref().is_ok_and(|facts| known.get(&gpu).is_none_or(|before| before.health != facts.health));
            let mut state = lock(&self.0);
            if has_changed {
                // It may be offered again at once, and by then the main worker must be watching for its XIDs.
                state.gpus.remove(&gpu);
            } else {
                state.gpus.insert(gpu, LastVisit { found, next: Some(Instant::now() + began.elapsed() * REST_FACTOR) });
            }
        }
        lock(&self.0).gpus.iter().map(|(&gpu, last)| (gpu, last.found.clone())).collect()
    }

    /// Runs `change` with a visitor, and has the next survey look at the result.
    pub(crate) fn change<T>(
        &self,
        host: &Host,
        sessions: &Sessions,
        machine: &Scope,
        gpu: PciAddress,
        change: impl FnOnce(&Session) -> T,
    ) -> Result<T> {
        let outcome = self.visit(host, sessions, machine, gpu, change);
        if let Some(last) = lock(&self.0).gpus.get_mut(&gpu) {
            last.next = None;
        }
        outcome
    }

    /// Ends the visitors that are stuck.
    pub(crate) fn end_all(&self) {
        lock(&self.0).stuck.clear();
    }

    fn visit<T>(
        &self,
        host: &Host,
        sessions: &Sessions,
        machine: &Scope,
        gpu: PciAddress,
        work: impl FnOnce(&Session) -> T,
    ) -> Result<T> {
        let stuck = lock(&self.0).stuck.remove(&gpu).filter(|visitor| !visitor.worker.is_spent());
        let visitor = match stuck {
            Some(visitor) => visitor,
            None => sessions.start(machine.opening(host, &BTreeSet::from([gpu])))?,
        };
        let has_started = visitor.worker.wait_for_init(INIT_WAIT.saturating_sub(visitor.started.elapsed()));
        let outcome = if has_started { Ok(work(&visitor)) } else { Err(NvmlError::Hung(INIT_WAIT.as_secs())) };
        if visitor.worker.is_stuck() {
            lock(&self.0).stuck.insert(gpu, visitor);
        }
        outcome
    }
}
