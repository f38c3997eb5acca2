//! Each node's GPUs: how they are cut up now, and who has each part.

use std::{cmp::Reverse, collections::BTreeMap};

use gpudra_controller::results_on;
use gpudra_model::{PciAddress, Problem, Share};
use serde::Serialize;

use crate::{
    Snapshot,
    market::{Holding, Market, Offer, Used, amount, holders},
    reports,
};

#[derive(Default, Serialize)]
pub struct NodeStatus {
    pub name: String,
    pub gpus: Vec<GpuStatus>,
    /// Each with its cure.
    pub problems: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuStatus {
    pub name: String,
    /// `None` for a GPU that is out of the slices.
    pub model: Option<String>,
    /// `Healthy`, or the reason why it takes no new claims.
    pub health: String,
    pub memory: u64,
    pub free_memory: u64,
    /// Those that are held, then the largest that could still be claimed together.
    pub parts: Vec<Part>,
}

/// The whole GPU, a partition or a share.
#[derive(Clone, Serialize)]
pub struct Part {
    pub device: String,
    pub memory: u64,
    /// As `namespace/name`. A free part has none.
    pub pods: Vec<String>,
}

impl GpuStatus {
    pub const HEALTHY: &str = "Healthy";
}

pub fn status(snapshot: &Snapshot) -> Vec<NodeStatus> {
    let market = Market::new(snapshot);
    let place = |offer: &Offer<'_>| {
        offer.node.map(str::to_owned).zip(PciAddress::from_device_name(&offer.device.name)).filter(|_| offer.is_ours)
    };
    let mut gpus = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for offer in &market.offers {
        place(offer).into_iter().for_each(|place| gpus.entry(place).or_default().0.push(offer));
    }
    for holding in &market.holdings {
        place(&market.offers[holding.offer])
            .into_iter()
            .for_each(|place| gpus.entry(place).or_default().1.push(holding));
    }

    let (mut nodes, used) = (BTreeMap::<String, NodeStatus>::new(), market.used());
    for ((node, gpu), (offers, holdings)) in gpus {
        let used = used.get(&Some(node.as_str())).cloned().unwrap_or_default();
        nodes.entry(node).or_default().gpus.push(published(&market, gpu, offers, &holdings, used));
    }
    for (name, state) in reports::unready(snapshot) {
        nodes.entry(name.into()).or_default().problems.push(format!("gpudra is not ready: {state}."));
    }
    for (name, problems) in reports::open_problems(snapshot) {
        let node = nodes.entry(name.into()).or_default();
        for problem in problems {
            let is_shown = |gpu: &GpuStatus| node.gpus.iter().any(|shown| shown.name == gpu.name);
            node.gpus.extend(withdrawn(snapshot, name, &problem).filter(|gpu| !is_shown(gpu)));
            node.problems.push(format!("{}: {problem}", problem.reason.name()));
        }
        node.gpus.sort_by(|one, other| one.name.cmp(&other.name));
    }
    nodes.into_iter().map(|(name, node)| NodeStatus { name, ..node }).collect()
}

fn published(
    market: &Market,
    gpu: PciAddress,
    mut offers: Vec<&Offer>,
    holdings: &[&Holding],
    mut used: Used,
) -> GpuStatus {
    let memory_of = |offer: &Offer| offer.capacity("memory").unwrap_or(0);
    let held = |holding: &&Holding| {
        let offer = &market.offers[holding.offer];
        let consumed = holding.consumed.and_then(|consumed| consumed.get("memory")).map(amount);
        Part {
            device: offer.device.name.clone(),
            memory: consumed.unwrap_or(memory_of(offer)),
            pods: holders(holding.claim),
        }
    };
    let mut parts: Vec<_> = holdings.iter().map(held).collect();
    parts.sort_by(|one, other| one.device.cmp(&other.device));

    offers.sort_by_key(|offer| (!offer.device.name.contains("-share"), Reverse(memory_of(offer))));
    for offer in &offers {
        let free = |memory| Part { device: offer.device.name.clone(), memory, pods: Vec::new() };
        let theirs = || parts.iter().filter(|part| part.device == offer.device.name);
        let shares =
            offer.capacity("shares").map(|all| all.min(Share::MOST.into()).saturating_sub(theirs().count() as u64));
        let memory_left = memory_of(offer).saturating_sub(theirs().map(|part| part.memory).sum());
        let (after, is_begun) = (market.take(&used, offer, None), theirs().next().is_some());
        match shares {
            Some(shares) if after.is_some() || is_begun => {
                parts.extend((0..shares).map(|_| free(memory_left / shares)))
            }
            _ => parts.extend(after.is_some().then(|| free(memory_left))),
        }
        used = after.unwrap_or(used);
    }

    let taint = offers
        .iter()
        .flat_map(|offer| offer.device.taints.iter().flatten())
        .filter(|taint| taint.effect != "None")
        .max_by_key(|taint| &taint.key);
    let total = |is_counted: fn(&&Part) -> bool| {
        parts.iter().filter(is_counted).map(|part| part.memory).fold(0, u64::saturating_add)
    };
    GpuStatus {
        name: gpu.gpu_name(),
        model: offers.iter().find_map(|offer| offer.attribute("productName").or_else(|| offer.attribute("model"))),
        health: taint.map_or(GpuStatus::HEALTHY.into(), |taint| taint.value.clone().unwrap_or(taint.key.clone())),
        memory: total(|_| true).max(offers.iter().map(|offer| memory_of(offer)).max().unwrap_or(0)),
        free_memory: if taint.is_some() { 0 } else { total(|part| part.pods.is_empty()) },
        parts,
    }
}

/// Without device taints, a GPU that takes no new claims is known only from Events, and from the claims that have it.
fn withdrawn(snapshot: &Snapshot, node: &str, problem: &Problem) -> Option<GpuStatus> {
    let (gpu, mut parts) = (problem.gpu?, Vec::new());
    for claim in snapshot.claims.iter().flatten() {
        let results = results_on(node, claim)
            .map(|(_, result)| result)
            .filter(|result| PciAddress::from_device_name(&result.device) == Some(gpu));
        parts.extend(results.map(|result| Part { device: result.device.clone(), memory: 0, pods: holders(claim) }));
    }
    Some(GpuStatus {
        name: gpu.gpu_name(),
        model: None,
        health: problem.reason.name().into(),
        memory: 0,
        free_memory: 0,
        parts,
    })
}
