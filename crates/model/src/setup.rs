//! What gpudra has done to a GPU, and the steps from there to what its plan and claims need.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Device, Gpu, Interval, Layout, Limits, Plan};

/// What the checkpoint holds for one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Commitment {
    pub plan: Plan,
    /// Recorded before each change, so it may name more than the hardware has, and never less.
    #[serde(default, skip_serializing_if = "Setup::is_empty")]
    pub made: Setup,
    /// The boot in which `made` was made.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub boot_id: String,
}

impl Commitment {
    /// What can be left of `made` in this boot. Only a mode may outlast a reboot.
    pub fn made_in(&self, boot_id: &str) -> Setup {
        if self.boot_id == boot_id {
            return self.made.clone();
        }
        Setup { mode: self.made.mode, ..Setup::default() }
    }
}

/// Changes to a GPU that are gpudra's, and so gpudra's to undo.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Setup {
    /// It was switched from whole, or from the mode that it rests in, to other partitions.
    pub(crate) mode: bool,
    pub(crate) partitions: BTreeSet<String>,
    pub(crate) time_slice: Option<Interval>,
    /// The units with an MPS daemon: a partition's label, or `None` for the whole GPU.
    pub(crate) mps: BTreeSet<Option<String>>,
}

/// One change to a GPU's hardware.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Mig(bool),
    CreateInstance(String),
    DestroyInstance(String),
    ComputeMode(String),
    VirtualFunctions(usize),
    TimeSlice(Interval),
    StartMps(Option<String>),
    StopMps(Option<String>),
}

impl Setup {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// What `plan` and the claims on a GPU need, beside what others have made there. `self` is what is ours so far.
    pub fn needed<'a>(
        &self,
        gpu: &Gpu,
        plan: &Plan,
        claims: impl IntoIterator<Item = (&'a Device, &'a Limits)>,
    ) -> Self {
        let mut needed = Self { partitions: self.needed_for_layout(gpu, plan), ..Self::default() };
        for (device, limits) in claims {
            if let Some(label) = &device.partition
                && plan.layout == Layout::OnDemand
            {
                needed.partitions.insert(label.clone());
            }
            if limits.mps {
                needed.mps.insert(device.partition.clone());
            }
            needed.time_slice = needed.time_slice.or(limits.time_slice);
        }

        let foreign = self.foreign_on(gpu);
        needed.partitions.retain(|label| !foreign.contains(label));
        needed.mode = if needed.partitions.is_empty() {
            // The GPU stays partitioned under a partition that somebody added beside ours.
            self.mode && !foreign.is_empty()
        } else {
            self.may_switch(gpu)
        };
        needed
    }

    /// The partitions that a plan needs even without claims.
    fn needed_for_layout(&self, gpu: &Gpu, plan: &Plan) -> BTreeSet<String> {
        let Layout::Fixed(labels) = &plan.layout else { return BTreeSet::new() };
        if plan.is_impossible_on(gpu) {
            // Nothing more is made of it. What is made already stays, because claims may hold it.
            return labels.intersection(&self.partitions).cloned().collect();
        }
        labels.clone()
    }

    pub fn union(&self, other: &Self) -> Self {
        Self {
            mode: self.mode || other.mode,
            partitions: self.partitions.union(&other.partitions).cloned().collect(),
            time_slice: other.time_slice.or(self.time_slice),
            mps: self.mps.union(&other.mps).cloned().collect(),
        }
    }

    /// Whether the GPU's mode is ours or nobody's.
    pub(crate) fn may_switch(&self, gpu: &Gpu) -> bool {
        self.mode || gpu.partitions.is_none() || gpu.rules().is_partitioned_by_default(gpu)
    }

    /// Whether gpudra has partitioned the GPU, and `needed` no longer has a use for that.
    pub(crate) fn must_switch_back(&self, gpu: &Gpu, needed: &Self) -> bool {
        self.mode && !needed.mode && gpu.partitions.is_some()
    }

    /// The labels of the partitions on `gpu` that are not ours.
    pub(crate) fn foreign_on(&self, gpu: &Gpu) -> BTreeSet<String> {
        // Where a layout is made all at once, whoever switched the GPU has made every partition.
        if self.mode && !gpu.rules().makes_partitions_one_by_one() {
            return BTreeSet::new();
        }
        let usable = gpu.partitions.iter().flatten().map(|partition| &partition.label);
        let existing = gpu.cuts.iter().filter(|cut| cut.exists).map(|cut| &cut.label);
        usable.chain(existing).filter(|label| !self.partitions.contains(*label)).cloned().collect()
    }

    /// Whether somebody else has put the GPU in its partitioned mode.
    pub(crate) fn mode_is_foreign_on(&self, gpu: &Gpu) -> bool {
        gpu.partitions.is_some() && !self.mode
    }

    /// From `self` to `needed`. Settings cannot be read back, so those that are needed are always made again.
    ///
    /// Either may have been meant for another card. What this GPU cannot do gets no step.
    pub fn steps(&self, gpu: &Gpu, needed: &Self) -> Vec<Step> {
        gpu.rules().with_settings(gpu, self, needed, self.layout_steps(gpu, needed))
    }

    /// Empty once the hardware has those partitions of `needed` that it can have, and no others of ours.
    pub fn layout_steps(&self, gpu: &Gpu, needed: &Self) -> Vec<Step> {
        if !gpu.can_be_partitioned() {
            return Vec::new();
        }
        gpu.rules().layout_steps(gpu, self, needed)
    }
}
