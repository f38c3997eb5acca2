//! Who holds each device now. Only the kubelet knows, for a pod can join a claim without any call to gpudra.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use gpudra_host::Host;
use gpudra_model::Dialect;
use gpudra_proto::pod_resources::{ListPodResourcesRequest, pod_resources_lister_client::PodResourcesListerClient};
use tonic::transport::Endpoint;

const SOCKET: &str = "pod-resources/kubelet.sock";

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub device: String,
    pub namespace: String,
    pub pod: String,
    pub claim: String,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HoldersError {
    #[error("cannot ask {}", socket.display())]
    Unreachable { socket: PathBuf, source: tonic::transport::Error },
    #[error("cannot ask {}", socket.display())]
    Refused { socket: PathBuf, source: Box<tonic::Status> },
}

/// `node` is the node's own `/`.
pub async fn list_holders(node: &Host, kubelet_dir: &Path) -> Result<BTreeSet<Holder>, HoldersError> {
    let socket = kubelet_dir.join(SOCKET);
    let local = node.local(node.resolve(&socket).unwrap_or_else(|| socket.clone()));
    let unreachable = |source| HoldersError::Unreachable { socket: socket.clone(), source };
    let endpoint = Endpoint::new(format!("unix://{}", local.display())).map_err(unreachable)?;
    let mut kubelet = PodResourcesListerClient::new(endpoint.connect().await.map_err(unreachable)?);
    let pods = match kubelet.list(ListPodResourcesRequest {}).await {
        Ok(reply) => reply.into_inner().pod_resources,
        Err(status) => return Err(HoldersError::Refused { socket, source: Box::new(status) }),
    };

    let mut holders = BTreeSet::new();
    for pod in pods {
        for claim in pod.containers.iter().flat_map(|container| &container.dynamic_resources) {
            let ours = claim
                .claim_resources
                .iter()
                .filter(|device| Dialect::of_pool(&device.driver_name, &device.pool_name).is_some());
            holders.extend(ours.map(|device| Holder {
                device: device.device_name.clone(),
                namespace: pod.namespace.clone(),
                pod: pod.name.clone(),
                claim: claim.claim_name.clone(),
            }));
        }
    }
    Ok(holders)
}
