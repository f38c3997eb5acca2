//! Whether a new claim may have what the scheduler gave it. The scheduler's view can be out of date; this one is not.

use std::collections::BTreeMap;

use gpudra_model::{Device, Inventory, Limits};

use crate::{
    allocation::{Allocation, Ask},
    checkpoint::Checkpoint,
    claim::{Claim, ClaimRef, Grant},
    error::ClaimError,
};

pub(super) fn admit(
    allocation: &Allocation,
    checkpoint: &Checkpoint,
    inventory: &Inventory,
) -> Result<Claim, ClaimError> {
    let mut claim = Claim { id: allocation.id.clone(), grants: Vec::new() };
    for ask in &allocation.asks {
        let device = inventory.device(&ask.grant.device).filter(|device| inventory.gpus.contains_key(&device.gpu));
        let device = device.ok_or_else(|| absence(&ask.grant, inventory))?;
        let mut grant = ask.grant.clone();
        if !grant.admin {
            let others = checkpoint.holders(device.gpu).filter(|other| other.id.uid != claim.id.uid);
            let held = others.chain([&claim]).flat_map(|holder| holder.holdings().map(move |held| (&holder.id, held)));
            let held: Vec<_> = held.filter(|(_, held)| held.gpu() == Some(device.gpu)).collect();
            check_free(device, &held, inventory)?;
            grant.limits = limits(ask, device, &held, inventory)?;
        }
        claim.grants.push(grant);
    }

    // Limits reach a container as variables that speak of its first GPU.
    for grant in claim.grants.iter().filter(|grant| grant.limits.mps || grant.limits.mask.is_some()) {
        if claim.grants.iter().filter(|other| other.request == grant.request).count() > 1 {
            let cause = "the strategy MPS takes one device for each request and container".into();
            return Err(ClaimError::Limits { request: grant.request.clone(), device: grant.device.clone(), cause });
        }
    }
    Ok(claim)
}

/// Why a grant's device is not there to be had.
pub(super) fn absence(grant: &Grant, inventory: &Inventory) -> ClaimError {
    let explanation = grant.gpu().and_then(|gpu| inventory.fault_of(gpu));
    explanation.map_or_else(|| ClaimError::UnknownDevice(grant.device.clone()), |problem| problem.clone().into())
}

/// `held` is every holding on the same GPU.
fn check_free(wanted: &Device, held: &[(&ClaimRef, &Grant)], inventory: &Inventory) -> Result<(), ClaimError> {
    let refuse = |holder: &ClaimRef| Err(ClaimError::Held { device: wanted.name.clone(), holder: holder.clone() });
    let (mut on_gpu, mut sharers) = (BTreeMap::from([(&wanted.name, wanted)]), 1);
    for &(holder, grant) in held {
        // One that has been repartitioned away may overlap anything.
        let Some(device) = inventory.device(&grant.device) else { return refuse(holder) };
        let can_coexist = match (wanted.share, device.share) {
            _ if device.unit != wanted.unit => device.partition.is_some() && wanted.partition.is_some(),
            (Some(share), Some(_)) => {
                sharers += 1;
                sharers <= share.count && (share.pooled || device.name != wanted.name)
            }
            _ => false,
        };
        on_gpu.insert(&device.name, device);
        if !can_coexist || !counters_suffice(on_gpu.values().copied(), inventory) {
            return refuse(holder);
        }
    }
    Ok(())
}

fn counters_suffice<'a>(devices: impl Iterator<Item = &'a Device>, inventory: &Inventory) -> bool {
    let mut used = BTreeMap::<_, u64>::new();
    for (set, uses) in devices.filter_map(|device| device.consumes.as_ref()) {
        uses.iter().for_each(|(counter, amount)| *used.entry((set, counter)).or_default() += amount);
    }
    used.into_iter().all(|((set, counter), amount)| {
        inventory.counter_sets.get(set).and_then(|set| set.get(counter)) >= Some(&amount)
    })
}

fn limits(
    ask: &Ask,
    device: &Device,
    held: &[(&ClaimRef, &Grant)],
    inventory: &Inventory,
) -> Result<Limits, ClaimError> {
    let on_unit = |grant: &Grant| inventory.device(&grant.device).is_some_and(|other| other.unit == device.unit);
    let neighbours: Vec<_> = held.iter().filter(|(_, grant)| on_unit(grant)).collect();
    let their_limits: Vec<_> = neighbours.iter().map(|(_, grant)| &grant.limits).collect();
    let limits = ask.sharing(device).and_then(|sharing| Limits::resolve(sharing, device, ask.memory, &their_limits));
    let limits = limits.map_err(|cause| ClaimError::Limits {
        request: ask.grant.request.clone(),
        device: device.name.clone(),
        cause,
    })?;
    match neighbours.iter().find_map(|(other, grant)| Some((*other, limits.conflict(&grant.limits)?))) {
        Some((other, cause)) => {
            Err(ClaimError::Conflict { device: device.name.clone(), other: Box::new(other.clone()), cause })
        }
        None => Ok(limits),
    }
}
