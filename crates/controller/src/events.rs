//! Tells of a node's problems in Events on the Node.

use std::collections::{BTreeMap, BTreeSet};

use gpudra_model::{Cluster, DRIVER_NAME, PciAddress, Problem, Reason};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{Api, Client, api::ObjectMeta};
use tokio::{
    sync::watch,
    time::{Duration, Instant, sleep, timeout},
};

use crate::request;

/// Events expire after an hour, and a problem may last longer.
const REPEAT: Duration = Duration::from_secs(30 * 60);
const RETRY: Duration = Duration::from_secs(10);
/// So many Events go out at once, and after them one for each `REFILL`.
const BURST: u32 = 40;
const REFILL: Duration = Duration::from_secs(30);
const MAX_MESSAGE: usize = 1024;
const RESOLVED: &str = "Resolved";
const IS_OVER: &str = " is over";

pub struct Events {
    /// Where the kubelet puts a Node's Events too.
    events: Api<Event>,
    node: String,
    cluster: watch::Receiver<Option<Cluster>>,
}

impl Events {
    pub fn new(client: Client, node: String, cluster: watch::Receiver<Option<Cluster>>) -> Self {
        Self { events: Api::namespaced(client, "default"), node, cluster }
    }

    /// One Event when a problem begins or its cause changes, and one when it is over.
    pub async fn run(self, mut problems: watch::Receiver<BTreeSet<Problem>>) {
        let (mut told, mut budget) = (BTreeMap::new(), Budget(Instant::now()));
        loop {
            let next = next_event(&problems.borrow_and_update(), &mut told, Instant::now());
            let Some((problem, is_over)) = next else {
                if timeout(REPEAT / 2, problems.changed()).await.is_ok_and(|changed| changed.is_err()) {
                    return;
                }
                continue;
            };
            let (reason, gpu) = (problem.reason, problem.prefix());
            let created = match is_over {
                true => self.create("Normal", RESOLVED, format!("{gpu}{}{IS_OVER}", reason.name())).await,
                false => {
                    self.create(
                        if reason.is_notice() { "Normal" } else { "Warning" },
                        reason.name(),
                        problem.to_string(),
                    )
                    .await
                }
            };
            match created {
                Ok(_) if is_over => told.retain(|other, _| !is_same_matter(other, &problem)),
                Ok(_) => drop(told.insert(problem, Instant::now())),
                Err(cause) => {
                    tracing::warn!("{cause}");
                    sleep(RETRY).await;
                }
            }
            // What begins and ends during this wait is never told.
            sleep(budget.spend(Instant::now())).await;
        }
    }

    async fn create(&self, kind: &str, reason: &str, mut message: String) -> Result<Event, String> {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE));
        let (now, node) = (Some(Time(Timestamp::now())), Some(self.node.clone()));
        let uid = self.cluster.borrow().as_ref().map(|cluster| cluster.node_uid.clone());
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("gpudra-".into()), ..ObjectMeta::default() },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Node".into()),
                name: node.clone(),
                uid,
                ..Default::default()
            },
            source: Some(EventSource { component: Some(DRIVER_NAME.into()), host: node }),
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            message: Some(message),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        };
        request("create events", self.events.create(&Default::default(), &event)).await
    }
}

/// Reads one of these Events back: its problem, and whether it says that the problem is over.
pub fn problem_in(event: &Event) -> Option<(Problem, bool)> {
    let message = event.message.as_deref()?;
    let about_gpu = message.split_once(": ").and_then(|(name, rest)| Some((PciAddress::from_device_name(name)?, rest)));
    let (gpu, text) = about_gpu.map_or((None, message), |(gpu, rest)| (Some(gpu), rest));
    let ended = text.strip_suffix(IS_OVER).filter(|_| event.reason.as_deref() == Some(RESOLVED));
    let reason = *Reason::ALL.iter().find(|reason| Some(reason.name()) == ended.or(event.reason.as_deref()))?;
    let cause = text.trim_end_matches(reason.cure()).trim_end_matches(['.', ' ']).into();
    Some((Problem { reason, gpu, cause }, ended.is_some()))
}

fn is_same_matter(one: &Problem, other: &Problem) -> bool {
    (one.reason, one.gpu) == (other.reason, other.gpu)
}

/// What to tell next, and whether it is that the problem is over. Bad news comes first.
fn next_event(
    current: &BTreeSet<Problem>,
    told: &mut BTreeMap<Problem, Instant>,
    now: Instant,
) -> Option<(Problem, bool)> {
    let is_superseded = |old: &Problem, told: &BTreeMap<_, _>| {
        !current.contains(old) && current.iter().any(|new| is_same_matter(old, new) && told.contains_key(new))
    };
    *told = told.iter().filter(|(old, _)| !is_superseded(old, told)).map(|(old, &when)| (old.clone(), when)).collect();
    let untold = current.iter().find(|problem| told.get(problem).is_none_or(|&when| now - when >= REPEAT));
    untold
        .map(|problem| (problem.clone(), false))
        .or_else(|| told.keys().find(|old| !current.contains(old)).map(|old| (old.clone(), true)))
}

/// A token bucket, kept as the time at which it will be full again.
struct Budget(Instant);

impl Budget {
    /// Gives how long to wait before the next Event.
    fn spend(&mut self, now: Instant) -> Duration {
        self.0 = self.0.max(now) + REFILL;
        (self.0 - now).saturating_sub(REFILL * (BURST - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_is_told_once_and_a_new_cause_is_not_its_end() {
        let [old, new] = ["two claims", "one claim"].map(|cause| Problem::new(Reason::Reconfiguring, cause));
        let now = Instant::now();
        let mut told = BTreeMap::from([(old.clone(), now)]);
        assert_eq!(next_event(&[old.clone()].into(), &mut told, now), None);
        assert_eq!(next_event(&[old.clone()].into(), &mut told, now + REPEAT), Some((old, false)));
        assert_eq!(next_event(&[new.clone()].into(), &mut told, now), Some((new.clone(), false)));
        told.insert(new.clone(), now);
        assert_eq!(next_event(&[new.clone()].into(), &mut told, now), None);
        assert_eq!(next_event(&BTreeSet::new(), &mut told, now), Some((new, true)));
    }

    #[test]
    fn after_a_burst_events_wait_their_turn() {
        let now = Instant::now();
        let mut budget = Budget(now);
        assert!((1..BURST).all(|_| budget.spend(now).is_zero()));
        assert_eq!([budget.spend(now), budget.spend(now + REFILL)], [REFILL; 2]);
        assert!(budget.spend(now + REFILL * 100).is_zero());
    }
}
