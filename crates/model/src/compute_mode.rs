//! AMD's compute dies, and the modes that group them into partitions.

use crate::{Gpu, Partitioning};

const WHOLE: &str = "spx";
/// The counter in which a GPU that cannot be partitioned keeps its number of dies. No cut uses it, so it is never
/// published. Other GPUs have the number in `max_partitions`.
const DIES: &str = "dies";

impl Gpu {
    /// Records how many compute dies an AMD GPU has. Its `partitioning` must be set already.
    pub fn set_dies(&mut self, dies: u32) {
        if self.partitioning == Partitioning::Compute {
            // The finest mode makes a partition of each die.
            self.max_partitions = dies;
        } else if dies > 1 {
            self.counters.insert(DIES.into(), dies.into());
        }
    }

    /// The start and the length of a mask, on a part with this many compute units, must be multiples of this.
    ///
    /// The kernel deals a mask's bits out to the dies in turn, and a die that gets none can hang the queue. From gfx10
    /// on it deals them in pairs.
    pub(crate) fn mask_step(&self, compute_units: Option<u32>) -> u32 {
        let all_dies = match self.partitioning {
            Partitioning::Compute => self.max_partitions.into(),
            _ => self.counters.get(DIES).copied().unwrap_or(1),
        };
        let dies = compute_units
            .zip(self.compute_units)
            .and_then(|(own, all)| {
                all_dies.saturating_mul(own.into()).saturating_add(u64::from(all) / 2).checked_div(all.into())
            })
            .and_then(|dies| u8::try_from(dies).ok())
            .map_or(1, u32::from);
        let has_pairs = self.arch.as_ref().is_some_and(|arch| arch.starts_with("gfx1"));
        if has_pairs { dies.max(1) * 2 } else { dies.max(2) }
    }

    /// False where AMD's memory is split, which rules out SPX.
    pub(crate) fn can_be_whole(&self) -> bool {
        let memory_mode = self.details.memory_mode.as_deref();
        self.partitions.is_none() || memory_mode.is_none_or(|mode| mode == "nps1" || !mode.starts_with("nps"))
    }

    pub(crate) fn compute_mode(&self) -> Option<&str> {
        match &self.partitions {
            None => Some(WHOLE),
            Some(partitions) => partitions.iter().find_map(|partition| partition.profile.as_deref()),
        }
    }

    /// The coarsest mode that it can have, to which it returns when nothing needs another.
    pub(crate) fn resting_mode(&self) -> Option<&str> {
        if self.can_be_whole() { Some(WHOLE) } else { self.cuts.first().map(|cut| cut.profile.as_str()) }
    }

    /// Whether it is partitioned only because its memory mode demands it. Such partitions are nobody's.
    pub(crate) fn is_partitioned_by_default(&self) -> bool {
        // In NPS4 the kernel starts in CPX, though QPX is possible too.
        let is_as_booted = self.details.memory_mode.as_deref() == Some("nps4") && self.compute_mode() == Some("cpx");
        !self.can_be_whole() && !self.cuts.is_empty() && (is_as_booted || self.compute_mode() == self.resting_mode())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Limits, Sharing, Vendor, fixtures::plain_gpu};

    fn amd(arch: &str, compute_units: u32, dies: u32, partitioning: Partitioning) -> Gpu {
        let mut gpu = Gpu { arch: Some(arch.into()), compute_units: Some(compute_units), partitioning, ..plain_gpu(1) };
        gpu.pci.vendor = Vendor::Amd;
        gpu.set_dies(dies);
        gpu
    }

    #[test]
    fn the_smallest_mask_reaches_every_die() {
        for (case, gpu, expected) in [
            ("MI300X", amd("gfx942", 304, 8, Partitioning::Compute), 0..8),
            ("MI300A", amd("gfx942", 228, 6, Partitioning::Compute), 0..6),
            ("MI300X in a virtual machine", amd("gfx942", 304, 8, Partitioning::None), 0..8),
            ("MI210", amd("gfx90a", 104, 1, Partitioning::None), 0..2),
            ("Radeon 680M", amd("gfx1035", 12, 1, Partitioning::None), 0..2),
        ] {
            let sharing = Sharing::Mps { memory_limit: None, compute_percent: Some(1) };
            let limits = Limits::resolve(Some(sharing), &gpu.whole_device(), None, &[]).unwrap();
            assert_eq!(limits.mask, Some(expected), "{case}");
        }
    }

    #[test]
    fn more_shares_than_a_die_has_units_get_whole_rounds_until_none_is_left() {
        let share = amd("gfx942", 304, 8, Partitioning::Compute).whole_device().shared(None, 64);
        let sharing = Some(Sharing::Mps { memory_limit: None, compute_percent: None });
        let mut given = Vec::new();
        for round in 0..38 {
            let limits = Limits::resolve(sharing, &share, None, &Vec::from_iter(&given)).unwrap();
            assert_eq!(limits.mask, Some(round * 8..round * 8 + 8));
            given.push(limits);
        }
        let refusal = Limits::resolve(sharing, &share, None, &Vec::from_iter(&given)).unwrap_err();
        assert!(refusal.contains("no mask can be smaller"), "{refusal}");
    }
}
