//! Keeps a vendor's GPUs out of the slices while another plugin, or another dialect, still offers or holds any.
//!
//! Each round looks at the node's pods and claims, tells the GPUs' owners what stands in the way, and says under which
//! driver names the kubelet has to be served.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use gpudra_controller::{ClaimSearch, NodeUsers, Overlap, RequestError, find_node_users};
use gpudra_host::Host;
use gpudra_model::{Dialect, Inventory, Obstacle, Obstacles, Problem, Reason, cause_chain};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use crate::{
    claim::Claim,
    idle_limits::drop_idle_limits,
    old_holders::{ClaimedDevice, claimed_devices, holders_from_before},
    reconfigure::SETTLE,
    service::Service,
    settings::Settings,
};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Handover {
    /// The driver names under which the kubelet must be served, once that is known.
    pub(crate) served: watch::Sender<Option<BTreeSet<Dialect>>>,
    pub(crate) problems: watch::Sender<Vec<Problem>>,
}

/// What one round has found.
struct Look {
    obstacles: Obstacles,
    claimed: Vec<ClaimedDevice>,
    /// With a failure, the rest is only what is known without the API server.
    failure: Option<RequestError>,
}

impl Handover {
    /// `overlaps` says which vendors' GPUs are in slices that they must leave first.
    pub(crate) async fn run(
        &self,
        service: &Service,
        settings: &Settings,
        mut overlaps: watch::Receiver<Option<Overlap>>,
    ) {
        self.serve_prepared_claims(service).await;

        let mut last_overlap = Overlap::default();
        let mut obstacles = None;
        let mut retry = FIRST_RETRY;
        loop {
            let Ok(Some(overlap)) = overlaps.wait_for(Option::is_some).await.map(|overlap| overlap.clone()) else {
                return;
            };
            // The scheduler may still allocate from slices that have only just gone.
            if has_shrunk(&last_overlap, &overlap) {
                sleep(SETTLE).await;
            }

            let look = look(service, settings, &overlap, obstacles.as_ref()).await;
            obstacles = merge(obstacles, &look);
            self.report(&look, obstacles.is_some());
            if let Some(obstacles) = &obstacles {
                tell_owners(service, obstacles.clone(), look.failure.is_none()).await;
            }
            let serves_old_name = self.choose_names(settings, &overlap, &look.claimed);

            last_overlap = overlap;
            let time_to_look_again = async {
                if look.failure.is_some() {
                    sleep(retry).await;
                } else {
                    wait_for_cause(service, settings.check_period, serves_old_name).await;
                }
            };
            tokio::select! {
                () = time_to_look_again => {}
                _ = overlaps.wait_for(|now| now.as_ref() != Some(&last_overlap)) => {}
            }
            retry = if look.failure.is_some() { (retry * 2).min(LAST_RETRY) } else { FIRST_RETRY };
        }
    }

    /// Their pods must be able to end while the API server is away.
    async fn serve_prepared_claims(&self, service: &Service) {
        let claims = prepared_claims(service).await;
        let in_use: BTreeSet<_> = claims.iter().flat_map(|claim| &claim.grants).map(|grant| grant.dialect).collect();
        if in_use.iter().any(|dialect| !dialect.is_native()) {
            self.served.send_replace(Some(in_use));
        }
    }

    /// Until one look has succeeded, nothing is published.
    fn report(&self, look: &Look, has_ever_succeeded: bool) {
        let reason = if has_ever_succeeded { Reason::HoldersUnknown } else { Reason::SlicesNotAccepted };
        let problem = look.failure.as_ref().map(|error| {
            Problem::new(reason, format!("cannot tell whether pods from before hold GPUs: {}", cause_chain(error)))
        });
        self.problems.send_replace(Vec::from_iter(problem));
    }

