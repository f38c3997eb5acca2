//! A pod that waits for a node: first whether any device matches, then what keeps those that do from it.

use std::collections::BTreeSet;

use gpudra_model::{Reason, some_of};
use k8s_openapi::{
    api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use super::{
    Case, Cause, Explanation, Walk, absence, cannot_tell,
    fit::{Candidates, Respect, Search},
    matching::{matching, mismatch},
    requests::Wish,
};
use crate::{Snapshot, market::Market, selector::Evaluator};

pub(super) fn explain(case: &Case, snapshot: &Snapshot, requests: &[Vec<Wish>]) -> Walk<Explanation> {
    let nodes = case.nodes.as_ref().map(|nodes| nodes.iter().filter(|node| may_run_on(case, &node.metadata)));
    let nodes: Option<BTreeSet<_>> =
        nodes.map(|nodes| nodes.filter_map(|node| node.metadata.name.as_deref()).collect());
    if nodes.as_ref().is_some_and(BTreeSet::is_empty) {
        return Err(as_the_scheduler_says(case, "no node has the labels that it selects"));
    }
    let is_eligible = |node: &str| nodes.as_ref().is_none_or(|nodes| nodes.contains(node));
    let (market, mut evaluator) = (Market::new(snapshot), Evaluator::new());
    let offers: Vec<_> = market.offers.iter().filter(|offer| offer.node.is_none_or(is_eligible)).collect();

    let mut candidates = Vec::new();
    for wishes in requests {
        let matched =
            wishes.iter().map(|wish| Ok(Candidates { wish, offers: matching(&mut evaluator, wish, &offers)? }));
        let matched = matched.collect::<Walk<Vec<_>>>()?;
        if let Some(last) = wishes.last().filter(|_| matched.iter().all(|one| one.offers.is_empty())) {
            let mismatch = mismatch(&mut evaluator, last, &offers);
            return Err(absence::explain(snapshot, &is_eligible, last, mismatch));
        }
        candidates.push(matched);
    }

    let search = Search::new(&market, &candidates);
    let fits = |taints, claims, constraints| {
        let verdict = search.fits(Respect { taints, claims, constraints });
        verdict.ok_or_else(|| as_the_scheduler_says(case, "there are too many ways to combine its devices"))
    };
    let all = || candidates.iter().flatten();
    Ok(if fits(true, true, true)? {
        match &snapshot.claims {
            Ok(_) => as_the_scheduler_says(case, "nothing about its GPUs stands in the way"),
            Err(denial) => as_the_scheduler_says(case, &format!("its GPUs exist, and others may have them ({denial})")),
        }
    } else if !fits(false, false, false)? {
        absence::too_few(snapshot, &is_eligible, search.shortage())
    } else if !fits(false, false, true)? {
        unmet_constraint(&candidates)
    } else if !fits(true, false, true)? {
        tainted(all())
    } else {
        let holders = some_of(market.rivals_for(all().flat_map(|one| one.offers.iter().copied())));
        Cause::AllTaken
            .says(format!("The devices that fit are taken, by {holders}"), "Wait for one of those to end, or add GPUs")
    })
}

fn unmet_constraint(candidates: &[Vec<Candidates>]) -> Explanation {
    let describe = |one: &Candidates| {
        let described = one.wish.constraints.iter().flat_map(|constraint| {
            [("matchAttribute", &constraint.match_attribute), ("distinctAttribute", &constraint.distinct_attribute)]
        });
        let with_values = |(kind, name): (&str, &Option<String>)| {
            let name = name.as_ref()?;
            let values: BTreeSet<_> =
                one.offers.iter().map(|offer| offer.attribute(name).unwrap_or_else(|| "absent".into())).collect();
            Some(format!("{kind} {name}, which is {}", some_of(values)))
        };
        described.filter_map(with_values).collect::<Vec<_>>()
    };
    let constraints: BTreeSet<_> = candidates.iter().flatten().flat_map(describe).collect();
    let message =
        format!("No node has devices that together meet the constraint {}", Vec::from_iter(constraints).join("; and "));
    Cause::ConstraintNotMet.says(message, "Drop the constraint, or ask for fewer devices")
}

fn tainted<'a>(candidates: impl Iterator<Item = &'a Candidates<'a>>) -> Explanation {
    let barred =
        candidates.flat_map(|one| one.offers.iter().filter_map(|offer| Some((offer, one.barring_taint(offer)?))));
    let (mut described, mut cure) = (BTreeSet::new(), None);
    for (offer, taint) in barred {
        let (value, node) = (taint.value.as_deref().unwrap_or_default(), offer.node.unwrap_or_default());
        described.insert(format!("{} on {node} with {}={value}", offer.device.name, taint.key));
        cure = cure.or_else(|| Reason::ALL.iter().find(|reason| reason.name() == value).map(|reason| reason.cure()));
    }
    Cause::Tainted.says(
        format!("Devices that it needs are tainted: {}", some_of(described)),
        cure.unwrap_or("Lift the taint, or tolerate it in the request"),
    )
}

fn as_the_scheduler_says(case: &Case, finding: &str) -> Explanation {
    let mut conditions = case.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let verdict = conditions
        .find(|condition| condition.type_ == "PodScheduled")
        .and_then(|condition| condition.message.as_deref());
    let verdict = verdict.map(|verdict| verdict.split(" preemption:").next().unwrap_or(verdict));
    cannot_tell(
        finding,
        &verdict.map_or("The scheduler has not looked at it yet".into(), |verdict| {
            format!("The scheduler says: {verdict}")
        }),
    )
}

/// By its labels alone. Whatever else rules a node out, the scheduler's own message tells.
fn may_run_on(case: &Case, node: &ObjectMeta) -> bool {
    let Some(spec) = &case.pod.spec else { return true };
    let label = |key: &String| node.labels.as_ref()?.get(key);
    let holds = |rule: &NodeSelectorRequirement, value: Option<&String>| {
        let is_listed = value.is_some_and(|value| rule.values.iter().flatten().any(|listed| listed == value));
        match rule.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "DoesNotExist" => value.is_none(),
            _ => value.is_some(),
        }
    };
    let fits = |term: &NodeSelectorTerm| {
        term.match_expressions.iter().flatten().all(|rule| holds(rule, label(&rule.key)))
            && term.match_fields.iter().flatten().all(|rule| holds(rule, node.name.as_ref()))
    };
    let required =
        || spec.affinity.as_ref()?.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref();
    spec.node_selector.iter().flatten().all(|(key, value)| label(key) == Some(value))
        && required().is_none_or(|selector| selector.node_selector_terms.iter().any(fits))
}
