//! Gathers what every part says is wrong, and decides whether the node is Ready.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::select_all;
use gpudra_model::{Inventory, PciAddress, Problem, Reason};
use tokio::sync::watch;

#[derive(Clone)]
pub struct Status {
    inventory: watch::Receiver<Option<Arc<Inventory>>>,
    parts: Vec<watch::Receiver<Vec<Problem>>>,
}

impl Status {
    pub fn new(inventory: watch::Receiver<Option<Arc<Inventory>>>, parts: Vec<watch::Receiver<Vec<Problem>>>) -> Self {
        Self { inventory, parts }
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.borrow().clone().unwrap_or_default()
    }

    pub fn problems(&self) -> BTreeSet<Problem> {
        let of_parts = self.parts.iter().flat_map(|part| part.borrow().clone());
        of_parts.chain(self.inventory().problems.iter().cloned()).collect()
    }

    /// One bad GPU beside a good one leaves the node Ready.
    pub fn is_ready(&self) -> bool {
        !self.inventory().nothing_works && !self.problems().iter().any(|problem| problem.reason.stops_every_claim())
    }

    /// Logs each problem once when it begins and once when it ends, and keeps `lasting` equal to those that are worth an
    /// Event.
    pub async fn announce(mut self, lasting: &watch::Sender<BTreeSet<Problem>>) {
        loop {
            let logged = lasting.borrow().clone();
            let mut current = self.problems();
            current.retain(|problem| problem.reason != Reason::Starting);
            current.difference(&logged).for_each(log_beginning);
            logged.difference(&current).for_each(log_end);
            if current != logged {
                lasting.send_replace(current);
            }
            if self.changed().await.is_err() {
                return;
            }
        }
    }

    async fn changed(&mut self) -> Result<(), watch::error::RecvError> {
        let any_part = select_all(self.parts.iter_mut().map(|part| Box::pin(part.changed())));
        tokio::select! {
            (changed, ..) = any_part => changed,
            changed = self.inventory.changed() => changed,
        }
    }
}

fn log_beginning(problem: &Problem) {
    let reason = problem.reason.name();
    let gpu = problem.gpu.map(PciAddress::gpu_name);
    if problem.reason.is_notice() {
        tracing::info!(reason, gpu, "{problem}");
    } else {
        tracing::warn!(reason, gpu, "{problem}");
    }
}

fn log_end(problem: &Problem) {
    let gpu = problem.gpu.map(PciAddress::gpu_name);
    tracing::info!(reason = problem.reason.name(), gpu, "over: {}", problem.cause);
}
