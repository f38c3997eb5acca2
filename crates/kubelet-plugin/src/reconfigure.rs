//! Moves a GPU to its next plan, once it is out of scheduling and its last claim has ended.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use gpudra_controller::{ClaimSearch, find_node_users, results_on};
use gpudra_model::{Inventory, PciAddress, Plan, Problem, Reason, cause_chain};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tokio::{sync::watch, time::timeout};

use crate::{
    claim::{Claim, ClaimRef},
    error::ClaimError,
    service::Service,
};

/// How long the slices must have stood, so that the scheduler has seen them and written down what it had decided before.
pub(crate) const SETTLE: Duration = Duration::from_secs(3);

type Plans = BTreeMap<PciAddress, Plan>;
/// For each GPU that has any, one claim that is allocated on it and not prepared.
type Allocated = BTreeMap<PciAddress, ClaimRef>;

/// `published` is the inventory that the scheduler sees. `waits` says what each GPU is waiting for.
pub(crate) async fn run(
    service: &Service,
    mut published: watch::Receiver<Option<Arc<Inventory>>>,
    waits: &watch::Sender<Vec<Problem>>,
) {
    let mut allocated = Allocated::new();
    loop {
        let next_plans = next_plans_in(published.borrow_and_update().as_deref());
        if next_plans.is_empty() {
            waits.send_replace(Vec::new());
            if published.changed().await.is_err() {
                return;
            }
            continue;
        }

        let plans_change = published.wait_for(|inventory| next_plans_in(inventory.as_deref()) != next_plans);
        let has_changed = timeout(SETTLE, plans_change).await.map(|changed| changed.is_ok());
        match has_changed {
            Ok(true) => continue,
            Ok(false) => return,
            Err(_settled) => waits.send_replace(adopt_where_idle(service, next_plans, &mut allocated).await),
        };
    }
}

fn next_plans_in(inventory: Option<&Inventory>) -> Plans {
    inventory.map(|inventory| inventory.next_plans.clone()).unwrap_or_default()
}

/// Gives a problem for each GPU that has to go on waiting.
async fn adopt_where_idle(service: &Service, next_plans: Plans, allocated: &mut Allocated) -> Vec<Problem> {
    let prepared = match service.with_ledger(|ledger| Ok(ledger.claims()?)).await {
        Ok(prepared) => prepared,
        Err(error) => return next_plans.into_keys().map(|gpu| waiting(gpu, &error.to_string())).collect(),
    };
    let idle: Vec<_> = next_plans.keys().copied().filter(|&gpu| holders_of(gpu, &prepared).is_empty()).collect();
    let checked = check_allocations(service, &idle, allocated).await;

    let mut problems = Vec::new();
    for (gpu, plan) in next_plans {
        let holders = holders_of(gpu, &prepared);
        let cause = if !holders.is_empty() {
            format!("it waits for claims {}", holders.join(", "))
        } else if let Err(error) = &checked {
            format!("it cannot tell whether a claim is allocated: {}", without_cure(error))
        } else if let Some(claim) = allocated.get(&gpu) {
            format!("it waits for claim {}, which is allocated and not prepared", claim.path())
        } else if let Err(error) = service.with_ledger(move |ledger| ledger.adopt(gpu, plan)).await {
            error.to_string()
        } else {
            continue;
        };
        problems.push(waiting(gpu, &cause));
    }
    problems
}

fn waiting(gpu: PciAddress, cause: &str) -> Problem {
    Problem::new(Reason::Reconfiguring, format!("its policy or the cluster's features have changed, and {cause}"))
        .on(gpu)
}

/// The cure for a claim's failed request is the kubelet's retry, which does not apply here.
fn without_cure(error: &ClaimError) -> String {
    match error {
        ClaimError::Unreachable(request) => cause_chain(request),
        other => other.to_string(),
    }
}

fn holders_of(gpu: PciAddress, prepared: &[Claim]) -> Vec<String> {
    let holders = prepared.iter().filter(|claim| claim.holdings_on(gpu).next().is_some());
    holders.map(|claim| claim.id.path()).collect()
}

/// Brings `allocated` up to date for `gpus`.
///
/// It searches only when a GPU has no known claim left, which is normally once for each change of policy.
async fn check_allocations(
    service: &Service,
    gpus: &[PciAddress],
    allocated: &mut Allocated,
) -> Result<(), ClaimError> {
    for (gpu, claim) in mem::take(allocated) {
        let has_gpu = |resource: ResourceClaim| gpus_held_by(&resource, &service.node).contains(&gpu);
        // A claim that cannot be fetched is dropped here, and the search below then decides.
        if gpus.contains(&gpu) && service.fetch(&claim).await.is_ok_and(has_gpu) {
            allocated.insert(gpu, claim);
        }
    }
    if gpus.iter().all(|gpu| allocated.contains_key(gpu)) {
        return Ok(());
    }

    let users = find_node_users(&service.client, &service.node, |_, _| false, ClaimSearch::AlsoUnbound).await?;
    for resource in users.claims {
        let id = ClaimRef::try_from(gpudra_proto::dra::Claim {
            namespace: resource.namespace().unwrap_or_default(),
            uid: resource.uid().unwrap_or_default(),
            name: resource.name_any(),
        })?;
        for gpu in gpus_held_by(&resource, &service.node) {
            allocated.insert(gpu, id.clone());
        }
    }
    Ok(())
}

fn gpus_held_by(claim: &ResourceClaim, node: &str) -> Vec<PciAddress> {
    let holdings = results_on(node, claim).map(|(_, result)| result).filter(|result| result.admin_access != Some(true));
    holdings.filter_map(|result| PciAddress::from_device_name(&result.device)).collect()
}
