//! Keeps the Node's GPU labels equal to the inventory.

use std::{collections::BTreeMap, sync::Arc};

use gpudra_model::{Cluster, Inventory, NODE_LABEL_PREFIXES, Problem, Reason};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use crate::{request, retry_delays};

pub struct Labeller {
    nodes: Api<Node>,
    node: String,
    problems: watch::Sender<Vec<Problem>>,
}

impl Labeller {
    pub fn new(client: Client, node: String) -> Self {
        Self { nodes: Api::all(client), node, problems: watch::Sender::default() }
    }

    pub fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.problems.subscribe()
    }

    pub async fn run(
        &self,
        mut inventory: watch::Receiver<Option<Arc<Inventory>>>,
        mut cluster: watch::Receiver<Option<Cluster>>,
    ) {
        // What was last applied, and to what. Labels that others have set stay, and must not cause a loop.
        let (mut applied, mut delays) = (None, retry_delays());
        loop {
            let want = inventory.borrow_and_update().as_ref().map(|inventory| inventory.node_labels.clone());
            let have = cluster.borrow_and_update().as_ref().map(|cluster| gpu_labels(&cluster.labels));
            let state = want.zip(have);
            match &state {
                Some((want, have)) if want != have && state != applied => match self.apply(want).await {
                    Ok(result) => (applied, delays) = (Some((want.clone(), result)), retry_delays()),
                    Err(cause) => {
                        self.problems.send_replace(vec![Problem::new(Reason::LabelsNotAccepted, cause)]);
                        sleep(delays.next().unwrap_or_default()).await;
                        continue;
                    }
                },
                _ => {}
            }
            self.problems.send_if_modified(|problems| !std::mem::take(problems).is_empty());
            if tokio::select! { changed = inventory.changed() => changed, changed = cluster.changed() => changed }
                .is_err()
            {
                return;
            }
        }
    }

    /// Server-side apply removes the labels that gpudra set earlier, and no others. Gives those that the Node then has.
    async fn apply(&self, labels: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>, String> {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.node, "labels": labels}});
        let (as_owner, patch) = (PatchParams::apply("gpudra-labels").force(), Patch::Apply(node));
        let node = request("label the node", self.nodes.patch_metadata(&self.node, &as_owner, &patch)).await?;
        Ok(gpu_labels(&node.metadata.labels.unwrap_or_default()))
    }
}

fn gpu_labels(labels: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let is_about_gpus = |key: &str| NODE_LABEL_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
    labels.iter().filter(|(key, _)| is_about_gpus(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}
