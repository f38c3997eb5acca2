//! Follows this node's labels and annotations, and the features that the cluster serves.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::StreamExt;
use gpudra_model::{Cluster, Features, Problem, Reason, cause_chain};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    api::{ObjectMeta, PartialObjectMeta},
    runtime::watcher::{self, Event},
};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use crate::{features::detect_features, relisting::relisting_watcher, request::RequestError, retry::Backoff};

/// When an API server restarts, every node wants to detect the features again. Their requests are spread over this time.
const REDETECTION_SPREAD: Duration = Duration::from_secs(10);

pub struct ClusterWatch {
    client: Client,
    node_name: String,
    cluster: watch::Sender<Option<Cluster>>,
    problems: watch::Sender<Vec<Problem>>,
    /// Asks for the features to be detected again, because the API server may have restarted with other gates.
    pub(crate) redetect_features: Arc<Notify>,
    /// Asks the watches of the Node and of the slices to list again, because they may have missed something.
    pub(crate) relist: watch::Sender<()>,
}

#[derive(Debug, thiserror::Error)]
enum ClusterError {
    #[error("there is no node {0}; --node-name must be as `kubectl get nodes` shows it")]
    NoSuchNode(String),
    #[error(transparent)]
    Request(#[from] RequestError),
}

/// The latest outcome of asking for something. `None` before the first.
type Latest<T> = Option<Result<T, ClusterError>>;

impl ClusterWatch {
    pub fn new(client: Client, node_name: String) -> Self {
        Self {
            client,
            node_name,
            cluster: watch::Sender::default(),
            problems: watch::Sender::default(),
            redetect_features: Arc::default(),
            relist: watch::Sender::default(),
        }
    }

    /// `None` until the API server has answered, and while the Node does not exist.
    pub fn cluster(&self) -> watch::Receiver<Option<Cluster>> {
        self.cluster.subscribe()
    }

    pub fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.problems.subscribe()
    }

    pub async fn run(self) {
        let (node_sender, mut node) = watch::channel(None);
        let (features_sender, mut features) = watch::channel(None);
        let combine = async {
            loop {
                // Neither can fail, because both senders outlive this loop.
                tokio::select! {
                    _ = node.changed() => {}
                    _ = features.changed() => {}
                }
                self.combine(&node.borrow(), &features.borrow());
            }
        };
        tokio::join!(self.follow_node(&node_sender), self.follow_features(&features_sender), combine);
    }

    fn combine(&self, node: &Latest<ObjectMeta>, features: &Latest<Features>) {
        let problems = [problem_of(node), problem_of(features)];
        self.problems.send_replace(problems.into_iter().flatten().collect());

        let cluster = match (node, features) {
            (Some(Ok(node)), Some(Ok(features))) => Some(Cluster::new(
                node.uid.clone().unwrap_or_default(),
                node.labels.clone().unwrap_or_default(),
                node.annotations.clone().unwrap_or_default(),
                *features,
            )),
            _ => None,
        };
        if *self.cluster.borrow() != cluster {
            self.cluster.send_replace(cluster);
        }
    }

    async fn follow_node(&self, node: &watch::Sender<Latest<ObjectMeta>>) {
        let only_ours = watcher::Config::default().fields(&format!("metadata.name={}", self.node_name));
        let nodes = Api::<PartialObjectMeta<Node>>::all(self.client.clone());
        let mut events = pin!(relisting_watcher(nodes, only_ours, self.relist.subscribe()));
        let no_such_node = || ClusterError::NoSuchNode(self.node_name.clone());
        let mut listed = None;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed = None,
                Ok(Event::InitApply(found)) => listed = Some(found.metadata),
                Ok(Event::InitDone) => {
                    node.send_replace(Some(listed.take().ok_or_else(no_such_node)));
                }
                Ok(Event::Apply(found)) => {
                    node.send_replace(Some(Ok(found.metadata)));
                }
                Ok(Event::Delete(_)) => {
                    node.send_replace(Some(Err(no_such_node())));
                }
                Err(error) => {
                    if is_known(node) {
                        self.redetect_features.notify_one();
                    }
                    record_failure(node, RequestError::of_watch("nodes", error));
                }
            }
        }
    }

    async fn follow_features(&self, features: &watch::Sender<Latest<Features>>) {
        let mut backoff = Backoff::new();
        loop {
            match detect_features(&self.client, &self.node_name).await {
                Ok(detected) => {
                    features.send_replace(Some(Ok(detected)));
                    backoff.reset();
                    self.redetect_features.notified().await;
                    sleep(self.redetection_delay()).await;
                }
                Err(error) => {
                    record_failure(features, error);
                    sleep(backoff.next_delay()).await;
                }
            }
        }
    }

    /// This node's fixed place within [`REDETECTION_SPREAD`].
    fn redetection_delay(&self) -> Duration {
        let hash = crc32fast::hash(self.node_name.as_bytes());
        REDETECTION_SPREAD.mul_f64(f64::from(hash) / f64::from(u32::MAX))
    }
}

fn is_known<T>(latest: &watch::Sender<Latest<T>>) -> bool {
    matches!(*latest.borrow(), Some(Ok(_)))
}

/// What is known stays in force through an outage, of which the publisher's watch warns.
fn record_failure<T>(latest: &watch::Sender<Latest<T>>, error: RequestError) {
    if is_known(latest) {
        tracing::debug!("{}", cause_chain(&error));
    } else {
        latest.send_replace(Some(Err(error.into())));
    }
}

fn problem_of<T>(latest: &Latest<T>) -> Option<Problem> {
    match latest {
        Some(Err(error)) => Some(Problem::new(Reason::SlicesNotAccepted, cause_chain(error))),
        _ => None,
    }
}