    /// Gives whether a name is served only because claims still use it.
    fn choose_names(&self, settings: &Settings, overlap: &Overlap, claimed: &[ClaimedDevice]) -> bool {
        // The kubelet removes a driver's slices only while nothing is registered under its name.
        let wanted: BTreeSet<_> = settings.dialects.difference(&overlap.by_rivals).copied().map(Dialect::Of).collect();
        let mut names = wanted.clone();
        names.extend(claimed.iter().map(|device| device.dialect).filter(|dialect| !dialect.is_native()));

        let serves_old_name = names != wanted;
        if self.served.borrow().as_ref() != Some(&names) {
            self.served.send_replace(Some(names));
        }
        serves_old_name
    }
}

fn has_shrunk(before: &Overlap, now: &Overlap) -> bool {
    !before.by_rivals.is_subset(&now.by_rivals) || !before.by_ourselves.is_subset(&now.by_ourselves)
}

/// A checkpoint that cannot be read counts as empty here. The API server knows the same claims by their pods.
async fn prepared_claims(service: &Service) -> Vec<Claim> {
    let claims = service.with_ledger(|ledger| Ok(ledger.claims()?)).await;
    claims.inspect_err(|error| tracing::warn!("cannot list the prepared claims: {error}")).unwrap_or_default()
}

async fn look(service: &Service, settings: &Settings, overlap: &Overlap, before: Option<&Obstacles>) -> Look {
    let prepared = prepared_claims(service).await;
    let is_prepared = |namespace: &str, name: &str| {
        prepared.iter().any(|claim| claim.id.namespace == namespace && claim.id.name == name)
    };
    let is_changing_dialect = before.is_some_and(|obstacles| obstacles.values().any(Obstacle::is_ours));
    let search = if is_changing_dialect { ClaimSearch::AlsoUnbound } else { ClaimSearch::OfPods };
    let find_users = find_node_users(&service.client, &service.node, is_prepared, search);
    let (found, ()) = tokio::join!(find_users, service.first_survey());
    let (mut users, failure) = match found {
        Ok(users) => (users, None),
        Err(error) => (NodeUsers::default(), Some(error)),
    };

    let host = Host::new("/", &settings.host_mount);
    drop_idle_limits(&mut users, &service.client, &service.node, &host, &settings.kubelet_dir).await;

    let claimed = claimed_devices(&prepared, &users, &service.node);
    let inventory = service.inventory.borrow().clone().unwrap_or_default();
    // A vendor has one obstacle, and of these the later win.
    let mut obstacles: Obstacles = overlap.by_rivals.iter().map(|&vendor| (vendor, Obstacle::RivalSlices)).collect();
    obstacles.extend(holders_from_before(&claimed, &users, &settings.dialects, &inventory));
    obstacles.extend(overlap.by_ourselves.iter().map(|&vendor| (vendor, Obstacle::OldSlices)));
    Look { obstacles, claimed, failure }
}

/// A look that fails lifts no obstacle. If it is the first, the result is `None`, and the slices stay as they are.
fn merge(before: Option<Obstacles>, look: &Look) -> Option<Obstacles> {
    let mut obstacles = look.obstacles.clone();
    if look.failure.is_some() {
        obstacles.extend(before?);
    }
    Some(obstacles)
}

async fn tell_owners(service: &Service, obstacles: Obstacles, has_seen_pods: bool) {
    let owners = Arc::clone(&service.owners);
    let told = spawn_blocking(move || {
        if has_seen_pods { owners.set_checked_obstacles(obstacles) } else { owners.set_obstacles(obstacles) }
    });
    if let Err(error) = told.await {
        tracing::error!("cannot pass on who else holds the GPUs: {error}");
    }
}

/// No watch tells when pods and claims end, so while anything waits for that, they are looked at once a `period`.
async fn wait_for_cause(service: &Service, period: Duration, serves_old_name: bool) {
    let wait_until = async |condition: fn(&Inventory) -> bool| {
        let mut inventory = service.inventory.clone();
        if inventory.wait_for(|now| now.as_deref().is_some_and(condition)).await.is_err() {
            std::future::pending::<()>().await;
        }
    };
    let next_poll = async {
        if !serves_old_name {
            wait_until(Inventory::has_gpu_awaiting_holders).await;
        }
        sleep(period).await;
    };
    tokio::select! {
        () = next_poll => {}
        () = wait_until(Inventory::has_unchecked_gpu) => {}
    }
}
