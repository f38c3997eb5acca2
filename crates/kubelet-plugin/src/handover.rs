//! Keeps a vendor's GPUs out of the slices while another plugin, or another dialect, still offers or holds any.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use gpudra_controller::{NodeUsers, Overlap, node_users, pods_of, results_of, results_on};
use gpudra_model::{Dialect, Inventory, Obstacle, Obstacles, PciAddress, Problem, Reason, Vendor};
use kube::ResourceExt;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use crate::{Settings, claim::Claim, reconfigure::SETTLE, service::Service};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(10);

/// One device of one claim.
pub(crate) struct Use {
    claim: String,
    gpu: Option<PciAddress>,
    dialect: Dialect,
    admin: bool,
}

#[derive(Default)]
pub(crate) struct Handover {
    /// The driver names under which the kubelet must be served, once that is known.
    pub(crate) served: watch::Sender<Option<BTreeSet<Dialect>>>,
    pub(crate) problems: watch::Sender<Vec<Problem>>,
}

impl Handover {
    pub(crate) async fn run(
        &self,
        service: &Service,
        settings: &Settings,
        mut overlaps: watch::Receiver<Option<Overlap>>,
    ) {
        let prepared = async || service.with_ledger(|ledger| Ok(ledger.claims()?)).await.unwrap_or_default();
        // Their pods must be able to end while the API server is away.
        let in_use = dialects_of(&uses(&prepared().await, &NodeUsers::default(), &service.node));
        self.served.send_replace(in_use.iter().any(|dialect| !dialect.is_native()).then_some(in_use));

        let (mut last, mut told, mut retry) = (Overlap::default(), None::<Obstacles>, FIRST_RETRY);
        loop {
            let Ok(Some(overlap)) = overlaps.wait_for(Option::is_some).await.map(|overlap| overlap.clone()) else {
                return;
            };
            if !last.by_rivals.is_subset(&overlap.by_rivals) || !last.by_ourselves.is_subset(&overlap.by_ourselves) {
                sleep(SETTLE).await;
            }
            let (claims, is_change) =
                (prepared().await, told.iter().flat_map(Obstacles::values).any(Obstacle::is_ours));
            let known = |namespace: &str, name: &str| {
                claims.iter().any(|claim| claim.id.namespace == namespace && claim.id.name == name)
            };
            let (users, ()) =
                tokio::join!(node_users(&service.client, &service.node, known, is_change), service.first_survey());
            let (failure, users) = (users.as_ref().err().cloned(), users.unwrap_or_default());
            let (uses, inventory) =
                (uses(&claims, &users, &service.node), service.inventory.borrow().clone().unwrap_or_default());

            let mut obstacles: Obstacles =
                overlap.by_rivals.iter().map(|&vendor| (vendor, Obstacle::RivalSlices)).collect();
            obstacles.extend(holders_from_before(&uses, &users, &settings.dialects, &inventory));
            obstacles.extend(overlap.by_ourselves.iter().map(|&vendor| (vendor, Obstacle::OldSlices)));
            // A look that fails lifts nothing and withdraws nothing. If it is the first, the slices stay as they are.
            told = match failure {
                None => Some(obstacles),
                Some(_) => told.map(|told| obstacles.into_iter().chain(told).collect()),
            };
            let unknown =
                failure.as_ref().map(|cause| format!("cannot tell whether pods from before hold GPUs: {cause}"));
            let reason = if told.is_some() { Reason::HoldersUnknown } else { Reason::SlicesNotAccepted };
            self.problems.send_replace(unknown.map(|cause| Problem::new(reason, cause)).into_iter().collect());
            if let Some(obstacles) = told.clone() {
                let (hardware, is_complete) = (service.ledger.hardware(), failure.is_none());
                let _ = spawn_blocking(move || hardware.obstruct(obstacles, is_complete)).await;
            }

            // The kubelet removes a driver's slices only while nothing is registered under its name.
            let free_names: BTreeSet<_> =
                settings.dialects.difference(&overlap.by_rivals).copied().map(Dialect::Of).collect();
            let only_for_claims: Vec<_> =
                dialects_of(&uses).into_iter().filter(|name| !name.is_native() && !free_names.contains(name)).collect();
            let (is_waiting, names) =
                (!only_for_claims.is_empty(), Some(free_names.into_iter().chain(only_for_claims).collect()));
            self.served.send_if_modified(|served| std::mem::replace(served, names) != *served);

            let pause = if failure.is_some() { retry } else { settings.check_period };
            (last, retry) = (overlap, if failure.is_some() { (retry * 2).min(LAST_RETRY) } else { FIRST_RETRY });
            let (mut waiting, mut changing) = (service.inventory.clone(), service.inventory.clone());
            let time_to_look_again = async {
                let must_poll = |now: &Option<Arc<Inventory>>| now.as_ref().is_some_and(|now| now.awaits_holders);
                let _ = waiting.wait_for(|now| failure.is_some() || is_waiting || must_poll(now)).await;
                sleep(pause).await;
            };
            tokio::select! {
                () = time_to_look_again => {}
                _ = changing.wait_for(|now| now.as_ref().is_some_and(|now| now.needs_look)), if failure.is_none() => {}
                _ = overlaps.wait_for(|now| now.as_ref() != Some(&last)) => {}
            }
        }
    }
}

