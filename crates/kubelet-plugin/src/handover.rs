//! Keeps a vendor's GPUs out of the slices while another plugin, or another dialect, still offers or holds any.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use gpudra_controller::{NodeUsers, Overlap, node_users, results_of};
use gpudra_model::{Dialect, Inventory, Obstacle, Obstacles, PciAddress, Vendor};
use kube::ResourceExt;
use tokio::{sync::watch, time::sleep};

use crate::{Settings, allocation::results_on, claim::Claim, reconfigure::SETTLE, service::Service};

const FIRST_RETRY: Duration = Duration::from_millis(200);

/// One device of one claim.
pub(crate) struct Use {
    claim: String,
    gpu: Option<PciAddress>,
    dialect: Dialect,
    admin: bool,
}

/// It also says under which driver names the kubelet must be `served`.
pub(crate) async fn run(
    service: &Service,
    settings: &Settings,
    mut overlaps: watch::Receiver<Option<Overlap>>,
    served: &watch::Sender<Option<BTreeSet<Dialect>>>,
) {
    let prepared = async || service.with_ledger(|ledger| Ok(ledger.claims()?)).await.unwrap_or_default();
    let dialects_of = |uses: &[Use]| uses.iter().map(|used| used.dialect).collect::<BTreeSet<_>>();
    // Their pods must be able to end while the API server is away.
    let in_use = dialects_of(&uses(&prepared().await, &NodeUsers::default(), &service.node));
    served.send_replace(in_use.iter().any(|dialect| !dialect.is_native()).then_some(in_use));

    let (mut last, mut is_change, mut retry) = (Overlap::default(), false, FIRST_RETRY);
    loop {
        let Ok(Some(overlap)) = overlaps.wait_for(Option::is_some).await.map(|overlap| overlap.clone()) else { return };
        if !last.by_rivals.is_subset(&overlap.by_rivals) || !last.by_ourselves.is_subset(&overlap.by_ourselves) {
            sleep(SETTLE).await;
        }
        let claims = prepared().await;
        let known = |namespace: &str, name: &str| {
            claims.iter().any(|claim| claim.id.namespace == namespace && claim.id.name == name)
        };
        let (users, ()) =
            tokio::join!(node_users(&service.client, &service.node, known, is_change), service.first_survey());
        let uses = uses(&claims, users.as_ref().unwrap_or(&NodeUsers::default()), &service.node);
        let inventory = service.inventory.borrow().clone().unwrap_or_default();

        let mut obstacles = Obstacles::new();
        obstacles.extend(overlap.by_rivals.iter().map(|&vendor| (vendor, Obstacle::RivalSlices)));
        match &users {
            Ok(users) => obstacles.extend(rival_pods(users)),
            Err(cause) => obstacles.extend(Vendor::ALL.map(|vendor| (vendor, Obstacle::Unknown(cause.clone())))),
        }
        obstacles.extend(old_claims(&uses, &settings.dialects, &inventory));
        obstacles.extend(overlap.by_ourselves.iter().map(|&vendor| (vendor, Obstacle::OldSlices)));

        // The kubelet removes a driver's slices only while nothing is registered under its name.
        let free_names = settings.dialects.difference(&overlap.by_rivals).copied().map(Dialect::Of);
        let names = Some(free_names.chain(dialects_of(&uses)).collect());
        served.send_if_modified(|served| std::mem::replace(served, names) != *served);
        is_change = obstacles.values().any(Obstacle::is_ours);
        // A hiccup at a restart must not withdraw what the slices rightly offer.
        let is_hiccup = users.is_err() && retry < settings.check_period.max(FIRST_RETRY * 16);
        if !is_hiccup {
            let _ = service
                .with_ledger(move |ledger| {
                    ledger.obstruct(obstacles);
                    Ok(())
                })
                .await;
        }

        let pause = if is_hiccup { retry } else { settings.check_period };
        (last, retry) = (overlap, if is_hiccup { retry * 2 } else { retry });
        let mut inventory = service.inventory.clone();
        let next_look = async {
            let _ = inventory.wait_for(|now| is_hiccup || now.as_ref().is_some_and(|now| now.awaits_holders)).await;
            sleep(pause).await;
        };
        tokio::select! { () = next_look => {}, _ = overlaps.wait_for(|now| now.as_ref() != Some(&last)) => {} }
    }
}

pub(crate) fn uses(prepared: &[Claim], users: &NodeUsers, node: &str) -> Vec<Use> {
    let mut uses = Vec::new();
    for Claim { id, grants } in prepared {
        let claim = format!("{}/{}", id.namespace, id.name);
        uses.extend(grants.iter().map(|grant| Use {
            claim: claim.clone(),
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

pub(crate) fn old_claims(uses: &[Use], dialects: &BTreeSet<Vendor>, inventory: &Inventory) -> Obstacles {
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

pub(crate) fn rival_pods(users: &NodeUsers) -> Obstacles {
    let mut pods = users.of_device_plugins.clone();
    for claim in &users.claims {
        let of_rivals = results_of(claim).filter(|result| {
            result.admin_access != Some(true) && Dialect::of_pool(&result.driver, &result.pool).is_none()
        });
        for vendor in of_rivals.filter_map(|result| Dialect::of_driver(&result.driver)?.vendor()) {
            let holders = claim.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
            let names = holders.map(|pod| format!("{}/{}", claim.namespace().unwrap_or_default(), pod.name));
            pods.entry(vendor).or_default().extend(names);
        }
    }
    pods.into_iter().map(|(vendor, pods)| (vendor, Obstacle::RivalPods(pods))).collect()
}
