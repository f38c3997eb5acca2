//! Claims: allocated by the test itself, or by the real scheduler.

use std::{collections::BTreeMap, sync::Once};

use gpudra_model::Dialect;
use serde_json::{Value, json};

use super::{Claim, Driver, unique};
use crate::{
    eventually, items,
    kubectl::{self, kubectl},
    repository, run, sharing, text, tool,
};

/// A pod that the scheduler has placed, with its claim. No kubelet runs it.
pub struct Workload {
    pub claim: Claim,
    pub devices: Vec<String>,
}

impl Workload {
    pub fn delete(self) {
        kubectl(&format!("delete pod/{0} resourceclaim/{0} --force", self.claim.name)).ok();
    }
}

impl Driver {
    /// Has the real scheduler place a pod on this node with a claim for `devices`. The error is its reason for refusing.
    pub fn schedule(&self, devices: &Value) -> Result<Workload, String> {
        static CLASSES: Once = Once::new();
        CLASSES.call_once(|| {
            let arguments =
                "template deploy/helm/gpudra --kube-version 1.34.3 --show-only templates/deviceclasses.yaml";
            kubectl::apply(&run(tool("helm").args(arguments.split(' ')).current_dir(repository()), "").ok()).ok();
        });
        let name = unique("workload");
        let claim = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": devices}});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
            "nodeSelector": {"kubernetes.io/hostname": self.node}, "tolerations": [{"operator": "Exists"}],
            "containers": [{"name": "main", "image": "none"}], "resourceClaims": [{"name": "gpu", "resourceClaimName": name}],
        }});
        kubectl::apply(&json!({"apiVersion": "v1", "kind": "List", "items": [claim, pod]}).to_string()).ok();

        let (is_placed, mut objects) = eventually("the scheduler's verdict", || {
            let objects = kubectl::get(&format!("pod/{name} resourceclaim/{name}"))["items"].take();
            let verdict = &objects[0]["status"]["conditions"][0];
            match (verdict["status"].as_str(), verdict["message"].as_str()) {
                (Some("True"), _) => Ok((true, objects)),
                (_, Some(message)) if message.contains("cannot allocate all claims") => Ok((false, objects)),
                _ => Err(verdict.clone()),
            }
        });
        let results = objects[1]["status"]["allocation"]["devices"]["results"].take();
        let claim = Claim { namespace: "default".into(), uid: text(&objects[1]["metadata"]["uid"]).into(), name };
        let workload =
            Workload { claim, devices: items(&results).map(|result| text(&result["device"]).into()).collect() };
        if is_placed {
            return Ok(workload);
        }
        workload.delete();
        Err(objects[0]["status"]["conditions"][0]["message"].to_string())
    }

    /// For a pod that must fit. The scheduler's view of the slices may lag, so a refusal is not final.
    #[track_caller]
    pub fn place(&self, devices: &Value) -> Workload {
        eventually("a place for the pod", || self.schedule(devices))
    }

    /// A claim that has been allocated one device, with these `sharing` options.
    pub fn claim_sharing(&self, device: &str, options: &Value) -> Claim {
        let mut config = sharing(options);
        config["source"] = json!("FromClaim");
        self.claim_with(&json!({"results": [self.result("gpu", device)], "config": [config]}))
    }

    /// One line of an allocation.
    pub fn result(&self, request: &str, device: &str) -> Value {
        let pool = format!("{}/{}", self.node, Dialect::of_driver(self.name).unwrap().tag());
        json!({"request": request, "driver": self.name, "pool": pool, "device": device})
    }

    /// A claim that has been allocated one device.
    pub fn claim(&self, device: &str) -> Claim {
        self.claim_with(&json!({"results": [self.result("gpu", device)]}))
    }

    /// A claim whose `status.allocation.devices` is given. Null leaves it unallocated.
    pub fn claim_with(&self, devices: &Value) -> Claim {
        let (name, namespace) = (unique("claim"), "tests".to_owned());
        let mut requests = BTreeMap::new();
        for result in items(&devices["results"]) {
            let class = "gpu.gpudra.dev";
            let request = match text(&result["request"]).split_once('/') {
                Some((name, sub)) => json!({"name": name, "firstAvailable": [{"name": sub, "deviceClassName": class}]}),
                None => {
                    json!({"name": result["request"], "exactly": {"deviceClassName": class, "adminAccess": result["adminAccess"]}})
                }
            };
            requests.insert(request["name"].to_string(), request);
        }
        let labels = json!({"resource.kubernetes.io/admin-access": "true"});
        static NAMESPACE: Once = Once::new();
        NAMESPACE.call_once(|| {
            kubectl::apply(
                &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": labels}})
                    .to_string(),
            )
            .ok();
        });
        let claim = json!({
            "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name, "namespace": namespace},
            "spec": {"devices": {"requests": requests.values().collect::<Vec<_>>()}},
        });
        let uid = text(&kubectl::apply(&claim.to_string()).json()["metadata"]["uid"]).to_owned();
        if !devices.is_null() {
            let status = json!({"status": {"allocation": {"devices": devices}}});
            kubectl::patch(&format!("resourceclaim {name} -n {namespace} --subresource status"), &status).ok();
        }
        Claim { namespace, uid, name }
    }
}
