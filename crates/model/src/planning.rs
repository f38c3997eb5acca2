//! From a policy's rule to the plan that one GPU can follow on this cluster.

use std::collections::BTreeSet;

use crate::{
    Features, Gpu, Layout, Plan, Problem, Reason, Setup,
    plan::Shares,
    policy::{GpuRule, Partitions},
    text::listed,
    vendor::{impossible, no_cuts},
};

/// More would pass the API's limit on the counters that one slice may consume.
const MAX_SHARES_ON_DEMAND: u32 = 32;

impl Plan {
    /// The plan that a rule comes to, or `None` if the GPU should stay as it is; and what of the rule cannot be done.
    pub(crate) fn wanted(
        rule: &GpuRule,
        gpu: &Gpu,
        made: &Setup,
        features: &Features,
    ) -> (Option<Self>, Option<Problem>) {
        if rule.ignore {
            return (Some(Self::default()), None);
        }
        match plan_for_rule(rule, gpu, made, features) {
            Ok((plan, shortfall)) => (Some(plan), shortfall),
            // The GPU gives up its old layout, which could never be made again around somebody else's partitions.
            Err(problem) if problem.reason == Reason::ForeignPartitions => (Some(Self::default()), Some(problem)),
            Err(problem) => (None, Some(problem)),
        }
    }

    /// Whether the hardware has to change before the plan's devices can be used.
    pub(crate) fn is_unmade(&self, gpu: &Gpu, made: &Setup) -> bool {
        if self.layout == Layout::OnDemand {
            return false;
        }
        let needed_without_claims = made.needed(gpu, self, []);
        !made.layout_steps(gpu, &needed_without_claims).is_empty()
    }
}

/// The problem beside the plan says why the GPU is offered as found, though the rule wants partitions on demand.
fn plan_for_rule(
    rule: &GpuRule,
    gpu: &Gpu,
    made: &Setup,
    features: &Features,
) -> Result<(Plan, Option<Problem>), Problem> {
    let rules = gpu.rules();
    let mut shortfall = None;
    let layout = match &rule.partitions {
        None | Some(Partitions::OnDemand(false)) => Layout::AsFound,
        Some(Partitions::OnDemand(true)) => match check_on_demand(gpu, features) {
            Ok(()) => Layout::OnDemand,
            Err(problem) => {
                shortfall = Some(problem);
                Layout::AsFound
            }
        },
        Some(Partitions::Profiles(profiles)) => fixed_layout(gpu, made, rules.labels_for_profiles(gpu, profiles)?)?,
        Some(Partitions::Mode(mode)) => fixed_layout(gpu, made, rules.labels_for_mode(gpu, mode)?)?,
        Some(Partitions::Count(count)) => fixed_layout(gpu, made, rules.labels_for_count(gpu, count.0)?)?,
    };
    let shares = shares_for_rule(rule, &layout, features)?;
    Ok((Plan { layout, shares }, shortfall))
}

fn check_on_demand(gpu: &Gpu, features: &Features) -> Result<(), Problem> {
    gpu.rules().check_cuts_are_known(gpu)?;
    if gpu.cuts.is_empty() {
        return Err(no_cuts(gpu));
    }
    if !features.counters {
        let cause = "partitions on demand need the feature gate DRAPartitionableDevices, so it is offered as it is";
        return Err(Problem::new(Reason::FeatureMissing, cause));
    }
    gpu.rules().check_switch(gpu)
}

/// The layout with just these partitions, if it can be made without touching anybody else's.
fn fixed_layout(gpu: &Gpu, made: &Setup, labels: BTreeSet<String>) -> Result<Layout, Problem> {
    let rules = gpu.rules();
    let foreign = made.foreign_on(gpu);
    let keeps_foreign =
        if rules.makes_partitions_one_by_one() { foreign.is_subset(&labels) } else { foreign == labels };
    if !foreign.is_empty() && !keeps_foreign && !rules.is_partitioned_by_default(gpu) {
        let cause =
            format!("it has partitions that gpudra did not make ({}), so it is offered as it is", listed(&foreign));
        return Err(Problem::new(Reason::ForeignPartitions, cause));
    }
    if labels.is_empty() {
        return Ok(Layout::AsFound);
    }
    rules.check_switch(gpu)?;
    Ok(Layout::Fixed(labels))
}

fn shares_for_rule(rule: &GpuRule, layout: &Layout, features: &Features) -> Result<Option<Shares>, Problem> {
    let Some(count) = rule.shares.map(|count| count.0) else { return Ok(None) };
    let is_on_demand = *layout == Layout::OnDemand;
    if is_on_demand && count > MAX_SHARES_ON_DEMAND {
        return Err(impossible(format!("beside partitions on demand, shares can be 1 to {MAX_SHARES_ON_DEMAND}")));
    }
    // Only counters keep shares apart from partitions on demand, so there the scheduler must count a pooled device.
    let can_pool = features.consumable_capacity && (!is_on_demand || features.can_count_pooled_devices());
    let pooled = can_pool && !rule.equal_shares;
    let or_whole = if pooled { features.can_count_pooled_devices() } else { features.counters };
    Ok(Some(Shares { count, pooled, or_whole }))
}
