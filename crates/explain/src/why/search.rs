//! Searches for an allocation as the scheduler does, with some of its rules set aside. The rule that makes the
//! difference is the cause.

use std::{
    collections::{BTreeMap, HashMap},
    ptr,
};

use gpudra_controller::tolerates_published;
use k8s_openapi::api::resource::v1::{DeviceConstraint, DeviceTaint};

use super::requests::Alternative;
use crate::catalog::{Catalog, PublishedDevice, Used};

/// How many devices one search may try on one node.
const MAX_TRIES: u32 = 50_000;

/// An alternative, with the devices that its selectors pick.
#[derive(Clone)]
pub(super) struct Candidates<'a> {
    pub(super) alternative: &'a Alternative<'a>,
    pub(super) devices: Vec<&'a PublishedDevice<'a>>,
}

/// One entry for each of a request's alternatives, in the order of preference.
pub(super) type Request<'a> = Vec<Candidates<'a>>;

/// Which rules a search keeps to. Each level includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rules {
    /// A node has no more than its devices, capacities and counters.
    Amounts,
    Constraints,
    Taints,
    /// What other claims have is not available.
    OtherClaims,
    /// Admin access draws on counters. This and the next are faults of the scheduler.
    CountersForAdmin,
    /// A request gets no further in a slice than to its spacers.
    Spacers,
}

pub(super) struct Shortage {
    pub(super) message: String,
    /// Every node lacks at least so many.
    pub(super) devices: usize,
}

pub(super) struct Search<'a> {
    catalog: &'a Catalog<'a>,
    used_by_node: HashMap<Option<&'a str>, Used>,
    /// The pod's requests, with only the devices that each node can reach.
    requests_by_node: BTreeMap<&'a str, Vec<Request<'a>>>,
}

/// A depth-first search on one node.
struct NodeSearch<'a> {
    catalog: &'a Catalog<'a>,
    rules: Rules,
    tries_left: u32,
    picks: Vec<(&'a Alternative<'a>, &'a PublishedDevice<'a>)>,
}

