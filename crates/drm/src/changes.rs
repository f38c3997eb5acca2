//! Keeps a look at a GPU apart from a change of that same GPU. No GPU waits for another.

use std::sync::{
    Arc, PoisonError, RwLock, TryLockError,
    atomic::{AtomicU64, Ordering},
};

use dashmap::DashMap;
use gpudra_model::{Observation, PciAddress, Problem, Reason};

#[derive(Default)]
pub(crate) struct ChangeLocks {
    /// A change holds its GPU's lock for writing, and a look holds it for reading.
    locks: DashMap<PciAddress, Arc<RwLock<()>>>,
    started: AtomicU64,
    finished: AtomicU64,
}

/// A moment, as the number of changes that had finished by then.
#[derive(Clone, Copy)]
pub(crate) struct Mark(u64);

impl ChangeLocks {
    /// Runs `change` once the looks at `gpu` that are under way have ended.
    pub(crate) fn make<T>(&self, gpu: PciAddress, change: impl FnOnce() -> T) -> T {
        let lock = self.lock_of(gpu);
        // The lock guards no data, so a panic under it has damaged nothing.
        let _changing = lock.write().unwrap_or_else(PoisonError::into_inner);
        self.started.fetch_add(1, Ordering::SeqCst);
        let outcome = change();
        self.finished.fetch_add(1, Ordering::SeqCst);
        outcome
    }

    /// Runs `look`, unless `gpu` is being changed. Its files would then show half of the change, or block the reader.
    pub(crate) fn look(&self, gpu: PciAddress, look: impl FnOnce() -> Observation) -> Observation {
        let lock = self.lock_of(gpu);
        let _looking = match lock.try_read() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                let cause = "its kernel driver has not finished a change of its layout";
                return Observation::Unknown(Problem::new(Reason::ChangeUnfinished, cause).on(gpu));
            }
        };
        look()
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark(self.finished.load(Ordering::SeqCst))
    }

    /// Whether a change of any GPU has been under way at some time since `mark`.
    pub(crate) fn any_since(&self, mark: Mark) -> bool {
        self.started.load(Ordering::SeqCst) != mark.0
    }

    /// The lock is cloned out of the table, so that nobody waits for it while holding a part of the table.
    fn lock_of(&self, gpu: PciAddress) -> Arc<RwLock<()>> {
        Arc::clone(&self.locks.entry(gpu).or_default())
    }
}
