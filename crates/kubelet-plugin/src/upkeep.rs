//! The two loops that keep the CDI specs and the GPUs equal to the checkpoint, whatever happens to them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use gpudra_model::{Inventory, PciAddress, Problem, Reason, cause_chain};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use crate::{error::ClaimError, service::Service};

/// The kubelet does not prepare a running pod's claims again, but the runtime reads their specs at each restart of a
/// container. An instance that does not lead only follows the checkpoint.
pub(crate) async fn keep_specs_current(
    service: &Service,
    period: Duration,
    mut leading: watch::Receiver<bool>,
    problems: &watch::Sender<Vec<Problem>>,
) {
    // The first survey waits for this, to know which GPUs are held.
    if let Err(error) = service.with_ledger(|ledger| Ok(ledger.open()?)).await {
        problems.send_modify(|problems| problems.push(problem_of(error)));
    }
    service.first_survey().await;

    let mut inventory = service.inventory.clone();
    loop {
        inventory.mark_unchanged();
        let is_leading = *leading.borrow_and_update();
        let check = service.with_ledger(move |ledger| {
            if is_leading {
                return Ok(ledger.refresh_specs());
            }
            Ok(Vec::from_iter(ledger.open().err()))
        });
        problems.send_replace(check.await.unwrap_or_else(|error| vec![problem_of(error)]));
        tokio::select! {
            () = next_round(&mut inventory, &service.specs_need_check, period) => {}
            Ok(()) = leading.changed() => {}
        }
    }
}

/// Each GPU is tidied on a thread of its own, so that one that hangs holds up no other.
pub(crate) async fn keep_gpus_tidy(service: &Service, period: Duration, problems: &watch::Sender<Vec<Problem>>) {
    service.first_survey().await;
    let mut inventory = service.inventory.clone();
    let tidy = async |gpu| (gpu, service.with_ledger(move |ledger| Ok(ledger.tidy(gpu)?)).await);
    let mut running = FuturesUnordered::new();
    // For each GPU that is being tidied: whether a later round has asked for it too.
    let mut is_due_again = BTreeMap::new();
    let mut of_gpus: BTreeMap<PciAddress, Problem> = BTreeMap::new();

    loop {
        inventory.mark_unchanged();
        let recorded = service.with_ledger(|ledger| Ok(ledger.record_first_plans()?)).await;
        let (untidy, of_checkpoint) = match service.with_ledger(|ledger| Ok(ledger.untidy_gpus()?)).await {
            Ok(untidy) => (untidy, recorded.err().map(problem_of)),
            Err(error) => (Default::default(), Some(problem_of(error))),
        };
        of_gpus.retain(|gpu, _| untidy.contains(gpu));
        for gpu in untidy {
            let is_running = is_due_again.contains_key(&gpu);
            is_due_again.insert(gpu, is_running);
            if !is_running {
                running.push(tidy(gpu));
            }
        }

        let mut next_round = std::pin::pin!(next_round(&mut inventory, &service.gpus_need_check, period));
        loop {
            problems.send_replace(of_checkpoint.iter().chain(of_gpus.values()).cloned().collect());
            let (gpu, outcome) = tokio::select! {
                () = &mut next_round => break,
                Some(finished) = running.next() => finished,
            };
            match outcome {
                Ok(()) => of_gpus.remove(&gpu),
                Err(error) => of_gpus.insert(gpu, problem_of(error)),
            };
            if is_due_again.remove(&gpu) == Some(true) {
                is_due_again.insert(gpu, false);
                running.push(tidy(gpu));
            }
        }
    }
}

async fn next_round(inventory: &mut watch::Receiver<Option<Arc<Inventory>>>, call: &Notify, period: Duration) {
    tokio::select! {
        Ok(()) = inventory.changed() => {}
        () = call.notified() => {}
        () = sleep(period) => {}
    }
}

/// Upkeep concerns no one claim, so its errors are the node's, unless its thread has panicked.
fn problem_of(error: ClaimError) -> Problem {
    match error {
        ClaimError::Node(problem) => problem,
        other => Problem::new(Reason::SetupFailed, cause_chain(&other)),
    }
}
