//! Which cuts fit together on a GPU, and the order in which to try them.

use crate::{Counters, Cut, Gpu};

impl Cut {
    fn use_of(&self, counter: &str) -> u64 {
        self.uses.get(counter).copied().unwrap_or(0)
    }

    pub(crate) fn fits_in(&self, room: &Counters) -> bool {
        self.uses.iter().all(|(counter, amount)| room.get(counter).is_some_and(|left| amount <= left))
    }

    /// What this cut leaves of `room`, or `None` if it does not fit.
    pub(crate) fn room_left_in(&self, room: &Counters) -> Option<Counters> {
        if !self.fits_in(room) {
            return None;
        }
        Some(room.iter().map(|(counter, left)| (counter.clone(), left - self.use_of(counter))).collect())
    }

    /// Orders cuts from small to large. Of two with equal compute units and memory, the larger uses more counters.
    fn size(&self) -> (Option<u32>, Option<u64>, usize) {
        (self.compute_units, self.memory, self.uses.len())
    }
}

impl Gpu {
    /// What is left of the counters beside `cuts`, or `None` if those do not fit together.
    pub fn room_beside<'a>(&self, cuts: impl IntoIterator<Item = &'a Cut>) -> Option<Counters> {
        let mut room = self.counters.clone();
        for (counter, amount) in cuts.into_iter().flat_map(|cut| &cut.uses) {
            let left = room.get_mut(counter)?;
            *left = left.checked_sub(*amount)?;
        }
        Some(room)
    }

    /// Whether two cuts fit together. It is asked of every pair, so unlike `room_beside` it copies nothing.
    pub(crate) fn fits_both(&self, first: &Cut, second: &Cut) -> bool {
        let has_enough_for_both = |(counter, amount): (&String, &u64)| {
            let sum = amount.saturating_add(second.use_of(counter));
            self.counters.get(counter).is_some_and(|&limit| sum <= limit)
        };
        first.uses.iter().all(has_enough_for_both) && second.fits_in(&self.counters)
    }

    /// The counters that can be left unpublished, because another always runs out first.
    pub(crate) fn implied_counters(&self) -> Vec<&String> {
        let mut implied = Vec::new();
        for counter in self.counters.keys().rev() {
            let mut published_others =
                self.counters.keys().filter(|other| *other != counter && !implied.contains(other));
            if published_others.any(|other| self.runs_out_no_later(other, counter)) {
                implied.push(counter);
            }
        }
        implied
    }

    /// Whether every cut takes at least as large a fraction of the counter `first` as of `second`.
    fn runs_out_no_later(&self, first: &str, second: &str) -> bool {
        let first_limit = u128::from(self.counters[first]);
        let second_limit = u128::from(self.counters[second]);
        // The fractions are compared by cross-multiplying.
        self.cuts
            .iter()
            .all(|cut| u128::from(cut.use_of(first)) * second_limit >= u128::from(cut.use_of(second)) * first_limit)
    }

    /// The cuts, smallest first, and of one size those first that rule out the fewest larger ones.
    ///
    /// The scheduler pays for each device that it passes over. So variants, which few claims want, come just before the
    /// largest cuts.
    pub(crate) fn cuts_for_first_fit(&self) -> Vec<&Cut> {
        let largest = self.cuts.iter().map(Cut::size).max();
        let mut cuts: Vec<&Cut> = self.cuts.iter().collect();
        cuts.sort_by_cached_key(|cut| {
            let is_largest = Some(cut.size()) == largest;
            (is_largest, self.is_variant(cut), cut.size(), self.larger_cuts_ruled_out_by(cut))
        });
        cuts
    }

    /// Whether the cut is a variant, or takes all of the GPU.
    pub(crate) fn is_rarely_wanted(&self, cut: &Cut) -> bool {
        self.is_variant(cut) || self.cuts.iter().all(|other| !self.fits_both(cut, other))
    }

    /// Whether the cut only adds an engine to another, as `1g.10gb+me` does to `1g.10gb`.
    fn is_variant(&self, cut: &Cut) -> bool {
        self.cuts.iter().any(|other| {
            other.compute_units == cut.compute_units && other.memory == cut.memory && other.uses.len() < cut.uses.len()
        })
    }

    fn larger_cuts_ruled_out_by(&self, cut: &Cut) -> usize {
        self.cuts.iter().filter(|other| other.size() > cut.size() && !self.fits_both(cut, other)).count()
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{h100, mi300x};

    #[test]
    fn the_check_of_a_pair_agrees_with_the_counters() {
        for gpu in [h100(), mi300x("nps1", "spx")] {
            for first in &gpu.cuts {
                for second in &gpu.cuts {
                    let expected = gpu.room_beside([first, second]).is_some();
                    assert_eq!(gpu.fits_both(first, second), expected, "{} and {}", first.label, second.label);
                }
            }
        }
    }
}
