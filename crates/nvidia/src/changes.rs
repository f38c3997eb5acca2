//! Which GPUs gpudra is changing. A look at such a GPU sees half a change, or waits behind it, and proves nothing.
//!
//! The table outlasts every worker, because a change may still take effect in one that has been replaced.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use dashmap::DashMap;
use gpudra_model::PciAddress;

#[derive(Clone, Default)]
pub(crate) struct ChangeTracker(Arc<DashMap<PciAddress, History>>);

#[derive(Clone, Copy, Default)]
struct History {
    ended: u64,
    last_took: Duration,
    under_way_since: Option<Instant>,
}

/// Its GPU is being changed until this is dropped.
pub(crate) struct ChangeUnderWay {
    changes: ChangeTracker,
    gpu: PciAddress,
    began: Instant,
}

/// How many changes to a GPU had ended when a look at it began.
#[derive(Clone, Copy)]
pub(crate) struct Mark(u64);

/// What a change has to do with a look at the same GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interference {
    None,
    /// A change that had taken this long ended during the look.
    Ended(Duration),
    /// A change has been under way for this long.
    UnderWay(Duration),
}

impl ChangeTracker {
    /// `None` while an earlier change to this GPU has not ended.
    pub(crate) fn begin(&self, gpu: PciAddress) -> Option<ChangeUnderWay> {
        self.begin_at(gpu, Instant::now())
    }

    pub(crate) fn begin_at(&self, gpu: PciAddress, began: Instant) -> Option<ChangeUnderWay> {
        let mut history = self.0.entry(gpu).or_default();
        if history.under_way_since.is_some() {
            return None;
        }
        history.under_way_since = Some(began);
        Some(ChangeUnderWay { changes: self.clone(), gpu, began })
    }

    /// Call it before a look, and [`ChangeTracker::since`] after.
    pub(crate) fn mark(&self, gpu: PciAddress) -> Mark {
        Mark(self.history(gpu).ended)
    }

    pub(crate) fn since(&self, gpu: PciAddress, mark: Mark) -> Interference {
        let history = self.history(gpu);
        match history.under_way_since {
            Some(began) => Interference::UnderWay(began.elapsed()),
            None if history.ended != mark.0 => Interference::Ended(history.last_took),
            None => Interference::None,
        }
    }

    /// A GPU whose change has been under way for at least `age`.
    pub(crate) fn any_older_than(&self, age: Duration) -> Option<PciAddress> {
        let is_old = |history: &History| history.under_way_since.is_some_and(|began| began.elapsed() >= age);
        self.0.iter().find(|entry| is_old(entry.value())).map(|entry| *entry.key())
    }

    fn history(&self, gpu: PciAddress) -> History {
        self.0.get(&gpu).map(|history| *history).unwrap_or_default()
    }
}

impl ChangeUnderWay {
    pub(crate) fn age(&self) -> Duration {
        self.began.elapsed()
    }
}

impl Drop for ChangeUnderWay {
    fn drop(&mut self) {
        let mut history = self.changes.0.entry(self.gpu).or_default();
        history.ended += 1;
        history.last_took = self.age();
        history.under_way_since = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_overlaps_only_the_changes_of_its_own_gpu_and_its_own_time() {
        let gpu = "0000:1a:00.0".parse().unwrap();
        let neighbour = "0000:1b:00.0".parse().unwrap();
        let changes = ChangeTracker::default();
        let before = changes.mark(gpu);

        let change = changes.begin(gpu);
        assert!(matches!(changes.since(gpu, before), Interference::UnderWay(_)));
        assert_eq!(changes.since(neighbour, changes.mark(neighbour)), Interference::None);

        drop(change);
        assert!(matches!(changes.since(gpu, before), Interference::Ended(_)));
        assert_eq!(changes.since(gpu, changes.mark(gpu)), Interference::None);
    }
}
