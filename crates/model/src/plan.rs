//! From a policy's rule to what one GPU can do about it on this cluster.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    Cut, Features, Gpu, Partitioning, Problem, Reason, Setup, Vendor,
    policy::{GpuRule, Partitions},
};

/// More would pass the API's limit on the counters that one slice may consume.
const MAX_SHARES_ON_DEMAND: u32 = 32;

/// How a GPU is offered. Devices of two plans can overlap, so a GPU changes plan only while no claim has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub layout: Layout,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) shares: Option<Shares>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Layout {
    /// Whole, or as somebody else has partitioned it.
    #[default]
    AsFound,
    OnDemand,
    /// The partitions with these labels.
    Fixed(BTreeSet<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Shares {
    pub(crate) count: u32,
    /// One device with consumable capacity, rather than one for each share.
    pub(crate) pooled: bool,
    /// An idle GPU can also be claimed whole.
    pub(crate) or_whole: bool,
}

impl Plan {
    /// The plan that a rule comes to, or `None` if the GPU should stay as it is; and what of the rule cannot be done.
    pub(crate) fn wanted(
        rule: &GpuRule,
        gpu: &Gpu,
        made: &Setup,
        features: &Features,
    ) -> (Option<Self>, Option<Problem>) {
        match Self::for_rule(rule, gpu, made, features) {
            _ if rule.ignore => (Some(Self::default()), None),
            Ok((plan, shortfall)) => (Some(plan), shortfall),
            // An old layout could never be made again around somebody else's partitions.
            Err(problem) => ((problem.reason == Reason::ForeignPartitions).then(Self::default), Some(problem)),
        }
    }

    fn for_rule(
        rule: &GpuRule,
        gpu: &Gpu,
        made: &Setup,
        features: &Features,
    ) -> Result<(Self, Option<Problem>), Problem> {
        let (layout, fallback) = match &rule.partitions {
            None | Some(Partitions::OnDemand(false)) => (Layout::AsFound, None),
            Some(Partitions::OnDemand(true)) => match on_demand(gpu, features) {
                Ok(()) => (Layout::OnDemand, None),
                Err(problem) => (Layout::AsFound, Some(problem)),
            },
            Some(Partitions::Profiles(profiles)) => (fixed(gpu, made, mig_labels(gpu, profiles)?)?, None),
            Some(Partitions::Mode(mode)) => (fixed(gpu, made, mode_labels(gpu, &mode.to_lowercase())?)?, None),
            Some(Partitions::Count(count)) => (fixed(gpu, made, function_labels(gpu, count.0)?)?, None),
        };
        let shares = rule.shares.map(|count| {
            let must_count = layout == Layout::OnDemand;
            let pooled = features.consumable_capacity
                && !rule.equal_shares
                && (features.can_count_pooled_devices() || !must_count);
            let or_whole = if pooled { features.can_count_pooled_devices() } else { features.counters };
            Shares { count: count.0, pooled, or_whole }
        });
        if layout == Layout::OnDemand && shares.is_some_and(|shares| shares.count > MAX_SHARES_ON_DEMAND) {
            return Err(impossible(format!("beside partitions on demand, shares can be 1 to {MAX_SHARES_ON_DEMAND}")));
        }
        Ok((Self { layout, shares }, fallback))
    }
}

fn impossible(cause: String) -> Problem {
    Problem::new(Reason::LayoutImpossible, cause)
}

fn on_demand(gpu: &Gpu, features: &Features) -> Result<(), Problem> {
    if gpu.cuts.is_empty() {
        return Err(impossible(format!("it has no partitions to make on demand; {}", possibilities(gpu))));
    }
    if !features.counters {
        let cause = "partitions on demand need the feature gate DRAPartitionableDevices, so it is offered as it is";
        return Err(Problem::new(Reason::FeatureMissing, cause));
    }
    can_switch(gpu)
}

fn can_switch(gpu: &Gpu) -> Result<(), Problem> {
    if gpu.switch_needs_reset && gpu.partitions.is_none() {
        return Err(Problem::new(
            Reason::SwitchNeedsReset,
            "turning MIG on takes a reset of this GPU, which gpudra never forces",
        ));
    }
    Ok(())
}

fn fixed(gpu: &Gpu, made: &Setup, labels: BTreeSet<String>) -> Result<Layout, Problem> {
    let foreign = made.foreign_on(gpu);
    // MIG instances can be added beside others. Any other layout is made all at once.
    let fits = foreign.is_empty()
        || gpu.is_partitioned_by_default()
        || foreign == labels
        || (gpu.partitioning == Partitioning::Mig && foreign.is_subset(&labels));
    if !fits {
        let cause =
            format!("it has partitions that gpudra did not make ({}), so it is offered as it is", listed(&foreign));
        return Err(Problem::new(Reason::ForeignPartitions, cause));
    }
    if labels.is_empty() { Ok(Layout::AsFound) } else { can_switch(gpu).map(|()| Layout::Fixed(labels)) }
}

fn mig_labels(gpu: &Gpu, profiles: &[String]) -> Result<BTreeSet<String>, Problem> {
    let mut wanted: Vec<_> = profiles.iter().map(|profile| profile.trim().to_lowercase()).collect();
    let is_known = |profile: &&String| {
        gpu.partitioning == Partitioning::Mig && gpu.cuts.iter().any(|cut| cut.profile == **profile)
    };
    if let Some(unknown) = wanted.iter().find(|profile| !is_known(profile)) {
        return Err(impossible(format!("it has no MIG profile {unknown:?}; {}", possibilities(gpu))));
    }
    wanted.sort();
    // Instances that are there already stay where they are, if they are just what is asked for.
    let mut existing: Vec<_> = gpu.cuts.iter().filter(|cut| cut.exists).collect();
    existing.sort_by_key(|cut| &cut.profile);
    let placed = match existing.iter().map(|cut| &cut.profile).eq(&wanted) {
        true => Some(existing),
        false => place(gpu, &gpu.cuts_for_first_fit(), &wanted, Vec::new()),
    };
    let placed = placed
        .ok_or_else(|| impossible(format!("{} do not fit together; {}", listed(profiles), possibilities(gpu))))?;
    Ok(placed.into_iter().map(|cut| cut.label.clone()).collect())
}

/// Backtracks. Equal profiles are next to each other and take their placements in order, which keeps the search small.
fn place<'a>(gpu: &Gpu, order: &[&'a Cut], profiles: &[String], placed: Vec<&'a Cut>) -> Option<Vec<&'a Cut>> {
    let Some((profile, rest)) = profiles.split_first() else { return Some(placed) };
    let twin = placed.last().filter(|last| last.profile == *profile);
    let after_twin = order.iter().skip(order.iter().position(|cut| Some(cut) == twin).map_or(0, |index| index + 1));
    after_twin.filter(|cut| cut.profile == *profile).find_map(|&cut| {
        let placed = [&placed[..], &[cut]].concat();
        gpu.room_beside(placed.iter().copied())?;
        place(gpu, order, rest, placed)
    })
}

