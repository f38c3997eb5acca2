//! What a GPU's kernel driver will not do to its layout now, and the plan that keeps the GPU in service meanwhile.

use crate::{Device, Gpu, Layout, Partitioning, PciAddress, Plan, Problem, Reason, Setup, Survey, Vendor};

/// A survey names these for any GPU. They are told only where the policy runs into them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hindrances<'a> {
    /// Processes that draining this GPU would not end keep it in its compute mode.
    pub(crate) blocked_switch: Option<&'a Problem>,
    /// Why it can have fewer partitions than its hardware says.
    limit: Option<&'a Problem>,
}

impl<'a> Hindrances<'a> {
    pub(crate) fn includes(problem: &Problem) -> bool {
        matches!(problem.reason, Reason::ModeSwitchBlocked | Reason::LayoutImpossible)
    }

    pub(crate) fn of(gpu: PciAddress, survey: &'a Survey) -> Self {
        let find = |reason| survey.problems.iter().find(|problem| problem.gpu == Some(gpu) && problem.reason == reason);
        Self { blocked_switch: find(Reason::ModeSwitchBlocked), limit: find(Reason::LayoutImpossible) }
    }

    /// Adds the driver's limit to a problem that may come from it.
    pub(crate) fn explain(self, mut problem: Problem) -> Problem {
        if let (Some(limit), Reason::LayoutImpossible | Reason::NoPartitions) = (self.limit, problem.reason) {
            problem.cause = format!("{}, because {}", problem.cause, limit.cause);
        }
        problem
    }

    /// The plan to follow for as long as a blocked switch puts `aim` out of reach. `None` if nothing does.
    pub(crate) fn stand_in(self, aim: &Plan, present: Option<&Plan>, gpu: &Gpu, made: &Setup) -> Option<Plan> {
        if self.blocked_switch.is_none() || !aim.is_unmade(gpu, made) {
            return None;
        }
        let existing = gpu.cuts.iter().filter(|cut| cut.exists).map(|cut| cut.label.clone());
        // Without a layout that names them, partitions that gpudra has made would have to go.
        let keep_partitions = Plan { layout: Layout::Fixed(existing.collect()), shares: None };
        let mut candidates = present.cloned().into_iter().chain([Plan::default(), keep_partitions]);
        candidates.find(|plan| !plan.is_unmade(gpu, made) && !plan.is_impossible_on(gpu))
    }

    /// Whether a claim for this device, of a layout on demand, could not be prepared now.
    pub(crate) fn rule_out(self, device: &Device, gpu: &Gpu) -> bool {
        let needs_switch = match &device.partition {
            Some(label) => gpu.partition(label).is_none(),
            None => gpu.partitions.is_some(),
        };
        self.blocked_switch.is_some() && needs_switch
    }
}

impl Plan {
    /// Whether the hardware has to change before the plan's devices can be used.
    pub(crate) fn is_unmade(&self, gpu: &Gpu, made: &Setup) -> bool {
        self.layout != Layout::OnDemand && !made.layout_steps(gpu, &made.needed(gpu, self, [])).is_empty()
    }

    /// Whether the GPU has lost the means for a layout that it was once given.
    pub(crate) fn is_impossible_on(&self, gpu: &Gpu) -> bool {
        let Layout::Fixed(labels) = &self.layout else { return false };
        match gpu.partitioning {
            // A GPU with no cuts at all has not told what it can do, which is no verdict.
            Partitioning::Compute => !gpu.cuts.is_empty() && labels.iter().any(|label| gpu.cut(label).is_none()),
            Partitioning::Sriov => labels.len() > gpu.max_partitions as usize,
            Partitioning::None => gpu.pci.vendor == Vendor::Intel,
            Partitioning::Mig => false,
        }
    }
}
