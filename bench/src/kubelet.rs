//! The benchmark as scheduler and kubelet of one node, over one open connection.

use futures_util::future::join_all;
use gpudra_proto::dra::{
    NodePrepareResourcesRequest, NodeUnprepareResourcesRequest, dra_plugin_client::DraPluginClient,
};
use gpudra_tests::{Claim, Driver, text};
use hyper::Method;
use serde_json::json;
use tonic::transport::{Channel, Endpoint};

use crate::api::{Api, DRA};

pub(crate) struct Kubelet<'a> {
    api: &'a Api,
    driver: &'a Driver,
    client: DraPluginClient<Channel>,
    pub(crate) gpus: Vec<String>,
}

pub(crate) fn path_of(claim: &Claim) -> String {
    format!("{DRA}/namespaces/{}/resourceclaims/{}", claim.namespace, claim.name)
}

impl<'a> Kubelet<'a> {
    pub(crate) fn new(api: &'a Api, driver: &'a Driver) -> Self {
        let metadata = json!({"name": driver.node, "labels": {"resource.kubernetes.io/admin-access": "true"}});
        api.call(Method::POST, "/api/v1/namespaces", &json!({"metadata": metadata}));
        let channel = api.runtime.block_on(Endpoint::new(format!("unix://{}", driver.endpoint())).unwrap().connect());
        Self { api, driver, client: DraPluginClient::new(channel.unwrap()), gpus: driver.wait_for_schedulable(8) }
    }

    /// A new claim that is allocated the GPU of this number.
    pub(crate) fn claim(&self, number: usize, admin: bool) -> Claim {
        let (namespace, admin) = (self.driver.node.clone(), admin.then_some(true));
        let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu.gpudra.dev", "adminAccess": admin}});
        let claim = json!({"metadata": {"generateName": "claim-"}, "spec": {"devices": {"requests": [request]}}});
        let mut claim = self.api.call(Method::POST, &format!("{DRA}/namespaces/{namespace}/resourceclaims"), &claim);
        let [uid, name] = ["uid", "name"].map(|key| text(&claim["metadata"][key]).to_owned());

        let mut result = self.driver.result("gpu", &self.gpus[number % self.gpus.len()]);
        result["adminAccess"] = json!(admin);
        let pod = json!({"resource": "pods", "name": name, "uid": uid});
        claim["status"] = json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [pod]});
        let id = Claim { namespace, uid, name };
        self.api.call(Method::PUT, &format!("{}/status", path_of(&id)), &claim);
        id
    }

    /// One call for each claim, all at once. With no claim, one empty call.
    pub(crate) fn prepare(&self, claims: &[Claim]) {
        let calls = claims.chunks(1).chain(claims.is_empty().then_some(claims)).map(async |claims| {
            let reply =
                self.client.clone().node_prepare_resources(NodePrepareResourcesRequest { claims: claims.into() }).await;
            let answers = reply.unwrap().into_inner().claims;
            assert!(claims.iter().all(|claim| answers[&claim.uid].devices.len() == 1), "{answers:?}");
        });
        self.api.runtime.block_on(join_all(calls));
    }

    pub(crate) fn unprepare(&self, claims: &[Claim]) {
        let mut client = self.client.clone();
        let reply = self
            .api
            .runtime
            .block_on(client.node_unprepare_resources(NodeUnprepareResourcesRequest { claims: claims.into() }));
        let answers = reply.unwrap().into_inner().claims;
        assert!(claims.iter().all(|claim| answers[&claim.uid].error.is_empty()), "{answers:?}");
    }

    pub(crate) fn release(&self, claims: &[Claim]) {
        self.unprepare(claims);
        claims.iter().for_each(|claim| self.api.delete(&path_of(claim)));
    }
}
