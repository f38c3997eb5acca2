//! `gpudra why POD`

use std::io::{self, Write};

use anyhow::{Context, Result};
use gpudra_controller::{RequestError, bounded_request, get_object, list_all};
use gpudra_explain::{Case, Explanation};
use gpudra_model::Version;
use k8s_openapi::api::{core::v1::Pod, resource::v1::ResourceClaimTemplate};
use kube::{Api, Client, ResourceExt, api::ListParams};
use serde_json::json;

use crate::{
    cli::{Format, WhyArgs},
    cluster, snapshot,
};

pub(crate) async fn explain(args: &WhyArgs) -> Result<()> {
    let client = cluster::connect(&args.cluster).await?;
    let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace());
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let pod = bounded_request("get the pod", get_object(&pods, &args.pod)).await;
    let missing = || format!("namespace {namespace} has no pod {}; name another with -n", args.pod);
    let pod = pod?.with_context(missing)?;

    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
    let (case, snapshot, version) = tokio::join!(
        gather(&client, namespace, pod),
        snapshot::take(&client, node.as_deref()),
        bounded_request("get the server's version", client.apiserver_version()),
    );
    let version = Version::from_kubernetes(&version?.git_version);
    let explanation = gpudra_explain::why_on_version(&case?, &snapshot?, version);
    let Explanation { cause, message, cure, .. } = explanation;
    let text = match args.output {
        Format::Table => format!("{cause:?}: {message} {cure}").trim_end().to_owned(),
        Format::Json => format!(
            "{:#}",
            json!({"namespace": namespace, "pod": args.pod, "cause": cause, "message": message, "cure": cure})
        ),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

async fn gather(client: &Client, namespace: &str, pod: Pod) -> Result<Case, RequestError> {
    let about_pod = ListParams::default().fields(&format!("involvedObject.uid={}", pod.uid().unwrap_or_default()));
    let is_waiting = pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none());
    // A tenant may lack the right to list Events or Nodes, and the answer then does without them.
    let mut case = Case {
        events: list_all(Api::namespaced(client.clone(), namespace), about_pod).await.unwrap_or_default(),
        classes: list_all(Api::all(client.clone()), ListParams::default()).await?,
        nodes: if is_waiting { list_all(Api::all(client.clone()), ListParams::default()).await.ok() } else { None },
        claims: Default::default(),
        templates: Default::default(),
        pod: pod.clone(),
    };
    let (claims, templates) = Case::references(&pod);
    for name in claims {
        let claims = Api::namespaced(client.clone(), namespace);
        let claim = bounded_request("get resourceclaims", get_object(&claims, name)).await?;
        if let Some(claim) = claim {
            case.claims.insert(name.clone(), claim);
        }
    }
    for name in templates {
        let templates = Api::<ResourceClaimTemplate>::namespaced(client.clone(), namespace);
        let template = bounded_request("get resourceclaimtemplates", get_object(&templates, name)).await?;
        if template.is_some() {
            case.templates.insert(name.clone());
        }
    }
    Ok(case)
}
