//! What gpudra has done to a GPU, and the steps from there to what its plan and claims need.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Device, Gpu, Interval, Layout, Limits, Partitioning, Plan};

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
        if self.boot_id == boot_id { self.made.clone() } else { Setup { mode: self.made.mode, ..Setup::default() } }
    }
}

/// Changes to a GPU that are gpudra's, and so gpudra's to undo.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Setup {
    /// It was switched from whole, or from the mode that it rests in, to other partitions.
    mode: bool,
    partitions: BTreeSet<String>,
    time_slice: Option<Interval>,
    /// The units with an MPS daemon: a partition's label, or `None` for the whole GPU.
    mps: BTreeSet<Option<String>>,
}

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
        let mut needed = Self::default();
        if let Layout::Fixed(labels) = &plan.layout {
            needed.partitions.clone_from(labels);
        }
        for (device, limits) in claims {
            needed.partitions.extend(device.partition.clone().filter(|_| plan.layout == Layout::OnDemand));
            needed.time_slice = needed.time_slice.or(limits.time_slice);
            needed.mps.extend(limits.mps.then(|| device.partition.clone()));
        }
        let foreign = self.foreign_on(gpu);
        needed.partitions.retain(|label| !foreign.contains(label));
        needed.mode = match needed.partitions.is_empty() {
            // MIG stays on under an instance that somebody added beside ours.
            true => self.mode && !foreign.is_empty(),
            false => self.may_switch(gpu),
        };
        needed
    }

    /// Whether its mode is ours or nobody's.
    pub(crate) fn may_switch(&self, gpu: &Gpu) -> bool {
        self.mode || gpu.partitions.is_none() || gpu.is_partitioned_by_default()
    }

    pub fn union(&self, other: &Self) -> Self {
        Self {
            mode: self.mode || other.mode,
            partitions: &self.partitions | &other.partitions,
            time_slice: other.time_slice.or(self.time_slice),
            mps: &self.mps | &other.mps,
        }
    }

    /// The labels of the partitions on `gpu` that are not ours.
    pub(crate) fn foreign_on(&self, gpu: &Gpu) -> BTreeSet<String> {
        let usable = gpu.partitions.iter().flatten().map(|partition| &partition.label);
        let labels = usable.chain(gpu.cuts.iter().filter(|cut| cut.exists).map(|cut| &cut.label));
        let all_ours = self.mode && gpu.partitioning != Partitioning::Mig;
        labels.filter(|label| !all_ours && !self.partitions.contains(*label)).cloned().collect()
    }

    /// Whether somebody else has put the GPU in its partitioned mode.
    pub(crate) fn mode_is_foreign_on(&self, gpu: &Gpu) -> bool {
        gpu.partitions.is_some() && !self.mode
    }

    /// From `self` to `needed`. Settings cannot be read back, so those that are needed are always made again.
    pub fn steps(&self, gpu: &Gpu, needed: &Self) -> Vec<Step> {
        let mut steps: Vec<_> = self.mps.difference(&needed.mps).cloned().map(Step::StopMps).collect();
        if self.time_slice.is_some() && needed.time_slice.is_none() && gpu.partitions.is_none() {
            steps.push(Step::TimeSlice(Interval::Default));
        }
        let layout_steps = self.layout_steps(gpu, needed);
        let keeps_functions = gpu.partitioning == Partitioning::Sriov && needed.mode && !needed.partitions.is_empty();
        if layout_steps.is_empty() && keeps_functions {
            // The step also sets their time slices, which a crash may have left undone.
            steps.push(Step::VirtualFunctions(needed.partitions.len()));
        }
        steps.extend(layout_steps);
        steps.extend(needed.time_slice.map(Step::TimeSlice));
        steps.extend(needed.mps.iter().cloned().map(Step::StartMps));
        steps
    }

    /// Empty once the hardware has the partitions of `needed`, and no others of ours.
    pub fn layout_steps(&self, gpu: &Gpu, needed: &Self) -> Vec<Step> {
        let is_partitioned = gpu.partitions.is_some();
        let missing = || needed.partitions.iter().filter(|label| gpu.partition(label).is_none());
        let back_to_whole = self.mode && !needed.mode && is_partitioned;
        let may_switch = self.may_switch(gpu);
        match gpu.partitioning {
            Partitioning::Mig => {
                let spare = self
                    .partitions
                    .difference(&needed.partitions)
                    .filter(|label| gpu.cut(label).is_some_and(|cut| cut.exists));
                let mut steps: Vec<_> = spare.cloned().map(Step::DestroyInstance).collect();
                steps.extend(back_to_whole.then_some(Step::Mig(false)));
                steps.extend((!is_partitioned && missing().next().is_some()).then_some(Step::Mig(true)));
                steps.extend(missing().cloned().map(Step::CreateInstance));
                steps
            }
            Partitioning::Compute if may_switch => {
                let mode = if back_to_whole {
                    gpu.resting_mode()
                } else {
                    needed.partitions.iter().find_map(|label| gpu.cut(label)).map(|cut| cut.profile.as_str())
                };
                let other_mode = mode.filter(|&mode| Some(mode) != gpu.compute_mode());
                other_mode.map(|mode| Step::ComputeMode(mode.into())).into_iter().collect()
            }
            Partitioning::Sriov if back_to_whole => vec![Step::VirtualFunctions(0)],
            Partitioning::Sriov if may_switch => {
                let count = needed.partitions.len();
                let differs = count > 0 && gpu.partitions.as_ref().is_none_or(|have| have.len() != count);
                differs.then_some(Step::VirtualFunctions(count)).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }
}