fn dialects_of(uses: &[Use]) -> BTreeSet<Dialect> {
    uses.iter().map(|used| used.dialect).collect()
}

pub(crate) fn holders_from_before(
    uses: &[Use],
    users: &NodeUsers,
    dialects: &BTreeSet<Vendor>,
    inventory: &Inventory,
) -> Obstacles {
    rival_pods(users).into_iter().chain(old_claims(uses, dialects, inventory)).collect()
}

pub(crate) fn uses(prepared: &[Claim], users: &NodeUsers, node: &str) -> Vec<Use> {
    let mut uses = Vec::new();
    for Claim { id, grants } in prepared {
        uses.extend(grants.iter().map(|grant| Use {
            claim: id.path(),
            gpu: grant.gpu(),
            dialect: grant.dialect,
            admin: grant.admin,
        }));
    }
    for resource in &users.claims {
        uses.extend(results_on(node, resource).map(|(dialect, result)| Use {
            claim: format!("{}/{}", resource.namespace().unwrap_or_default(), resource.name_any()),
            gpu: PciAddress::from_device_name(&result.device),
            dialect,
            admin: result.admin_access == Some(true),
        }));
    }
    uses
}

fn old_claims(uses: &[Use], dialects: &BTreeSet<Vendor>, inventory: &Inventory) -> Obstacles {
    let mut claims = BTreeMap::<_, BTreeSet<_>>::new();
    for used in uses.iter().filter(|used| !used.admin) {
        let on_gpu = inventory.devices.iter().find(|device| Some(device.gpu) == used.gpu);
        if let Some(vendor) = on_gpu.map(|device| device.vendor).or(used.dialect.vendor())
            && used.dialect.is_native() == dialects.contains(&vendor)
        {
            claims.entry(vendor).or_default().insert(used.claim.clone());
        }
    }
    claims.into_iter().map(|(vendor, claims)| (vendor, Obstacle::OldClaims(claims))).collect()
}

fn rival_pods(users: &NodeUsers) -> Obstacles {
    let mut pods = users.of_device_plugins.clone();
    for claim in &users.claims {
        let of_rivals = results_of(claim).filter(|result| {
            result.admin_access != Some(true) && Dialect::of_pool(&result.driver, &result.pool).is_none()
        });
        for vendor in of_rivals.filter_map(|result| Dialect::of_driver(&result.driver)?.vendor()) {
            pods.entry(vendor).or_default().extend(pods_of(claim));
        }
    }
    pods.into_iter().map(|(vendor, pods)| (vendor, Obstacle::RivalPods(pods))).collect()
}
