//! Which nodes a pod's nodeSelector and node affinity allow. The scheduler's own message covers its other rules.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

/// The names of those of `nodes` on which `pod` may run.
pub(super) fn eligible_nodes<'a>(pod: &Pod, nodes: &'a [Node]) -> BTreeSet<&'a str> {
    let eligible = nodes.iter().filter(|node| pod.spec.as_ref().is_none_or(|spec| may_run_on(spec, &node.metadata)));
    eligible.filter_map(|node| node.metadata.name.as_deref()).collect()
}

fn may_run_on(pod: &PodSpec, node: &ObjectMeta) -> bool {
    let has_labels = pod.node_selector.iter().flatten().all(|(key, value)| label(node, key) == Some(value));
    has_labels && required_affinity(pod).is_none_or(|it| it.node_selector_terms.iter().any(|term| fits(term, node)))
}

fn required_affinity(pod: &PodSpec) -> Option<&NodeSelector> {
    pod.affinity.as_ref()?.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
}

/// The only field that a term can match is the node's name.
fn fits(term: &NodeSelectorTerm, node: &ObjectMeta) -> bool {
    term.match_expressions.iter().flatten().all(|rule| holds(rule, label(node, &rule.key)))
        && term.match_fields.iter().flatten().all(|rule| holds(rule, node.name.as_ref()))
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let is_listed = value.is_some_and(|value| rule.values.iter().flatten().any(|listed| listed == value));
    match rule.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "DoesNotExist" => value.is_none(),
        _ => value.is_some(),
    }
}

fn label<'a>(node: &'a ObjectMeta, key: &str) -> Option<&'a String> {
    node.labels.as_ref()?.get(key)
}