fn mode_labels(gpu: &Gpu, mode: &str) -> Result<BTreeSet<String>, Problem> {
    let labels: BTreeSet<_> = gpu.cuts.iter().filter(|cut| cut.profile == mode).map(|cut| cut.label.clone()).collect();
    let is_whole = mode == "spx" && gpu.can_be_whole();
    if gpu.partitioning != Partitioning::Compute || (labels.is_empty() && !is_whole) {
        return Err(impossible(format!("it has no compute mode {mode:?}; {}", possibilities(gpu))));
    }
    Ok(labels)
}

fn function_labels(gpu: &Gpu, count: u32) -> Result<BTreeSet<String>, Problem> {
    if gpu.pci.vendor != Vendor::Intel || count > gpu.max_partitions {
        return Err(impossible(format!("it cannot have {count} virtual functions; {}", possibilities(gpu))));
    }
    Ok((1..=count).map(|number| format!("vf-{number}")).collect())
}

fn possibilities(gpu: &Gpu) -> String {
    let mut profiles: Vec<_> = gpu.cuts.iter().map(|cut| &cut.profile).collect();
    profiles.dedup();
    let with_limit = |profile: &&String| {
        let fits = |count: &usize| {
            place(gpu, &gpu.cuts_for_first_fit(), &vec![(*profile).clone(); *count], Vec::new()).is_some()
        };
        format!("{profile} (up to {})", (1..).take_while(fits).count())
    };
    match gpu.partitioning {
        Partitioning::None => "it cannot be partitioned".into(),
        Partitioning::Mig => format!("`profiles` can have {}", listed(profiles.iter().map(with_limit))),
        Partitioning::Compute => {
            let whole = gpu.can_be_whole().then_some("spx");
            let modes = whole.into_iter().chain(profiles.iter().map(|profile| profile.as_str()));
            format!("`mode` can be {}; others need another memory mode and a driver reload", listed(modes))
        }
        Partitioning::Sriov => format!("`count` can be 0 to {}", gpu.max_partitions),
    }
}

fn listed(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
