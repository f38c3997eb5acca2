//! Tells of a node's problems in Events on the Node, at a bounded rate.

use std::collections::{BTreeMap, BTreeSet};

use gpudra_model::{Cluster, Problem, cause_chain};
use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, api::PostParams};
use tokio::{
    sync::watch,
    time::{Duration, Instant, sleep, timeout},
};

use crate::{
    problem_event::ProblemEvent,
    problem_report::ProblemReport,
    request::{RequestError, bounded_request},
};

/// Events expire after an hour, and a problem may last longer.
const REPEAT: Duration = Duration::from_secs(30 * 60);
const RETRY: Duration = Duration::from_secs(10);
/// So many Events go out at once, and after them one for each `REFILL`.
const BURST: u32 = 40;
const REFILL: Duration = Duration::from_secs(30);

pub struct Events {
    /// In the namespace where the kubelet puts a Node's Events too.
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
        let mut told = Told::default();
        let mut rate_limit = RateLimit { full_at: Instant::now() };
        loop {
            let next = told.next_news(&problems.borrow_and_update(), Instant::now());
            let Some(news) = next else {
                // The time limit wakes the loop for repetitions.
                match timeout(REPEAT / 2, problems.changed()).await {
                    Ok(Err(_sender_is_gone)) => return,
                    _ => continue,
                }
            };
            match self.create(&news).await {
                Ok(()) => told.record(news, Instant::now()),
                Err(error) => {
                    tracing::warn!("{}", cause_chain(&error));
                    sleep(RETRY).await;
                }
            }
            // A problem that begins and ends during this wait gets no Event.
            sleep(rate_limit.spend(Instant::now())).await;
        }
    }

    async fn create(&self, news: &News) -> Result<(), RequestError> {
        let content = match news {
            News::Lasts(problem) => ProblemEvent { problem: problem.into(), is_over: false },
            News::IsOver(problem) => ProblemEvent { problem: problem.into(), is_over: true },
        };
        let node_uid = self.cluster.borrow().as_ref().map(|cluster| cluster.node_uid.clone());
        let event = content.into_event(&self.node, node_uid);
        bounded_request("create events", self.events.create(&PostParams::default(), &event)).await?;
        Ok(())
    }
}

#[derive(Debug, PartialEq, Eq)]
enum News {
    Lasts(Problem),
    IsOver(Problem),
}

/// The problems whose Events are out and whose end is not, each with the time of its last Event.
#[derive(Default)]
struct Told(BTreeMap<Problem, Instant>);

impl Told {
    /// What to tell next. A problem that lasts comes before one that is over.
    fn next_news(&mut self, current: &BTreeSet<Problem>, now: Instant) -> Option<News> {
        self.forget_superseded(current);
        let is_due = |problem: &&Problem| self.0.get(problem).is_none_or(|&last| now - last >= REPEAT);
        if let Some(problem) = current.iter().find(is_due) {
            return Some(News::Lasts(problem.clone()));
        }
        let ended = self.0.keys().find(|problem| !current.contains(problem))?;
        Some(News::IsOver(ended.clone()))
    }

    /// A problem that has been told again with a new cause is not over, so its old cause gets no closing Event.
    fn forget_superseded(&mut self, current: &BTreeSet<Problem>) {
        let still_true: Vec<_> = current.iter().filter(|problem| self.0.contains_key(problem)).collect();
        self.0.retain(|old, _| current.contains(old) || !still_true.iter().any(|new| is_same_matter(old, new)));
    }

    fn record(&mut self, news: News, now: Instant) {
        match news {
            News::Lasts(problem) => {
                self.0.insert(problem, now);
            }
            News::IsOver(problem) => self.0.retain(|other, _| !is_same_matter(other, &problem)),
        }
    }
}

/// Decided as the readers of the Events decide it.
fn is_same_matter(one: &Problem, other: &Problem) -> bool {
    ProblemReport::from(one).is_same_matter(&other.into())
}

/// A token bucket, kept as the time at which it will be full again.
struct RateLimit {
    full_at: Instant,
}

impl RateLimit {
    /// Counts one Event, and gives how long to wait before the next.
    fn spend(&mut self, now: Instant) -> Duration {
        self.full_at = self.full_at.max(now) + REFILL;
        (self.full_at - now).saturating_sub(REFILL * (BURST - 1))
    }
}

#[cfg(test)]
mod tests {
    use gpudra_model::{Obstacle, Reason, Vendor};

    use super::*;

    #[test]
    fn a_problem_is_told_once_and_a_new_cause_is_not_its_end() {
        let old = Problem::new(Reason::Reconfiguring, "two claims");
        let new = Problem::new(Reason::Reconfiguring, "one claim");
        let now = Instant::now();
        let mut told = Told::default();
        told.record(News::Lasts(old.clone()), now);
        assert_eq!(told.next_news(&[old.clone()].into(), now), None);
        assert_eq!(told.next_news(&[old.clone()].into(), now + REPEAT), Some(News::Lasts(old)));
        assert_eq!(told.next_news(&[new.clone()].into(), now), Some(News::Lasts(new.clone())));
        told.record(News::Lasts(new.clone()), now);
        assert_eq!(told.next_news(&[new.clone()].into(), now), None);
        assert_eq!(told.next_news(&BTreeSet::new(), now), Some(News::IsOver(new)));
    }

    #[test]
    fn one_vendors_problem_ends_while_anothers_of_the_same_reason_lasts() {
        let ended = Obstacle::OldSlices.problem(Vendor::Amd);
        let lasting = Obstacle::OldSlices.problem(Vendor::Intel);
        let now = Instant::now();
        let mut told = Told::default();
        told.record(News::Lasts(ended.clone()), now);
        told.record(News::Lasts(lasting.clone()), now);
        assert_eq!(told.next_news(&[lasting].into(), now), Some(News::IsOver(ended)));
    }

    #[test]
    fn after_a_burst_events_wait_their_turn() {
        let now = Instant::now();
        let mut limit = RateLimit { full_at: now };
        assert!((1..BURST).all(|_| limit.spend(now).is_zero()));
        assert_eq!([limit.spend(now), limit.spend(now + REFILL)], [REFILL; 2]);
        assert!(limit.spend(now + REFILL * 100).is_zero());
    }
}
