//! The test as the kubelet and the container runtime.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use gpudra_proto::{
    dra::{self, NodePrepareResourcesRequest, NodeUnprepareResourcesRequest, dra_plugin_client::DraPluginClient},
    health::{
        v1::dra_resource_health_client::DraResourceHealthClient,
        v1alpha1::{HealthStatus, NodeWatchResourcesRequest},
    },
    registration::{InfoRequest, RegistrationStatus, registration_client::RegistrationClient},
};
use serde_json::Value;
use tonic::transport::Channel;

use super::{Claim, Driver};
use crate::{items, text};

/// What a runtime would add to a container.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Edits {
    /// Path in the container, to major and minor.
    pub nodes: BTreeMap<String, (u64, u64)>,
    /// Path in the container, to path on the host.
    pub mounts: BTreeMap<String, String>,
    pub env: BTreeSet<String>,
}

impl Driver {
    /// The outcomes, in the order of `claims`. An error of the call itself means that the driver is gone.
    pub fn try_prepare(&self, claims: &[Claim]) -> Result<Vec<Result<Vec<dra::Device>, String>>, String> {
        let request = NodePrepareResourcesRequest { claims: claims.into() };
        let reply = block_on(async { Ok(self.client().await?.node_prepare_resources(request).await?.into_inner()) })?;
        assert_eq!(reply.claims.len(), claims.len());
        let outcome = |claim: &Claim| match reply.claims[&claim.uid].clone() {
            answer if answer.error.is_empty() => Ok(answer.devices),
            answer => Err(answer.error),
        };
        Ok(claims.iter().map(outcome).collect())
    }

    pub fn prepare(&self, claim: &Claim) -> Result<Vec<dra::Device>, String> {
        self.try_prepare(std::slice::from_ref(claim)).unwrap().remove(0)
    }

    pub fn try_unprepare(&self, claim: &Claim) -> Result<Result<(), String>, String> {
        let request = NodeUnprepareResourcesRequest { claims: vec![claim.clone()] };
        let reply = block_on(async { Ok(self.client().await?.node_unprepare_resources(request).await?.into_inner()) })?;
        let error = &reply.claims[&claim.uid].error;
        Ok(if error.is_empty() { Ok(()) } else { Err(error.clone()) })
    }

    pub fn unprepare(&self, claim: &Claim) -> Result<(), String> {
        self.try_unprepare(claim).unwrap()
    }

    /// Resolves the devices' CDI ids against the spec folder as it is now. An error is an id that no spec defines.
    pub fn edits(&self, devices: &[dra::Device]) -> Result<Edits, String> {
        let mut defined = BTreeMap::new();
        for path in self.specs().iter().filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
            let Ok(bytes) = fs::read(path) else { continue };
            let spec: Value = serde_json::from_slice(&bytes).unwrap();
            for device in items(&spec["devices"]) {
                defined.insert(
                    format!("{}={}", text(&spec["kind"]), text(&device["name"])),
                    device["containerEdits"].clone(),
                );
            }
        }
        let mut all = Edits::default();
        for id in devices.iter().flat_map(|device| &device.cdi_device_ids) {
            let edits = defined.get(id).ok_or(id)?;
            let number = |node: &Value| (node["major"].as_u64().unwrap(), node["minor"].as_u64().unwrap());
            all.nodes.extend(items(&edits["deviceNodes"]).map(|node| (text(&node["path"]).into(), number(node))));
            all.mounts.extend(
                items(&edits["mounts"])
                    .map(|mount| (text(&mount["containerPath"]).into(), text(&mount["hostPath"]).into())),
            );
            all.env.extend(items(&edits["env"]).map(|variable| text(variable).into()));
        }
        Ok(all)
    }

    /// Prepares a new claim for `device` and gives what its container would get.
    #[track_caller]
    pub fn edits_for(&self, device: &str) -> Edits {
        self.edits(&self.prepare(&self.claim(device)).unwrap()).unwrap()
    }

    /// The first report on a new health stream: the message for each device that is not healthy.
    pub fn unhealthy(&self) -> BTreeMap<String, String> {
        let report = block_on(async {
            let mut client = DraResourceHealthClient::new(connect(self.endpoint.as_ref()).await?);
            Ok(client.node_watch_resources(NodeWatchResourcesRequest {}).await?.into_inner().message().await?)
        });
        let sick =
            report.unwrap().unwrap().devices.into_iter().filter(|device| device.health() != HealthStatus::Healthy);
        sick.map(|device| (device.device.unwrap().device_name, device.message)).collect()
    }

    async fn client(&self) -> Outcome<DraPluginClient<Channel>> {
        Ok(DraPluginClient::new(connect(self.endpoint.as_ref()).await?))
    }
}

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) fn block_on<T>(future: impl Future<Output = Outcome<T>>) -> Result<T, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(future).map_err(|error| error.to_string())
}

async fn connect(socket: &Path) -> Outcome<Channel> {
    Ok(tonic::transport::Endpoint::new(format!("unix://{}", socket.display()))?.connect().await?)
}

pub(super) async fn register(socket: &Path, name: &str) -> Outcome<String> {
    let mut client = RegistrationClient::new(connect(socket).await?);
    let info = client.get_info(InfoRequest {}).await?.into_inner();
    if (&*info.r#type, &*info.name) != ("DRAPlugin", name) {
        return Err(format!("{info:?} is not the DRA plugin {name}").into());
    }
    client.notify_registration_status(RegistrationStatus { plugin_registered: true, error: String::new() }).await?;
    Ok(info.endpoint)
}
