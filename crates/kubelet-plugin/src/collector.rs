//! Collects claims whose unprepare never came. Three witnesses must agree that a claim is over: the kubelet has
//! forgotten it, the API server has twice shown it gone, and no process has its devices.

use std::{
    collections::BTreeMap,
    fs, io,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use gpudra_controller::results_on;
use gpudra_model::lock;
use tokio::time::sleep;

use crate::{
    Settings, cdi,
    claim::{Claim, ClaimUid},
    error::ClaimError,
    ledger::Ledger,
    service::Service,
};

/// How soon the API server is asked again about a claim that it showed to be alive.
const RECHECK: Duration = Duration::from_secs(600);
const KUBELET_STATE: &str = "dra_manager_state";

/// The claims that the kubelet does not vouch for.
#[derive(Default)]
pub(crate) struct Suspects(Mutex<BTreeMap<ClaimUid, Suspicion>>);

#[derive(Clone, Copy)]
enum Suspicion {
    AskAt(Instant),
    SeenGone,
}

impl Suspects {
    /// For a claim that stands in another's way.
    pub(crate) fn check_soon(&self, uid: &ClaimUid) {
        if let Suspicion::AskAt(due) = lock(&self.0).entry(uid.clone()).or_insert(Suspicion::AskAt(Instant::now())) {
            *due = Instant::now();
        }
    }
}

pub(crate) async fn run(service: &Service, settings: &Settings) {
    let kubelet_state = settings
        .host_mount
        .join(settings.kubelet_dir.strip_prefix("/").unwrap_or(&settings.kubelet_dir))
        .join(KUBELET_STATE);
    loop {
        sleep(settings.check_period).await;
        let state_file = kubelet_state.clone();
        let Ok(claims) =
            service.with_ledger(move |ledger| Ok(forgotten_by_kubelet(ledger.claims()?, &state_file))).await
        else {
            continue;
        };
        lock(&service.suspects.0).retain(|uid, _| claims.iter().any(|claim| claim.id.uid == *uid));

        for claim in claims {
            let (uid, first_look) = (claim.id.uid.clone(), Suspicion::AskAt(Instant::now() + settings.check_period));
            let suspicion = *lock(&service.suspects.0).entry(uid.clone()).or_insert(first_look);
            if matches!(suspicion, Suspicion::AskAt(due) if due > Instant::now()) {
                continue;
            }
            let next = match (is_gone(service, &claim).await, suspicion) {
                (None, _) => break,
                (Some(false), _) => Suspicion::AskAt(Instant::now() + RECHECK),
                (Some(true), Suspicion::AskAt(_)) => Suspicion::SeenGone,
                (Some(true), Suspicion::SeenGone) => {
                    collect(service, claim, &settings.host_mount).await;
                    continue;
                }
            };
            lock(&service.suspects.0).insert(uid, next);
        }
    }
}

/// The kubelet unprepares the claims in its own state file by itself. Only the UIDs in that file are relied on.
fn forgotten_by_kubelet(mut claims: Vec<Claim>, state_file: &Path) -> Vec<Claim> {
    match fs::read_to_string(state_file) {
        Ok(state) => claims.retain(|claim| !state.contains(&claim.id.uid.to_string())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(_) => claims.clear(),
    }
    claims
}

/// `None` if the API server cannot say.
async fn is_gone(service: &Service, claim: &Claim) -> Option<bool> {
    match service.fetch(&claim.id).await {
        Ok(resource) => {
            let is_same = resource.metadata.uid == Some(claim.id.uid.to_string());
            Some(!is_same || results_on(&service.node, &resource).next().is_none())
        }
        Err(ClaimError::Deleted(_)) => Some(true),
        Err(_) => None,
    }
}

async fn collect(service: &Service, claim: Claim, host_mount: &Path) {
    let (id, processes) = (claim.id.clone(), host_mount.join("proc"));
    let work = move |ledger: &Ledger| {
        if is_in_use(&claim, &processes) {
            return Ok(false);
        }
        ledger.unprepare(&claim.id.uid)?;
        ledger.restore(&claim);
        Ok(true)
    };
    match service.with_ledger(work).await {
        Ok(true) => tracing::warn!("collected claim {id}, which is over and was never unprepared"),
        Ok(false) => tracing::debug!("claim {id} is over, but a process still has its devices"),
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
