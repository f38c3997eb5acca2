//! `gpudra why POD` and `gpudra why KIND/NAME`

use std::io::{self, Write};

use anyhow::{Context, Result};
use gpudra_controller::{RequestError, bounded_request, get_object, list_all, pods_of};
use gpudra_explain::why::{Case, Cause, Explanation, Inquiry, Workload};
use gpudra_model::Version;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::{ReplicaSet, StatefulSet},
        batch::v1::Job,
        core::v1::Pod,
        resource::v1::ResourceClaimTemplate,
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, ListParams, ObjectMeta},
    core::DynamicObject,
};
use serde_json::json;

use crate::{
    cli::{Format, WhyArgs},
    cluster,
    snapshot::{self, unless_forbidden},
};

pub(crate) async fn explain(args: &WhyArgs) -> Result<()> {
    let client = cluster::connect(&args.cluster).await?;
    let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace());
    let workload = &args.workload;
    let (pod, explanation) = if workload.is_pod() {
        let pods = Api::<Pod>::namespaced(client.clone(), namespace);
        let pod = bounded_request("get the pod", get_object(&pods, &workload.name)).await?;
        let missing = || format!("namespace {namespace} has no pod {}; name another with -n", workload.name);
        (Some(workload.name.clone()), explain_pod(&client, namespace, pod.with_context(missing)?).await?)
    } else {
        explain_owner(&client, namespace, workload).await?
    };

    let Explanation { cause, message, cure, .. } = explanation;
    let text = match args.output {
        Format::Table => {
            let which = pod.filter(|_| !workload.is_pod()).map(|pod| format!("\nThat is about its pod {pod}."));
            format!("{cause:?}: {message} {cure}").trim_end().to_owned() + &which.unwrap_or_default()
        }
        Format::Json => {
            format!(
                "{:#}",
                json!({"namespace": namespace, "pod": pod, "cause": cause, "message": message, "cure": cure})
            )
        }
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Gives the name of the pod that the answer is about, unless that pod could not be created.
async fn explain_owner(client: &Client, namespace: &str, owner: &Workload) -> Result<(Option<String>, Explanation)> {
    let (replica_sets, stateful_sets, jobs, pods, events) = tokio::join!(
        owners_of_pods::<ReplicaSet>(client, namespace),
        owners_of_pods::<StatefulSet>(client, namespace),
        owners_of_pods::<Job>(client, namespace),
        list_all(Api::namespaced(client.clone(), namespace), ListParams::default()),
        list_all(Api::namespaced(client.clone(), namespace), ListParams::default()),
    );
    let family = owner.family(&[replica_sets?, stateful_sets?, jobs?].concat());
    let failure = family.failure_to_create(&events.unwrap_or_default());
    let Some(pod) = family.pod_to_explain(pods?) else {
        let missing =
            || format!("namespace {namespace} has no pod of {owner}; check that name, or name another with -n");
        return Ok((None, failure.with_context(missing)?));
    };

    let name = pod.name_any();
    let explanation = explain_pod(client, namespace, pod).await?;
    Ok(match failure {
        Some(failure) if matches!(explanation.cause, Cause::HasGpu | Cause::NoGpuRequested) => (None, failure),
        _ => (Some(name), explanation),
    })
}

/// The objects of a kind that stands between pods and their topmost owner. None, if the user may not see them.
async fn owners_of_pods<K>(client: &Client, namespace: &str) -> Result<Vec<(&'static str, ObjectMeta)>, RequestError>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + k8s_openapi::Resource,
{
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &ApiResource::erase::<K>(&()));
    let action = format!("list {}", K::URL_PATH_SEGMENT);
    let objects = unless_forbidden(bounded_request(&action, api.list_metadata(&ListParams::default())).await)?;
    Ok(objects.into_iter().flatten().map(|object| (K::KIND, object.metadata)).collect())
}

async fn explain_pod(client: &Client, namespace: &str, pod: Pod) -> Result<Explanation> {
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    let (mut case, templates) = gather(client, namespace, pod).await?;
    // A job with a channel is judged by all its pods, and by the cliques of their nodes.
    let has_channel = case.claims.values().any(|claim| gpudra_explain::channel_of(claim).is_some());
    let node = node.filter(|_| !has_channel);
    let (classes, snapshot, version) = tokio::join!(
        list_all(Api::all(client.clone()), ListParams::default()),
        snapshot::take(client, node.as_deref()),
        bounded_request("get the server's version", client.apiserver_version()),
    );
    let (classes, snapshot) = (unless_forbidden(classes)?, unless_forbidden(snapshot)?);
    let sees_devices = classes.is_some() && snapshot.is_some();
    case.classes = classes.unwrap_or_default();
    let snapshot = snapshot.unwrap_or_else(snapshot::empty);

    let mut inquiry = Inquiry::new(&case, &snapshot);
    inquiry.version = Version::from_kubernetes(&version?.git_version);
    inquiry.templates = templates;
    inquiry.sees_devices = sees_devices;
    if case.claims.values().any(|claim| pods_of(claim).count() > 1) {
        let pods = list_all(Api::namespaced(client.clone(), namespace), ListParams::default()).await;
        inquiry.neighbours = unless_forbidden(pods)?.unwrap_or_default();
    }
    Ok(inquiry.explain())
}

/// The case has no classes yet.
async fn gather(
    client: &Client,
    namespace: &str,
    pod: Pod,
) -> Result<(Case, Vec<ResourceClaimTemplate>), RequestError> {
    let about_pod = ListParams::default().fields(&format!("involvedObject.uid={}", pod.uid().unwrap_or_default()));
    let is_waiting = pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none());
    // A tenant may lack the right to list Events or Nodes, and the answer then does without them.
    let mut case = Case {
        events: list_all(Api::namespaced(client.clone(), namespace), about_pod).await.unwrap_or_default(),
        classes: Vec::new(),
        nodes: if is_waiting { list_all(Api::all(client.clone()), ListParams::default()).await.ok() } else { None },
        claims: Default::default(),
        templates: Default::default(),
        pod: pod.clone(),
    };
    let (claim_names, template_names) = Case::references(&pod);
    for name in claim_names {
        let claims = Api::namespaced(client.clone(), namespace);
        let claim = bounded_request("get resourceclaims", get_object(&claims, name)).await?;
        if let Some(claim) = claim {
            case.claims.insert(name.clone(), claim);
        }
    }
    let mut templates = Vec::new();
    for name in template_names {
        let api = Api::<ResourceClaimTemplate>::namespaced(client.clone(), namespace);
        if let Some(template) = bounded_request("get resourceclaimtemplates", get_object(&api, name)).await? {
            case.templates.insert(name.clone());
            templates.push(template);
        }
    }
    Ok((case, templates))
}
