//! The devices on offer, and what is left of them, counted as the scheduler counts.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpudra_controller::{pods_of, results_of};
use gpudra_model::{Dialect, Quantity};
use k8s_openapi::{
    api::resource::v1::{Device, ResourceClaim, ResourceSlice},
    apimachinery::pkg::api::resource::Quantity as ApiQuantity,
};

use crate::Snapshot;

pub(crate) type Amounts = BTreeMap<String, ApiQuantity>;

pub(crate) struct Market<'a> {
    pub(crate) offers: Vec<Offer<'a>>,
    pub(crate) holdings: Vec<Holding<'a>>,
    /// How much there is of each thing that devices compete for.
    limits: Vec<u64>,
}

pub(crate) struct Offer<'a> {
    /// `None` for a device of another driver that several nodes can reach.
    pub(crate) node: Option<&'a str>,
    pub(crate) driver: &'a str,
    pub(crate) device: &'a Device,
    pub(crate) is_ours: bool,
    /// One claim has it to itself.
    pub(crate) is_taken: bool,
    /// Indices of limits: the device itself, each of its capacities, and the counters that its first holder pays.
    itself: usize,
    capacities: Vec<(&'a String, usize)>,
    counters: Vec<(usize, u64)>,
}

pub(crate) struct Holding<'a> {
    pub(crate) offer: usize,
    pub(crate) claim: &'a ResourceClaim,
    pub(crate) consumed: Option<&'a Amounts>,
}

/// How much of each limit is used. One that is absent is untouched.
#[derive(Clone, Default)]
pub(crate) struct Used(HashMap<usize, u64>);

pub(crate) fn amount(quantity: &ApiQuantity) -> u64 {
    quantity.0.parse().map_or(0, |Quantity(amount)| amount)
}

impl<'a> Market<'a> {
    pub(crate) fn new(snapshot: &'a Snapshot) -> Self {
        let mut market = Self { offers: Vec::new(), holdings: Vec::new(), limits: Vec::new() };
        let (slices, mut counters, mut by_name) = (current(&snapshot.slices), HashMap::new(), HashMap::new());
        for spec in slices.iter().map(|slice| &slice.spec) {
            for set in spec.shared_counters.iter().flatten() {
                for (name, counter) in &set.counters {
                    counters.insert((&spec.pool.name, &set.name, name), market.add_limit(amount(&counter.value)));
                }
            }
        }
        for (spec, device) in
            slices.iter().flat_map(|slice| slice.spec.devices.iter().flatten().map(|device| (&slice.spec, device)))
        {
            let is_pooled = device.allow_multiple_allocations == Some(true);
            let capacities = device.capacity.iter().flatten().filter(|_| is_pooled);
            let consumed = device.consumes_counters.iter().flatten().flat_map(|set| {
                let counters = &counters;
                set.counters.iter().filter_map(move |(name, counter)| {
                    Some((*counters.get(&(&spec.pool.name, &set.counter_set, name))?, amount(&counter.value)))
                })
            });
            let offer = Offer {
                node: spec.node_name.as_deref(),
                driver: &spec.driver,
                device,
                is_ours: Dialect::of_pool(&spec.driver, &spec.pool.name).is_some(),
                is_taken: false,
                itself: market.add_limit(if is_pooled { u64::MAX } else { 1 }),
                capacities: capacities
                    .map(|(name, capacity)| (name, market.add_limit(amount(&capacity.value))))
                    .collect(),
                counters: consumed.collect(),
            };
            by_name.insert((&spec.driver, &spec.pool.name, &device.name), market.offers.len());
            market.offers.push(offer);
        }
        for claim in snapshot.claims.iter().flatten() {
            for result in results_of(claim).filter(|result| result.admin_access != Some(true)) {
                if let Some(&offer) = by_name.get(&(&result.driver, &result.pool, &result.device)) {
                    market.offers[offer].is_taken = result.share_id.is_none();
                    market.holdings.push(Holding { offer, claim, consumed: result.consumed_capacity.as_ref() });
                }
            }
        }
        market
    }

    fn add_limit(&mut self, limit: u64) -> usize {
        self.limits.push(limit);
        self.limits.len() - 1
    }

