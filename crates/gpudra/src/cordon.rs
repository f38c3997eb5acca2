//! `gpudra cordon` and `uncordon`. Both are annotations on the Node, which that node's gpudra follows.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use anyhow::{Error, Result, bail};
use gpudra_controller::{problem_in, request};
use gpudra_model::{CORDON_PREFIX, Dialect, PciAddress, UNCORDON_PREFIX};
use k8s_openapi::{
    api::{core::v1::Node, resource::v1::ResourceSlice},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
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
    request("annotate the node", Api::<Node>::all(client).patch_metadata(&args.node, &Default::default(), &patch))
        .await
        .map_err(Error::msg)?;
    Ok(writeln!(io::stdout(), "{gpu} on {} {done}", args.node)?)
}

/// A GPU that is out of the slices is still known by its cordon or by the Events about it.
async fn find_gpu(client: &Client, GpuArgs { node, gpu: text, .. }: &GpuArgs) -> Result<PciAddress> {
    let metadata =
        request("get the node", Api::<Node>::all(client.clone()).get_metadata(node)).await.map_err(Error::msg)?;
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let slices = cluster::list(Api::<ResourceSlice>::all(client.clone()), on_node).await.map_err(Error::msg)?;
    let ours = slices
        .into_iter()
        .map(|slice| slice.spec)
        .filter(|spec| Dialect::of_pool(&spec.driver, &spec.pool.name).is_some());
    let devices: Vec<_> = ours.flat_map(|spec| spec.devices).flatten().collect();
    let events = snapshot::node_events(client, Some(node)).await;

    let in_events = events.iter().filter_map(|event| Some(problem_in(event)?.0.gpu?.gpu_name()));
    let cordoned = metadata.annotations().keys().filter_map(|key| key.strip_prefix(CORDON_PREFIX).map(str::to_owned));
    let names = devices.iter().map(|device| device.name.clone()).chain(cordoned).chain(in_events);
    let known: BTreeSet<_> = names.filter_map(|name| PciAddress::from_device_name(&name)).collect();

    let by_uuid = devices.iter().find(|device| {
        let uuid = device.attributes.as_ref().and_then(|attributes| attributes.get("uuid")?.string.as_ref());
        uuid.is_some_and(|uuid| uuid.eq_ignore_ascii_case(text))
    });
    let wanted =
        text.parse().ok().or_else(|| PciAddress::from_device_name(by_uuid.map_or(text, |device| &device.name)));
    match wanted.filter(|gpu| known.contains(gpu)) {
        Some(gpu) => Ok(gpu),
        None if known.is_empty() => bail!("gpudra knows no GPU on node {node}; see whether its pod there is Ready"),
        None => bail!(
            "node {node} has no GPU {text:?}; it has {}",
            known.iter().map(|gpu| gpu.gpu_name()).collect::<Vec<_>>().join(", ")
        ),
    }
}
