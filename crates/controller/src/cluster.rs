//! Follows this node's labels and annotations, and the features that the cluster serves.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::StreamExt;
use gpudra_model::{Cluster, Features, Problem, Reason};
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

use crate::{features::probe, relisting::relisting_watcher, retry_delays, watch_failure};

const SPREAD: Duration = Duration::from_secs(10);

pub struct ClusterWatch {
    client: Client,
    node_name: String,
    cluster: watch::Sender<Option<Cluster>>,
    problems: watch::Sender<Vec<Problem>>,
    /// Told when the API server may have restarted with other gates.
    pub(crate) doubt: Arc<Notify>,
    /// Told when a write shows that the watches may have missed something.
    pub(crate) stale: watch::Sender<()>,
}

impl ClusterWatch {
    pub fn new(client: Client, node_name: String) -> Self {
        Self {
            client,
            node_name,
            cluster: watch::Sender::default(),
            problems: watch::Sender::default(),
            doubt: Arc::default(),
            stale: watch::Sender::default(),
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
        let (node, features) = (watch::Sender::new(Ok(None)), watch::Sender::new(Ok(None)));
        let (mut node_changes, mut feature_changes) = (node.subscribe(), features.subscribe());
        let combine = async {
            loop {
                tokio::select! { _ = node_changes.changed() => {}, _ = feature_changes.changed() => {} }
                self.combine(node.borrow().clone(), features.borrow().clone());
            }
        };
        tokio::join!(self.follow_node(&node), self.follow_features(&features), combine);
    }

    fn combine(&self, node: Result<Option<ObjectMeta>, String>, features: Result<Option<Features>, String>) {
        let failures = [node.clone().err(), features.clone().err()].into_iter().flatten();
        self.problems.send_replace(failures.map(|cause| Problem::new(Reason::SlicesNotAccepted, cause)).collect());
        let cluster = node.ok().flatten().zip(features.ok().flatten()).map(|(node, features)| {
            let (labels, annotations) = (node.labels.unwrap_or_default(), node.annotations.unwrap_or_default());
            Cluster::new(node.uid.unwrap_or_default(), labels, annotations, features)
        });
        self.cluster.send_if_modified(|current| std::mem::replace(current, cluster) != *current);
    }

    async fn follow_node(&self, node: &watch::Sender<Result<Option<ObjectMeta>, String>>) {
        let only_ours = watcher::Config::default().fields(&format!("metadata.name={}", self.node_name));
        let nodes = Api::<PartialObjectMeta<Node>>::all(self.client.clone());
        let mut events = pin!(relisting_watcher(nodes, only_ours, self.stale.subscribe()));
        let missing =
            || Err(format!("there is no node {}; --node-name must be as `kubectl get nodes` shows it", self.node_name));
        let mut listed = None;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed = None,
                Ok(Event::InitApply(found)) => listed = Some(found.metadata),
                Ok(Event::InitDone) => {
                    drop(node.send_replace(listed.take().map_or_else(missing, |found| Ok(Some(found)))))
                }
                Ok(Event::Apply(found)) => drop(node.send_replace(Ok(Some(found.metadata)))),
                Ok(Event::Delete(_)) => drop(node.send_replace(missing())),
                // What is known stays in force through an outage.
                Err(_) if matches!(*node.borrow(), Ok(Some(_))) => self.doubt.notify_one(),
                Err(error) => drop(node.send_replace(Err(watch_failure("nodes", &error)))),
            }
        }
    }

    async fn follow_features(&self, features: &watch::Sender<Result<Option<Features>, String>>) {
        loop {
            for delay in retry_delays() {
                let probed = probe(&self.client, &self.node_name).await;
                let succeeded = probed.is_ok();
                if succeeded || !matches!(*features.borrow(), Ok(Some(_))) {
                    let _ = features.send_replace(probed.map(Some));
                }
                if succeeded {
                    break;
                }
                sleep(delay).await;
            }
            self.doubt.notified().await;
            // An API server's restart makes every node doubt at once.
            sleep(SPREAD.mul_f64(f64::from(crc32fast::hash(self.node_name.as_bytes())) / f64::from(u32::MAX))).await;
        }
    }
}