    /// What the allocated claims use, by node.
    pub(crate) fn used(&self) -> HashMap<Option<&'a str>, Used> {
        let mut by_node = HashMap::<_, Used>::new();
        for holding in &self.holdings {
            let offer = &self.offers[holding.offer];
            by_node.entry(offer.node).or_default().add(offer, holding.consumed);
        }
        by_node
    }

    /// What is used after one more claim has `offer`, if there is room for it.
    pub(crate) fn take(&self, used: &Used, offer: &Offer, asked: Option<&Amounts>) -> Option<Used> {
        let mut after = used.clone();
        after.add(offer, asked);
        offer.limits().all(|limit| after.of(limit) <= self.limits[limit]).then_some(after)
    }

    /// The pods, or else the claims, that have one of `wanted` or something that it competes with.
    pub(crate) fn rivals_for(&self, wanted: impl Iterator<Item = &'a Offer<'a>>) -> BTreeSet<String> {
        let contested: BTreeSet<_> = wanted.flat_map(Offer::limits).collect();
        let competes = |holding: &&Holding| self.offers[holding.offer].limits().any(|limit| contested.contains(&limit));
        self.holdings.iter().filter(competes).flat_map(|holding| holders(holding.claim)).collect()
    }
}

impl Offer<'_> {
    fn limits(&self) -> impl Iterator<Item = usize> {
        let capacities = self.capacities.iter().map(|&(_, limit)| limit);
        [self.itself].into_iter().chain(capacities).chain(self.counters.iter().map(|&(limit, _)| limit))
    }

    pub(crate) fn capacity(&self, name: &str) -> Option<u64> {
        Some(amount(&self.device.capacity.as_ref()?.get(name)?.value))
    }

    /// `name` may have a domain. The driver's own is implied.
    pub(crate) fn attribute(&self, name: &str) -> Option<String> {
        let name = name.strip_prefix(self.driver).and_then(|rest| rest.strip_prefix('/')).unwrap_or(name);
        let value = self.device.attributes.as_ref()?.get(name)?;
        let (number, truth) = (value.int.map(|number| number.to_string()), value.bool.map(|truth| truth.to_string()));
        value.string.clone().or_else(|| value.version.clone()).or(number).or(truth)
    }
}

/// The pods of an allocated claim, as `namespace/name`.
pub(crate) fn holders(claim: &ResourceClaim) -> Vec<String> {
    let [namespace, name] =
        [&claim.metadata.namespace, &claim.metadata.name].map(|text| text.as_deref().unwrap_or_default());
    let pods: Vec<_> = pods_of(claim).collect();
    if pods.is_empty() { vec![format!("{namespace}/{name} (a claim with no pod)")] } else { pods }
}

impl Used {
    fn of(&self, limit: usize) -> u64 {
        self.0.get(&limit).copied().unwrap_or(0)
    }

    fn add(&mut self, offer: &Offer, asked: Option<&Amounts>) {
        let is_first = self.of(offer.itself) == 0;
        let consumed = offer.capacities.iter().filter_map(|&(name, limit)| {
            let capacity = offer.device.capacity.as_ref()?.get(name)?;
            let default = capacity.request_policy.as_ref().and_then(|policy| policy.default.as_ref());
            Some((limit, amount(asked.and_then(|asked| asked.get(name)).or(default).unwrap_or(&capacity.value))))
        });
        for (limit, more) in
            consumed.chain(offer.counters.iter().copied().filter(|_| is_first)).chain([(offer.itself, 1)])
        {
            self.0.insert(limit, self.of(limit).saturating_add(more));
        }
    }
}

/// Only a pool's newest generation counts.
fn current(slices: &[ResourceSlice]) -> Vec<&ResourceSlice> {
    let mut newest = HashMap::<_, i64>::new();
    for spec in slices.iter().map(|slice| &slice.spec) {
        let generation = newest.entry((&spec.driver, &spec.pool.name)).or_default();
        *generation = spec.pool.generation.max(*generation);
    }
    slices
        .iter()
        .filter(|slice| newest.get(&(&slice.spec.driver, &slice.spec.pool.name)) == Some(&slice.spec.pool.generation))
        .collect()
}
