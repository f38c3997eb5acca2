//! Released items that have successors. Each is a thin layer over its successor.

use gpudra_model::{Features, Problem, cause_chain};
use k8s_openapi::api::core::v1::Event;
use kube::Client;

use crate::{
    features::detect_features,
    node_users::{ClaimSearch, NodeUsers, find_node_users},
    problem_event::ProblemEvent,
    request::bounded_request,
};

/// Bounds a request, and words its failure as `cannot <what>: <cause>`.
#[deprecated(note = "use `bounded_request`, whose error keeps its source")]
pub async fn request<T>(what: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    bounded_request(what, request).await.map_err(|error| cause_chain(&error))
}

/// What the live pods of `node` use. `thorough` stands for [`ClaimSearch::AlsoUnbound`].
#[deprecated(note = "use `find_node_users`, whose error keeps its source")]
pub async fn node_users(
    client: &Client,
    node: &str,
    known: impl Fn(&str, &str) -> bool,
    thorough: bool,
) -> Result<NodeUsers, String> {
    let search = if thorough { ClaimSearch::AlsoUnbound } else { ClaimSearch::OfPods };
    find_node_users(client, node, known, search).await.map_err(|error| cause_chain(&error))
}

/// Asks the API server which optional DRA features it serves.
#[deprecated(note = "use `detect_features`, whose error keeps its source")]
pub async fn probe_features(client: &Client, node: &str) -> Result<Features, String> {
    detect_features(client, node).await.map_err(|error| cause_chain(&error))
}

/// Reads one of gpudra's Events back: its problem, and whether it says that the problem is over.
#[deprecated(note = "use `ProblemEvent::read`, which also reads the reasons of a newer gpudra")]
pub fn problem_in(event: &Event) -> Option<(Problem, bool)> {
    let ProblemEvent { problem, is_over } = ProblemEvent::read(event)?;
    let reason = problem.known_reason()?;
    Some((Problem { reason, gpu: problem.gpu, cause: problem.cause }, is_over))
}
