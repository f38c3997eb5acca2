//! Who holds each device now. Only the kubelet knows, for a pod can join a claim without any call to gpudra.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use gpudra_host::Host;
use gpudra_model::{Dialect, Vendor};
use gpudra_proto::{
    plugin_devices,
    pod_resources::{ListPodResourcesRequest, pod_resources_lister_client::PodResourcesListerClient},
};
use tonic::transport::{Channel, Endpoint};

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
    let mut kubelet = PodResourcesListerClient::new(connect(node, &socket).await?);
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

/// The pods to which a device plugin has given a vendor's GPUs, as `namespace/name`.
pub(crate) async fn list_plugin_pods(
    node: &Host,
    kubelet_dir: &Path,
) -> Result<BTreeSet<(Vendor, String)>, HoldersError> {
    let socket = kubelet_dir.join(SOCKET);
    let mut kubelet =
        plugin_devices::pod_resources_lister_client::PodResourcesListerClient::new(connect(node, &socket).await?);
    let reply = kubelet.list(plugin_devices::Request {}).await;
    let reply = reply.map_err(|status| HoldersError::Refused { socket, source: Box::new(status) })?;

    let mut holders = BTreeSet::new();
    for pod in reply.into_inner().pods {
        let devices = pod.containers.iter().flat_map(|container| &container.devices);
        for vendor in devices.filter_map(|devices| Vendor::of_resource(&devices.resource)) {
            holders.insert((vendor, format!("{}/{}", pod.namespace, pod.name)));
        }
    }
    Ok(holders)
}

async fn connect(node: &Host, socket: &Path) -> Result<Channel, HoldersError> {
    let local = node.local(node.resolve(socket).unwrap_or_else(|| socket.to_owned()));
    let unreachable = |source| HoldersError::Unreachable { socket: socket.to_owned(), source };
    let endpoint = Endpoint::new(format!("unix://{}", local.display())).map_err(unreachable)?;
    endpoint.connect().await.map_err(unreachable)
}
