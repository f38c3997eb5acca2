//! What only the API server can tell.

use std::{collections::BTreeSet, env::consts::ARCH};

use gpudra_controller::{NodeUsers, node_users, probe_features, request};
use gpudra_model::{Cluster, Dialect, Features, Inventory, Reason, Vendor, cause_chain};
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1::{Node, Pod},
    resource::v1::ResourceSlice,
};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::Finding;
use crate::{cli::ClusterArgs, cluster};

/// What `gpudra run` does: group, resource, namespace and verbs. The chart grants the same.
const RIGHTS: [(&str, &str, &str, &[&str]); 5] = [
    ("resource.k8s.io", "resourceslices", "", &["list", "watch", "create", "update", "delete"]),
    ("resource.k8s.io", "resourceclaims", "", &["get", "list"]),
    ("", "nodes", "", &["get", "list", "watch"]),
    ("", "pods", "", &["list"]),
    ("", "events", "default", &["create"]),
];

/// What was found: good, or bad with its reason.
type Verdict = Result<String, (Reason, String)>;

pub(super) struct ApiView {
    node: Result<Node, String>,
    features: Result<Features, String>,
    denied: Result<Vec<String>, String>,
    pub(super) slices: Result<Vec<ResourceSlice>, String>,
    pods: Vec<Pod>,
    pub(super) users: Result<NodeUsers, String>,
}

impl ApiView {
    /// The error says why the cluster is out of sight.
    pub(super) async fn gather(args: &ClusterArgs, node: &str) -> Result<Self, String> {
        let client = cluster::connect(args).await.map_err(|error| match args.kubeconfig {
            Some(_) => cause_chain(error.as_ref()),
            None => "there is no kubeconfig, and this is not a pod".into(),
        })?;
        request("reach the API server", client.apiserver_version()).await?;
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = cluster::list(Api::all(client.clone()), on_node.clone().labels(cluster::OWN_PODS)).await;
        Ok(Self {
            node: request("get the node", Api::all(client.clone()).get(node)).await,
            features: probe_features(&client, node).await,
            denied: denied(&client).await,
            users: node_users(&client, node, |_, _| false, false).await,
            slices: request("list resourceslices", Api::all(client).list(&on_node)).await.map(|list| list.items),
            pods: pods.unwrap_or_default(),
        })
    }

    pub(super) fn node(&self) -> Result<&Node, &str> {
        self.node.as_ref().map_err(String::as_str)
    }

    pub(super) fn cluster(&self) -> Cluster {
        let node = self.node.clone().unwrap_or_default();
        let features = self.features.clone().unwrap_or_default();
        Cluster::new(String::new(), node.labels().clone(), node.annotations().clone(), features)
    }
}

async fn denied(client: &Client) -> Result<Vec<String>, String> {
    let mut denied = Vec::new();
    for (group, resource, namespace, verbs) in RIGHTS {
        for verb in verbs {
            let [group, resource, namespace, verb] =
                [group, resource, namespace, verb].map(|text| Some(text.to_owned()));
            let name = format!("{} {}", verb.as_deref().unwrap_or_default(), resource.as_deref().unwrap_or_default());
            let resource_attributes =
                Some(ResourceAttributes { group, resource, namespace, verb, ..Default::default() });
            let review = SelfSubjectAccessReview {
                spec: SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() },
                ..Default::default()
            };
            let answer =
                request("review its own rights", Api::all(client.clone()).create(&Default::default(), &review)).await?;
            denied.extend(answer.status.is_none_or(|status| !status.allowed).then_some(name));
        }
    }
    Ok(denied)
}

pub(super) fn check(view: Result<&ApiView, &str>, inventory: &Inventory) -> Vec<Finding> {
    type Check<'a> = &'a dyn Fn(&ApiView) -> Result<Verdict, String>;
    let checks: [(_, Check); 4] = [
        ("rbac", &|view| view.denied.clone().map(|denied| rights(&denied))),
        ("feature gates", &|view| view.features.clone().map(|features| Ok(gates(&features)))),
        ("rival plugins", &|view| Ok(rivals(view.node()?, view.slices.as_ref()?, inventory))),
        ("architecture", &|view| architecture(view.node()?, &view.pods)),
    ];
    let finding = |(check, verdict): (_, Check)| match view.map_err(str::to_owned).and_then(verdict) {
        Ok(Ok(detail)) => Finding::ok(check, detail),
        Ok(Err((reason, cause))) => Finding::failed(check, reason, cause),
        Err(why) => Finding::skipped(check, why),
    };
    checks.map(finding).into()
}

fn rights(denied: &[String]) -> Verdict {
    match denied {
        [] => Ok("this identity may do all that gpudra does".into()),
        _ => Err((Reason::PermissionDenied, format!("this identity may not {}", denied.join(", ")))),
    }
}

fn gates(features: &Features) -> String {
    let gate =
        |name, is_on, otherwise| if is_on { format!("{name} is on") } else { format!("{name} is off ({otherwise})") };
    [
        gate("DRADeviceTaints", features.taints, "sick GPUs are withdrawn"),
        gate("DRAPartitionableDevices", features.counters, "no partitions on demand"),
        gate("DRAConsumableCapacity", features.consumable_capacity, "shares are equal"),
    ]
    .join("; ")
}

fn rivals(node: &Node, slices: &[ResourceSlice], inventory: &Inventory) -> Verdict {
    let allocatable = node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
    let is_served = |vendor: Vendor| inventory.offered().any(|device| device.vendor == vendor);
    let resources =
        allocatable.filter(|(name, amount)| Vendor::of_resource(name).is_some_and(is_served) && amount.0 != "0");
    let of_others =
        slices.iter().map(|slice| &slice.spec).filter(|spec| Dialect::of_pool(&spec.driver, &spec.pool.name).is_none());
    let drivers =
        of_others.filter(|spec| Dialect::of_driver(&spec.driver).and_then(Dialect::vendor).is_some_and(is_served));
    let mut found: BTreeSet<_> = resources.map(|(name, _)| format!("a device plugin offers {name}")).collect();
    found.extend(drivers.map(|spec| format!("the DRA driver {} publishes slices", spec.driver)));
    match found.is_empty() {
        true => Ok("no other plugin offers these GPUs".into()),
        false => Err((
            Reason::RivalPlugin,
            format!("{} on this node, so one GPU can get two owners", Vec::from_iter(found).join(" and ")),
        )),
    }
}

fn architecture(node: &Node, pods: &[Pod]) -> Result<Verdict, String> {
    let ours = if ARCH == "aarch64" { "arm64" } else { "amd64" };
    let theirs = node.status.as_ref().and_then(|status| status.node_info.as_ref()).map(|info| &info.architecture);
    let theirs = theirs.filter(|name| !name.is_empty()).ok_or("the Node does not state it")?;
    let containers =
        pods.iter().flat_map(|pod| pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten()));
    let mut unrunnable = containers.filter(|container| {
        let endings = [&container.state, &container.last_state]
            .into_iter()
            .filter_map(|state| state.as_ref()?.terminated.as_ref()?.message.as_ref());
        endings.into_iter().any(|message| message.contains("exec format error"))
    });
    Ok(match unrunnable.next() {
        Some(container) => {
            Err((Reason::WrongArchitecture, format!("the image {} cannot run on this {theirs} node", container.image)))
        }
        None if theirs != ours => {
            Err((Reason::WrongArchitecture, format!("the node is {theirs}, and this gpudra is built for {ours}")))
        }
        None => Ok(format!("the node and this gpudra are both {ours}")),
    })
}
