//! Moves a GPU to its next plan, once it is out of scheduling and its last claim has ended.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use gpudra_controller::{node_users, results_on};
use gpudra_model::{Inventory, PciAddress, Problem, Reason};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use tokio::{sync::watch, time::timeout};

use crate::{claim::ClaimRef, service::Service};

/// How long the slices must have stood, so that the scheduler has seen them and written down what it had decided before.
pub(crate) const SETTLE: Duration = Duration::from_secs(3);

pub(crate) async fn run(
    service: &Service,
    mut published: watch::Receiver<Option<Arc<Inventory>>>,
    waits: &watch::Sender<Vec<Problem>>,
) {
    let mut allocated = BTreeMap::new();
    loop {
        let next_plans =
            published.borrow_and_update().as_ref().map(|inventory| inventory.next_plans.clone()).unwrap_or_default();
        if next_plans.is_empty() {
            waits.send_replace(Vec::new());
            if published.changed().await.is_err() {
                return;
            }
            continue;
        }
        let is_other = |inventory: &Option<Arc<Inventory>>| {
            inventory.as_ref().is_none_or(|inventory| inventory.next_plans != next_plans)
        };
        match timeout(SETTLE, published.wait_for(is_other)).await.map(|changed| changed.is_ok()) {
            Ok(true) => continue,
            Ok(false) => return,
            Err(_) => {}
        }

        let Ok(prepared) = service.with_ledger(|ledger| Ok(ledger.claims()?)).await else { continue };
        let holders_of = |gpu| {
            let holders = prepared.iter().filter(|claim| claim.holdings().any(|grant| grant.gpu() == Some(gpu)));
            holders.map(|claim| claim.id.path()).collect::<Vec<_>>()
        };
        let idle: Vec<_> = next_plans.keys().copied().filter(|&gpu| holders_of(gpu).is_empty()).collect();
        let checked = check_allocations(service, &idle, &mut allocated).await;

        let mut problems = Vec::new();
        for (gpu, plan) in next_plans {
            let cause = match (holders_of(gpu), allocated.get(&gpu), &checked) {
                (holders, ..) if !holders.is_empty() => format!("it waits for claims {}", holders.join(", ")),
                (_, _, Err(cause)) => format!("it cannot tell whether a claim is allocated: {cause}"),
                (_, Some(claim), _) => {
                    format!("it waits for claim {}, which is allocated and not prepared", claim.path())
                }
                _ => match service.with_ledger(move |ledger| ledger.adopt(gpu, plan)).await {
                    Ok(()) => continue,
                    Err(error) => error.to_string(),
                },
            };
            problems.push(Problem::new(Reason::Reconfiguring, format!("its policy has changed, and {cause}")).on(gpu));
        }
        waits.send_replace(problems);
    }
}

/// Leaves in `allocated` one claim for each of `gpus` that has any.
///
/// It searches only when a GPU has no known claim left, which is normally once for each change of policy.
async fn check_allocations(
    service: &Service,
    gpus: &[PciAddress],
    allocated: &mut BTreeMap<PciAddress, ClaimRef>,
) -> Result<(), String> {
    let gpus_of = |claim: &ResourceClaim| -> Vec<_> {
        let holdings = results_on(&service.node, claim)
            .map(|(_, result)| result)
            .filter(|result| result.admin_access != Some(true));
        holdings.filter_map(|result| PciAddress::from_device_name(&result.device)).collect()
    };
    for (gpu, claim) in std::mem::take(allocated) {
        if gpus.contains(&gpu) && service.fetch(&claim).await.is_ok_and(|resource| gpus_of(&resource).contains(&gpu)) {
            allocated.insert(gpu, claim);
        }
    }
    if gpus.iter().all(|gpu| allocated.contains_key(gpu)) {
        return Ok(());
    }

    for claim in node_users(&service.client, &service.node, |_, _| false, true).await?.claims {
        let (namespace, uid) = (claim.namespace().unwrap_or_default(), claim.uid().unwrap_or_default());
        let id = ClaimRef::try_from(gpudra_proto::dra::Claim { namespace, uid, name: claim.name_any() });
        let id = id.map_err(|error| error.to_string())?;
        allocated.extend(gpus_of(&claim).into_iter().map(|gpu| (gpu, id.clone())));
    }
    Ok(())
}
