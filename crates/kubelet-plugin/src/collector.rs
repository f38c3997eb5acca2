//! Collects claims whose unprepare never came. Three witnesses must agree that a claim is over: the kubelet has
//! forgotten it, the API server has twice shown it gone, and no process has its devices.

use std::{
    fs, io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use gpudra_controller::results_in_pools;
use tokio::time::sleep;

use crate::{
    cdi, claim::Claim, error::ClaimError, ledger::Ledger, service::Service, settings::Settings, suspects::Suspicion,
};

/// How soon the API server is asked again about a claim that it showed to be alive.
const RECHECK: Duration = Duration::from_secs(600);
const KUBELET_STATE: &str = "dra_manager_state";

pub(crate) async fn run(service: &Service, settings: &Settings) {
    loop {
        sleep(settings.check_period).await;
        // Upkeep reports a checkpoint that cannot be read, and the Node's watch an API server that is away.
        if let Err(error) = check_claims(service, settings).await {
            tracing::debug!("no claim is collected in this round: {error}");
        }
    }
}

async fn check_claims(service: &Service, settings: &Settings) -> Result<(), ClaimError> {
    let kubelet_dir = settings.kubelet_dir.strip_prefix("/").unwrap_or(&settings.kubelet_dir);
    let state_file = settings.host_mount.join(kubelet_dir).join(KUBELET_STATE);
    let claims = service.with_ledger(move |ledger| Ok(forgotten_by_kubelet(ledger.claims()?, &state_file))).await?;
    let suspects = &service.suspects;
    suspects.acquit_all_but(|uid| claims.iter().any(|claim| claim.id.uid == *uid));

    for claim in claims {
        let uid = &claim.id.uid;
        let suspicion = suspects.suspect(uid, Suspicion::AskAt(Instant::now() + settings.check_period));
        if matches!(suspicion, Suspicion::AskAt(due) if due > Instant::now()) {
            continue;
        }
        if !is_gone(service, &claim).await? {
            suspects.advance(uid, suspicion, Suspicion::AskAt(Instant::now() + RECHECK));
        } else if suspicion == Suspicion::SeenGone {
            collect(service, claim, &settings.host_mount).await;
        } else {
            suspects.advance(uid, suspicion, Suspicion::SeenGone);
        }
    }
    Ok(())
}

/// The kubelet unprepares the claims in its own state file by itself. Only the UIDs in that file are relied on.
fn forgotten_by_kubelet(mut claims: Vec<Claim>, state_file: &Path) -> Vec<Claim> {
    match fs::read_to_string(state_file) {
        Ok(state) => claims.retain(|claim| !state.contains(&claim.id.uid.to_string())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => {
            tracing::debug!("no claim is collected while {} cannot be read: {error}", state_file.display());
            claims.clear();
        }
    }
    claims
}

async fn is_gone(service: &Service, claim: &Claim) -> Result<bool, ClaimError> {
    match service.fetch(&claim.id).await {
        Ok(resource) => {
            let is_same = resource.metadata.uid == Some(claim.id.uid.to_string());
            Ok(!is_same || results_in_pools(&service.node, &resource).next().is_none())
        }
        Err(ClaimError::Deleted(_)) => Ok(true),
        Err(error) => Err(error),
    }
}

async fn collect(service: &Service, claim: Claim, host_mount: &Path) {
    let id = claim.id.clone();
    let processes = host_mount.join("proc");
    let suspects = Arc::clone(&service.suspects);
    let work = move |ledger: &Ledger| {
        if is_in_use(&claim, &processes) {
            return Ok(false);
        }
        // The kubelet may have prepared the claim anew since the API server was asked.
        let uid = &claim.id.uid;
        Ok(ledger.unprepare_if(uid, || suspects.was_seen_gone(uid))?.is_some())
    };
    match service.with_ledger(work).await {
        Ok(true) => {
            tracing::warn!("collected claim {id}, which is over and was never unprepared");
            service.gpus_need_check.notify_one();
        }
        Ok(false) => tracing::debug!("claim {id} seems to be over, but is still in use"),
        Err(error) => tracing::warn!("cannot collect claim {id}: {error}"),
    }
}

/// A container can outlive its pod's and its claim's deletion.
fn is_in_use(claim: &Claim, processes: &Path) -> bool {
    let markers: Vec<_> = claim.grants.iter().map(|grant| cdi::marker(&claim.id, grant)).collect();
    let has_marker = |environment: Vec<u8>| {
        environment.split(|&byte| byte == 0).any(|line| markers.iter().any(|marker| marker.as_bytes() == line))
    };
    let Ok(entries) = fs::read_dir(processes) else { return true };
    let pids = entries.flatten().filter(|entry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit));
    pids.into_iter().any(|process| fs::read(process.path().join("environ")).is_ok_and(has_marker))
}
