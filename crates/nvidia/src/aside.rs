//! GPUs that get only brief looks, so that they can be reset.
//!
//! The main worker does not open such a GPU. It is visited instead, by a worker that ends as soon as it has answered.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use dashmap::{DashMap, DashSet};
use gpudra_model::{PciAddress, Problem, Reason, cause_chain};

use crate::{
    session::{Session, own_node},
    verdict::Verdict,
    worker::{CallError, GpuFacts},
    workers::Workers,
};

/// How long a visit waits for NVML's init. Persistence mode makes that quick.
const INIT_WAIT: Duration = Duration::from_secs(5);
/// After a visit, a GPU is left alone this many times as long as the visit took, so that a reset finds it free.
const REST_FACTOR: u32 = 10;

#[derive(Default)]
pub(crate) struct Aside {
    gpus: DashMap<PciAddress, LastVisit>,
    /// Visitors that are stuck in the driver. Killing one would only leave room for another to get stuck.
    stuck: DashMap<PciAddress, Arc<Session>>,
    /// GPUs whose health has changed. Each may be offered again, so a main worker must first be watching for its XIDs.
    returning: DashSet<PciAddress>,
}

struct LastVisit {
    verdict: Verdict,
    /// When the next visit is due. `None` puts it before all others.
    next: Option<Instant>,
}

impl Aside {
    /// Sets aside those of `wanted` that can be, and gives what was last found of each.
    ///
    /// It visits one GPU at most, so that many sick ones cannot hold up the survey of the others.
    pub(crate) fn survey(&self, workers: &Workers, wanted: &BTreeSet<PciAddress>) -> BTreeMap<PciAddress, Verdict> {
        let is_back = |gpu| workers.main().is_some_and(|main| !main.scope.lacks(gpu));
        self.returning.retain(|&gpu| wanted.contains(&gpu) && !is_back(gpu));
        let staying = wanted.iter().copied().filter(|gpu| !self.returning.contains(gpu));
        let aside: BTreeSet<_> = staying.filter(|&gpu| can_be_aside(workers, gpu)).collect();
        self.gpus.retain(|gpu, _| aside.contains(gpu));
        self.stuck.retain(|gpu, visitor| aside.contains(gpu) && visitor.worker.is_stuck());
        let now = Instant::now();
        for &gpu in &aside {
            if let Some(facts) = workers.last_facts(gpu, GpuFacts::clone) {
                self.gpus.entry(gpu).or_insert(LastVisit { verdict: Verdict::Answered(facts.into()), next: Some(now) });
            }
        }

        let turns = self.gpus.iter().map(|last| (last.next, *last.key()));
        let most_overdue = turns.filter(|(next, _)| *next <= Some(now)).min();
        if let Some((_, gpu)) = most_overdue {
            self.look_at(workers, gpu);
        }
        self.gpus.iter().map(|last| (*last.key(), last.verdict.clone())).collect()
    }

    /// Forgets when the GPU was last visited, so that the next survey looks at it first.
    pub(crate) fn note_change(&self, gpu: PciAddress) {
        if let Some(mut last) = self.gpus.get_mut(&gpu) {
            last.next = None;
        }
    }

    fn look_at(&self, workers: &Workers, gpu: PciAddress) {
        let health_before = workers.last_facts(gpu, |facts| facts.health.clone());
        let began = Instant::now();
        let verdict = match self.visit(workers, gpu, |visitor| workers.look_at(visitor, gpu)) {
            Ok(Ok(verdict)) => verdict,
            Ok(Err(error)) => {
                Verdict::Unknown(Problem::new(Reason::NvmlFailed, format!("NVML: {}", cause_chain(&error))))
            }
            // The visitor opens no other GPU, so an init that hangs is this one's fault.
            Err(error) => Verdict::of_error(&error),
        };

        if verdict.facts().is_some_and(|facts| Some(&facts.health) != health_before.as_ref()) {
            self.gpus.remove(&gpu);
            self.returning.insert(gpu);
        } else {
            let next = Instant::now() + began.elapsed() * REST_FACTOR;
            self.gpus.insert(gpu, LastVisit { verdict, next: Some(next) });
        }
    }

    /// Runs `work` with a worker that opens only this GPU.
    pub(crate) fn visit<T>(
        &self,
        workers: &Workers,
        gpu: PciAddress,
        work: impl FnOnce(&Session) -> T,
    ) -> Result<T, CallError> {
        let visitor = match self.stuck.remove(&gpu) {
            Some((_, visitor)) if !visitor.worker.needs_replacing() => visitor,
            _ => workers.start_visitor(gpu)?,
        };
        let has_started = visitor.wait_for_init(INIT_WAIT);
        let outcome = if has_started { Ok(work(&visitor)) } else { Err(CallError::Hung(INIT_WAIT)) };
        if visitor.worker.is_stuck() {
            self.stuck.insert(gpu, visitor);
        }
        outcome
    }
}

/// Without persistence mode, a GPU that nobody has open shuts down and forgets its errors. It would look cured.
fn can_be_aside(workers: &Workers, gpu: PciAddress) -> bool {
    let is_persistent = workers.last_facts(gpu, |facts| facts.is_persistent).flatten() == Some(true);
    is_persistent && own_node(&workers.host, gpu).is_some()
}
