//! What each node's gpudra says is wrong, from its Events and its pod.

use std::collections::BTreeMap;

use gpudra_controller::problem_in;
use gpudra_model::Problem;
use k8s_openapi::{
    api::core::v1::{Event, Pod},
    jiff::Timestamp,
};

use crate::Snapshot;

/// The problems that have begun and not ended, by node.
pub(crate) fn open_problems(snapshot: &Snapshot) -> BTreeMap<&str, Vec<Problem>> {
    // A gpudra tells of its problems afresh when it starts, and never of the end of those before.
    let mut starts = BTreeMap::new();
    for (node, start) in snapshot.drivers.iter().flatten().filter_map(|pod| node_of(pod).zip(start_of(pod))) {
        starts.entry(node).and_modify(|first| *first = start.min(*first)).or_insert(start);
    }
    let time = |event: &Event| event.last_timestamp.as_ref().map(|time| time.0);
    let mut events: Vec<_> = snapshot.events.iter().collect();
    events
        .sort_by_key(|event| event.metadata.resource_version.as_ref().and_then(|version| version.parse::<u128>().ok()));

    let mut open = BTreeMap::<_, Vec<Problem>>::new();
    for event in events {
        let Some((node, (problem, is_over))) = event.involved_object.name.as_deref().zip(problem_in(event)) else {
            continue;
        };
        let problems = open.entry(node).or_default();
        problems.retain(|other| (other.reason, other.gpu) != (problem.reason, problem.gpu));
        problems.extend((!is_over && time(event) >= starts.get(node).copied()).then_some(problem));
    }
    open.retain(|_, problems| !problems.is_empty());
    open
}

/// The nodes that have gpudra pods and no Ready one, each with the state of such a pod.
pub(crate) fn unready(snapshot: &Snapshot) -> BTreeMap<&str, String> {
    let pods = || snapshot.drivers.iter().flatten().filter_map(|pod| Some((node_of(pod)?, pod)));
    let mut unready: BTreeMap<_, _> = pods().map(|(node, pod)| (node, state_of(pod))).collect();
    pods().filter(|(_, pod)| is_ready(pod)).for_each(|(node, _)| drop(unready.remove(node)));
    unready
}

pub(crate) fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn start_of(pod: &Pod) -> Option<Timestamp> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.first()?;
    Some(container.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)
}

fn state_of(pod: &Pod) -> String {
    let waiting =
        || pod.status.as_ref()?.container_statuses.as_ref()?.first()?.state.as_ref()?.waiting.as_ref()?.reason.clone();
    let [namespace, name] =
        [&pod.metadata.namespace, &pod.metadata.name].map(|text| text.as_deref().unwrap_or_default());
    format!(
        "its pod {namespace}/{name} is {}",
        waiting().map_or_else(|| "not Ready".into(), |reason| format!("in {reason}"))
    )
}
