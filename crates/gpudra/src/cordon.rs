//! `gpudra cordon` and `uncordon`. Both are annotations on the Node, which that node's gpudra follows.

use std::io::{self, Write};

use anyhow::Result;
use gpudra_controller::{bounded_request, list_all};
use gpudra_model::{CORDON_PREFIX, PciAddress, UNCORDON_PREFIX};
use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use kube::{
    Api, Client,
    api::{ListParams, Patch},
};
use serde_json::{Value, json};

use crate::{cli::GpuArgs, cluster, snapshot};

pub(crate) async fn cordon(args: &GpuArgs) -> Result<()> {
    annotate(args, "cordoned", |gpu, now| json!({format!("{CORDON_PREFIX}{gpu}"): now})).await
}

pub(crate) async fn uncordon(args: &GpuArgs) -> Result<()> {
    annotate(
        args,
        "uncordoned",
        |gpu, now| json!({format!("{CORDON_PREFIX}{gpu}"): null, format!("{UNCORDON_PREFIX}{gpu}"): now}),
    )
    .await
}

async fn annotate(args: &GpuArgs, done: &str, annotations: impl Fn(&str, String) -> Value) -> Result<()> {
    let client = cluster::connect(&args.cluster).await?;
    let gpu = find_gpu(&client, args).await?.gpu_name();
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations(&gpu, Timestamp::now().to_string())}}));
    let nodes = Api::<Node>::all(client);
    bounded_request("annotate the node", nodes.patch_metadata(&args.node, &Default::default(), &patch)).await?;
    Ok(writeln!(io::stdout(), "{gpu} on {} {done}", args.node)?)
}

async fn find_gpu(client: &Client, args: &GpuArgs) -> Result<PciAddress> {
    let node = bounded_request("get the node", Api::<Node>::all(client.clone()).get_metadata(&args.node)).await?;
    let on_node = ListParams::default().fields(&format!("spec.nodeName={}", args.node));
    let slices = list_all(Api::all(client.clone()), on_node).await?;
    let events = snapshot::node_events(client, Some(&args.node)).await;
    Ok(gpudra_explain::find_gpu(&args.gpu, &node.metadata, &slices, &events)?)
}
