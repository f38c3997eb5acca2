//! The benchmark as scheduler and kubelet of one node, over one open connection.

use std::slice;

use futures_util::future::join_all;
use gpudra_proto::dra::{
    NodePrepareResourcesRequest, NodeUnprepareResourcesRequest, dra_plugin_client::DraPluginClient,
};
use gpudra_tests::{Claim, Driver, text};
use hyper::Method;
use serde_json::{Value, json};
use tonic::transport::{Channel, Endpoint};

use crate::api::{Api, DRA};

pub(crate) struct Kubelet<'a> {
    api: &'a Api,
    driver: &'a Driver,
    client: DraPluginClient<Channel>,
    devices: Vec<String>,
}

pub(crate) fn path_of(claim: &Claim) -> String {
    format!("{DRA}/namespaces/{}/resourceclaims/{}", claim.namespace, claim.name)
}

impl<'a> Kubelet<'a> {
    /// Waits for the node to be Ready. Its claims get a namespace of their own, with the node's name.
    pub(crate) fn new(api: &'a Api, driver: &'a Driver) -> Self {
        let metadata = json!({"name": driver.node, "labels": {"resource.kubernetes.io/admin-access": "true"}});
        api.call(Method::POST, "/api/v1/namespaces", &json!({"metadata": metadata}));
        let endpoint = Endpoint::new(format!("unix://{}", driver.endpoint())).unwrap();
        let channel = api.runtime.block_on(endpoint.connect()).unwrap();
        driver.wait_ready();
        Self { api, driver, client: DraPluginClient::new(channel), devices: driver.schedulable() }
    }

    /// A new claim that is allocated the device of this number. After the last device, the numbers start again.
    pub(crate) fn claim(&self, number: usize) -> Claim {
        self.claim_device(self.device(number))
    }

    pub(crate) fn claim_device(&self, device: &str) -> Claim {
        self.allocate(&self.driver.result("gpu", device))
    }

    /// As [`Self::claim`], with admin access, so that any number of them fit on a device.
    pub(crate) fn admin_claim(&self, number: usize) -> Claim {
        let mut result = self.driver.result("gpu", self.device(number));
        result["adminAccess"] = json!(true);
        self.allocate(&result)
    }

    fn device(&self, number: usize) -> &str {
        &self.devices[number % self.devices.len()]
    }

    /// Creates a claim, and gives it this result of an allocation.
    fn allocate(&self, result: &Value) -> Claim {
        let namespace = self.driver.node.clone();
        let exactly = json!({"deviceClassName": "gpu.gpudra.dev", "adminAccess": result["adminAccess"]});
        let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}});
        let new = json!({"metadata": {"generateName": "claim-"}, "spec": spec});
        let mut object = self.api.call(Method::POST, &format!("{DRA}/namespaces/{namespace}/resourceclaims"), &new);
        let metadata = &object["metadata"];
        let claim = Claim { namespace, uid: text(&metadata["uid"]).into(), name: text(&metadata["name"]).into() };

        let pod = json!({"resource": "pods", "name": claim.name, "uid": claim.uid});
        object["status"] = json!({"allocation": {"devices": {"results": [result]}}, "reservedFor": [pod]});
        self.api.call(Method::PUT, &format!("{}/status", path_of(&claim)), &object);
        claim
    }

    /// One call for each claim, all at once.
    pub(crate) fn prepare(&self, claims: &[Claim]) {
        let calls = claims.iter().map(|claim| self.call_prepare(slice::from_ref(claim)));
        self.api.runtime.block_on(join_all(calls));
    }

    /// One call that has no claim.
    pub(crate) fn prepare_nothing(&self) {
        self.api.runtime.block_on(self.call_prepare(&[]));
    }

    async fn call_prepare(&self, claims: &[Claim]) {
        let request = NodePrepareResourcesRequest { claims: claims.into() };
        let reply = self.client.clone().node_prepare_resources(request).await.unwrap();
        let answers = reply.into_inner().claims;
        assert!(claims.iter().all(|claim| answers[&claim.uid].devices.len() == 1), "{answers:?}");
    }

    pub(crate) fn unprepare(&self, claims: &[Claim]) {
        let request = NodeUnprepareResourcesRequest { claims: claims.into() };
        let mut client = self.client.clone();
        let reply = self.api.runtime.block_on(client.node_unprepare_resources(request)).unwrap();
        let answers = reply.into_inner().claims;
        assert!(claims.iter().all(|claim| answers[&claim.uid].error.is_empty()), "{answers:?}");
    }

    /// Unprepares the claims, and deletes them.
    pub(crate) fn release(&self, claims: &[Claim]) {
        self.unprepare(claims);
        for claim in claims {
            self.api.delete(&path_of(claim));
        }
    }
}
