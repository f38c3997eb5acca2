//! gpudra's dealings with the API server about its node: ResourceSlices, Events, labels, claims, and what the cluster serves.

mod claims;
mod cluster;
mod events;
mod features;
mod labels;
mod objects;
mod packing;
mod plan;
mod publisher;
mod relisting;
mod slices;

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
pub use claims::{NodeUsers, node_users, pods_of, results_of, results_on};
pub use cluster::ClusterWatch;
pub use events::{Events, problem_in};
pub use features::probe as probe_features;
use gpudra_model::cause_chain;
pub use labels::Labeller;
pub use objects::{get_object, list_objects, parameters_of};
pub use publisher::{Overlap, Publisher};
pub use slices::{empty_slice, pool_name, resource_slices};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Bounds a request, and words its failure as `cannot <what>: <cause>`.
pub async fn request<T>(what: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Err(kube::Error::Api(status))) => Err(format!("cannot {what}: {}", status.message)),
        Ok(reply) => reply.map_err(|error| format!("cannot {what}: {}", cause_chain(&error))),
        Err(_) => Err(format!("cannot {what}: the API server gave no answer for {} s", REQUEST_TIMEOUT.as_secs())),
    }
}

fn watch_failure(what: &str, error: &kube::runtime::watcher::Error) -> String {
    let cause = match std::error::Error::source(error).and_then(|source| source.downcast_ref()) {
        Some(kube::Error::Api(status)) => status.message.clone(),
        _ => cause_chain(error),
    };
    format!("cannot watch {what}: {cause}")
}

fn retry_delays() -> impl Iterator<Item = Duration> {
    let delays =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_delay(Duration::from_secs(10));
    delays.with_jitter().without_max_times().build()
}
