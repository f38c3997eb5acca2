//! Who holds each device now. Only the kubelet knows, for a pod can join a claim without any call to gpudra.

use std::{collections::BTreeSet, path::Path};

use gpudra_host::Host;
use gpudra_model::{Dialect, cause_chain};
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

pub async fn holders(node: &Host, kubelet_dir: &Path) -> Result<BTreeSet<Holder>, String> {
    let socket = kubelet_dir.join(SOCKET);
    let failed = |error: &dyn std::error::Error| format!("cannot ask {}: {}", socket.display(), cause_chain(error));
    let local = node.local(node.resolve(&socket).unwrap_or_else(|| socket.clone()));
    let endpoint = Endpoint::new(format!("unix://{}", local.display())).map_err(|error| failed(&error))?;
    let mut kubelet = PodResourcesListerClient::new(endpoint.connect().await.map_err(|error| failed(&error))?);
    let pods =
        kubelet.list(ListPodResourcesRequest {}).await.map_err(|error| failed(&error))?.into_inner().pod_resources;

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