impl<'a> Candidates<'a> {
    /// A taint of `device` that the alternative does not tolerate.
    pub(super) fn barring_taint(&self, device: &PublishedDevice<'a>) -> Option<&'a DeviceTaint> {
        let tolerations = self.alternative.spec.tolerations.as_deref().unwrap_or_default();
        let is_tolerated = |taint| tolerates_published(tolerations, taint);
        device.spec.taints.iter().flatten().find(|taint| taint.effect != "None" && !is_tolerated(taint))
    }

    fn count_wanted(&self) -> usize {
        let spec = &self.alternative.spec;
        match spec.allocation_mode.as_deref() {
            Some("All") => self.devices.len().max(1),
            _ => spec.count.and_then(|count| count.try_into().ok()).unwrap_or(1),
        }
    }
}

impl<'a> Search<'a> {
    pub(super) fn new(catalog: &'a Catalog<'a>, requests: &[Request<'a>]) -> Self {
        // Each node starts with the devices that all nodes can reach.
        let mut on_any_node = requests.to_vec();
        for candidates in on_any_node.iter_mut().flatten() {
            candidates.devices.retain(|device| device.node.is_none());
        }
        let mut requests_by_node = BTreeMap::new();
        for (request_index, request) in requests.iter().enumerate() {
            for (alternative_index, candidates) in request.iter().enumerate() {
                for &device in &candidates.devices {
                    let Some(node) = device.node else { continue };
                    let on_node = requests_by_node.entry(node).or_insert_with(|| on_any_node.clone());
                    on_node[request_index][alternative_index].devices.push(device);
                }
            }
        }
        if requests_by_node.is_empty() {
            requests_by_node.insert("", on_any_node);
        }
        Self { catalog, used_by_node: catalog.used_by_node(), requests_by_node }
    }

    /// Whether some node can serve all the requests. `None` if the search gave up.
    pub(super) fn fits(&self, rules: Rules) -> Option<bool> {
        let nothing = Used::default();
        let mut gave_up = false;
        for (&node, requests) in &self.requests_by_node {
            let used = match self.used_by_node.get(&Some(node)) {
                Some(used) if rules >= Rules::OtherClaims => used,
                _ => &nothing,
            };
            let mut search = NodeSearch { catalog: self.catalog, rules, tries_left: MAX_TRIES, picks: Vec::new() };
            if search.serve(requests, used) {
                return Some(true);
            }
            gave_up |= search.tries_left == 0;
        }
        if gave_up { None } else { Some(false) }
    }

    /// For a pod that would not fit on idle nodes either. Each request is judged by its last alternative.
    pub(super) fn shortage(&self) -> Shortage {
        let on_first_node = self.requests_by_node.values().next().map(Vec::as_slice).unwrap_or_default();
        for (index, request) in on_first_node.iter().enumerate() {
            let Some(last) = request.last() else { continue };
            let on_each_node = self.requests_by_node.values().filter_map(|requests| requests[index].last());
            let most = on_each_node.map(|candidates| candidates.devices.len()).max().unwrap_or(0);
            let count = last.count_wanted();
            if count > most {
                let name = &last.alternative.spec.name;
                let message =
                    format!("Request {name} is for {count} devices, and no node has more than {most} that match");
                return Shortage { message, devices: count - most };
            }
        }
        Shortage { message: "No node has room for all that it asks for at once, even when idle".into(), devices: 1 }
    }
}

impl<'a> NodeSearch<'a> {
    fn serve(&mut self, requests: &[Request<'a>], used: &Used) -> bool {
        let Some((request, later)) = requests.split_first() else { return true };
        for candidates in request {
            let mut available = candidates.devices.clone();
            if self.rules >= Rules::Taints {
                available.retain(|device| candidates.barring_taint(device).is_none());
            }
            available.retain(|device| self.take(used, candidates.alternative, device).is_some());
            // The devices that can only be among a request's first are tried first.
            available.sort_by_key(|device| device.before_spacers);
            if self.pick(candidates.alternative, &available, candidates.count_wanted(), used, later) {
                return true;
            }
        }
        false
    }

    /// Picks `count` of `available`, in such a way that the `later` requests can be served too.
    fn pick(
        &mut self,
        alternative: &'a Alternative<'a>,
        available: &[&'a PublishedDevice<'a>],
        count: usize,
        used: &Used,
        later: &[Request<'a>],
    ) -> bool {
        if count == 0 {
            return self.serve(later, used);
        }
        let position = self.picks.iter().filter(|(other, _)| ptr::eq(*other, alternative)).count();
        for (index, &device) in available.iter().enumerate() {
            if available.len() - index < count || self.tries_left == 0 {
                break;
            }
            self.tries_left -= 1;
            if self.rules >= Rules::Constraints && !alternative.constraints.iter().all(|it| self.meets(it, device)) {
                continue;
            }
            if self.rules >= Rules::Spacers && device.before_spacers.is_some_and(|count| position >= count) {
                continue;
            }
            let Some(used_with_it) = self.take(used, alternative, device) else { continue };
            self.picks.push((alternative, device));
            let fits = self.pick(alternative, &available[index + 1..], count - 1, &used_with_it, later);
            self.picks.pop();
            if fits {
                return true;
            }
        }
        false
    }

    fn take(&self, used: &Used, alternative: &Alternative, device: &PublishedDevice) -> Option<Used> {
        if !alternative.has_admin_access {
            self.catalog.take(used, device, alternative.capacity_asked())
        } else if self.rules >= Rules::CountersForAdmin {
            self.catalog.take_counters(used, device)
        } else {
            Some(used.clone())
        }
    }

    /// Whether `device` goes with the devices that were picked under the same constraint.
    fn meets(&self, constraint: &DeviceConstraint, device: &PublishedDevice) -> bool {
        let Some(name) = constraint.match_attribute.as_ref().or(constraint.distinct_attribute.as_ref()) else {
            return true;
        };
        let Some(value) = device.attribute(name) else { return false };
        // By identity, because an equal constraint of another claim ties only that claim's devices.
        let is_under_it = |other: &Alternative| other.constraints.iter().any(|&theirs| ptr::eq(theirs, constraint));
        let mut others = self.picks.iter().filter(|(other, _)| is_under_it(other)).map(|(_, it)| it.attribute(name));
        if constraint.match_attribute.is_some() {
            others.all(|other| other.as_ref() == Some(&value))
        } else {
            others.all(|other| other.as_ref() != Some(&value))
        }
    }
}
