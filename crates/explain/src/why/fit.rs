//! Searches for an allocation as the scheduler does, with some of its rules set aside. The rule that makes the
//! difference is the cause.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    ptr,
};

use k8s_openapi::api::resource::v1::{DeviceTaint, DeviceToleration};

use super::requests::Wish;
use crate::market::{Market, Offer, Used};

/// How many devices one search may try on one node.
const BUDGET: u32 = 50_000;

/// A wish, with the devices that its selectors pick.
pub(super) struct Candidates<'a> {
    pub(super) wish: &'a Wish<'a>,
    pub(super) offers: Vec<&'a Offer<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Respect {
    pub(super) taints: bool,
    pub(super) claims: bool,
    pub(super) constraints: bool,
}

type Requests<'a> = Vec<Vec<Candidates<'a>>>;
type Pick<'a> = (&'a Wish<'a>, &'a Offer<'a>);

pub(super) struct Search<'a> {
    market: &'a Market<'a>,
    used: HashMap<Option<&'a str>, Used>,
    nodes: BTreeMap<&'a str, Requests<'a>>,
    budget: Cell<u32>,
}

impl<'a> Candidates<'a> {
    pub(super) fn barring_taint(&self, offer: &Offer<'a>) -> Option<&'a DeviceTaint> {
        let tolerates = |toleration: &DeviceToleration, taint: &DeviceTaint| {
            toleration.effect.as_ref().is_none_or(|effect| *effect == taint.effect)
                && toleration.key.as_ref().is_none_or(|key| *key == taint.key)
                && (toleration.operator.as_deref() == Some("Exists") || toleration.value == taint.value)
        };
        let is_tolerated =
            |taint| self.wish.terms.tolerations.iter().flatten().any(|toleration| tolerates(toleration, taint));
        offer.device.taints.iter().flatten().find(|taint| taint.effect != "None" && !is_tolerated(taint))
    }

    fn count(&self) -> usize {
        match self.wish.terms.allocation_mode.as_deref() {
            Some("All") => self.offers.len().max(1),
            _ => self.wish.terms.count.and_then(|count| count.try_into().ok()).unwrap_or(1),
        }
    }
}

impl<'a> Search<'a> {
    pub(super) fn new(market: &'a Market<'a>, requests: &[Vec<Candidates<'a>>]) -> Self {
        // Each node starts with the devices that all nodes can reach.
        let anywhere = |one: &Candidates<'a>| Candidates {
            wish: one.wish,
            offers: one.offers.iter().copied().filter(|offer| offer.node.is_none()).collect(),
        };
        let start = || requests.iter().map(|wishes| wishes.iter().map(anywhere).collect()).collect::<Requests>();
        let mut nodes = BTreeMap::new();
        for (request, wishes) in requests.iter().enumerate() {
            for (wish, &offer) in
                wishes.iter().enumerate().flat_map(|(wish, one)| one.offers.iter().map(move |offer| (wish, offer)))
            {
                offer
                    .node
                    .into_iter()
                    .for_each(|node| nodes.entry(node).or_insert_with(start)[request][wish].offers.push(offer));
            }
        }
        if nodes.is_empty() {
            nodes.insert("", start());
        }
        Self { market, used: market.used(), nodes, budget: Cell::default() }
    }

    /// `None` if the search gave up.
    pub(super) fn fits(&self, respect: Respect) -> Option<bool> {
        let (nothing, mut gave_up) = (Used::default(), false);
        for (&node, requests) in &self.nodes {
            self.budget.set(BUDGET);
            let used = self.used.get(&Some(node)).filter(|_| respect.claims).unwrap_or(&nothing);
            if self.serve(requests, used, &mut Vec::new(), respect) {
                return Some(true);
            }
            gave_up |= self.budget.get() == 0;
        }
        (!gave_up).then_some(false)
    }

    /// For a pod that would not fit on empty nodes either: why, and by how many devices at least.
    pub(super) fn shortage(&self) -> (String, usize) {
        let lasts = || self.nodes.values().map(|requests| requests.iter().filter_map(|wishes| wishes.last()));
        let short = lasts().next().into_iter().flatten().enumerate().find_map(|(request, one)| {
            let most = lasts().filter_map(|mut node| Some(node.nth(request)?.offers.len())).max()?;
            let (name, count) = (&one.wish.terms.name, one.count());
            (count > most).then(|| {
                (
                    format!("Request {name} is for {count} devices, and no node has more than {most} that match"),
                    count - most,
                )
            })
        });
        short.unwrap_or_else(|| ("No node has room for all that it asks for at once, even when idle".into(), 1))
    }

    fn serve(
        &self,
        requests: &[Vec<Candidates<'a>>],
        used: &Used,
        picks: &mut Vec<Pick<'a>>,
        respect: Respect,
    ) -> bool {
        let Some((wishes, later)) = requests.split_first() else { return true };
        wishes.iter().any(|one| {
            let is_open = |offer: &&Offer<'a>| {
                (!respect.taints || one.barring_taint(offer).is_none()) && self.take(used, one.wish, offer).is_some()
            };
            let open: Vec<_> = one.offers.iter().copied().filter(is_open).collect();
            self.pick(one.wish, &open, one.count(), (used, picks, respect), later)
        })
    }

    fn pick(
        &self,
        wish: &'a Wish<'a>,
        open: &[&'a Offer<'a>],
        count: usize,
        (used, picks, respect): (&Used, &mut Vec<Pick<'a>>, Respect),
        later: &[Vec<Candidates<'a>>],
    ) -> bool {
        if count == 0 {
            return self.serve(later, used, picks, respect);
        }
        (0..(open.len() + 1).saturating_sub(count)).any(|index| {
            let offer = open[index];
            let is_allowed = self.budget.replace(self.budget.get().saturating_sub(1)) > 0
                && (!respect.constraints || meets_constraints(wish, offer, picks));
            let Some(after) = is_allowed.then(|| self.take(used, wish, offer)).flatten() else { return false };
            picks.push((wish, offer));
            let fits = self.pick(wish, &open[index + 1..], count - 1, (&after, picks, respect), later);
            picks.pop();
            fits
        })
    }

    fn take(&self, used: &Used, wish: &Wish, offer: &Offer) -> Option<Used> {
        let asked = wish.terms.capacity.as_ref().and_then(|capacity| capacity.requests.as_ref());
        if wish.admin { Some(used.clone()) } else { self.market.take(used, offer, asked) }
    }
}

fn meets_constraints(wish: &Wish, offer: &Offer, picks: &[Pick]) -> bool {
    wish.constraints.iter().all(|&constraint| {
        let must_match = constraint.match_attribute.is_some();
        let Some(name) = constraint.match_attribute.as_ref().or(constraint.distinct_attribute.as_ref()) else {
            return true;
        };
        let mut tied =
            picks.iter().filter(|(other, _)| other.constraints.iter().any(|&theirs| ptr::eq(theirs, constraint)));
        let value = offer.attribute(name);
        value.is_some() && tied.all(|(_, other)| (other.attribute(name) == value) == must_match)
    })
}
