//! `gpudra status`

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use anyhow::{Error, Result};
use gpudra_controller::request;
use gpudra_explain::{GpuStatus, NodeStatus, Part};
use gpudra_model::plain_text;
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use crate::{
    cli::{Format, StatusArgs},
    cluster, snapshot, terminal,
};

/// Between the brackets. It divides evenly into 1, 2, 3, 4, 6, 8 or 12 parts with lines between them.
const BAR_WIDTH: usize = 23;
/// Stands for a pod that `-n` leaves out.
const ELSEWHERE: &str = "(other namespace)";

pub(crate) async fn show(args: &StatusArgs) -> Result<()> {
    let client = cluster::connect(&args.cluster).await?;
    let snapshot = snapshot::take(&client, args.node.as_deref()).await?;
    // Without the claims, every GPU would look free.
    snapshot.claims.as_ref().map_err(|denial| Error::msg(denial.clone()))?;
    let mut nodes = gpudra_explain::status(&snapshot);
    if let Some(node) = args.node.as_ref().filter(|_| nodes.is_empty()) {
        request("get the node", Api::<Node>::all(client).get_metadata(node)).await.map_err(Error::msg)?;
    }
    if let Some(namespace) = &args.namespace {
        let pods = nodes
            .iter_mut()
            .flat_map(|node| &mut node.gpus)
            .flat_map(|gpu| &mut gpu.parts)
            .flat_map(|part| &mut part.pods);
        pods.filter(|pod| pod.split('/').next() != Some(namespace)).for_each(|pod| *pod = ELSEWHERE.into());
    }
    let text = match args.output {
        Format::Json => format!("{:#}", serde_json::json!({"nodes": nodes})),
        Format::Table if nodes.is_empty() => "gpudra publishes no GPU, and reports no problem.".into(),
        Format::Table => table(&nodes),
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn table(nodes: &[NodeStatus]) -> String {
    let gpus = || nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu)));
    let row = |(node, gpu): (&NodeStatus, &GpuStatus)| {
        let pods: BTreeSet<_> = gpu.parts.iter().flat_map(|part| &part.pods).map(String::as_str).collect();
        let pods = if pods.is_empty() { "-".into() } else { Vec::from_iter(pods).join(", ") };
        let gib = |bytes: u64| format!("{:.1}", bytes as f64 / f64::from(1 << 30)).trim_end_matches(".0").to_owned();
        let free =
            if gpu.memory == 0 { "-".into() } else { format!("{}/{} GiB", gib(gpu.free_memory), gib(gpu.memory)) };
        let model = gpu.model.clone().unwrap_or_else(|| "-".into());
        [node.name.clone(), gpu.name.clone(), model, gpu.health.clone(), free, bar(&gpu.parts), pods]
    };
    let table = terminal::table(["NODE", "GPU", "MODEL", "HEALTH", "FREE", "PARTS", "PODS"], gpus().map(row));
    let is_out = [false].into_iter().chain(gpus().map(|(_, gpu)| gpu.health != GpuStatus::HEALTHY));
    let mut lines: Vec<_> = table
        .lines()
        .zip(is_out)
        .map(|(line, is_out)| if is_out { terminal::alarming(line) } else { line.into() })
        .collect();
    lines.truncate(if lines.len() > 1 { usize::MAX } else { 0 });

    let problems = nodes
        .iter()
        .flat_map(|node| node.problems.iter().map(|problem| plain_text(&format!("{}: {problem}", node.name))));
    [lines.join("\n"), problems.collect::<Vec<_>>().join("\n")].join("\n\n").trim().to_owned()
}

/// Each part is as wide as its memory, and filled if it is held. Lines part them where there is room.
fn bar(parts: &[Part]) -> String {
    if parts.is_empty() {
        return "-".into();
    }
    let has_lines = 2 * parts.len() <= BAR_WIDTH + 1;
    // With lines, each part has one cell to start with.
    let spare = if has_lines { BAR_WIDTH + 1 - 2 * parts.len() } else { BAR_WIDTH };
    let weight = |part: &Part| u128::from(part.memory.max(1));
    let (total, mut so_far, mut drawn) = (parts.iter().map(weight).sum::<u128>(), 0, 0);
    let cells = parts.iter().map(|part| {
        so_far += weight(part);
        let edge = (so_far * spare as u128).div_ceil(total) as usize;
        let width = edge - std::mem::replace(&mut drawn, edge) + usize::from(has_lines);
        if part.pods.is_empty() { "░" } else { "█" }.repeat(width)
    });
    format!("[{}]", cells.collect::<Vec<_>>().join(if has_lines { "|" } else { "" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_has_one_width_and_shows_every_holder() {
        let parts = |count: usize| -> Vec<_> {
            (0..count)
                .map(|index| Part {
                    device: String::new(),
                    memory: 5,
                    pods: vec![String::new(); usize::from(index == 0)],
                })
                .collect()
        };
        assert_eq!(bar(&parts(4)), "[█████|░░░░░|░░░░░|░░░░░]");
        for bar in (1..=64).map(|count| bar(&parts(count))) {
            assert!(bar.chars().count() == BAR_WIDTH + 2 && bar.starts_with("[█"), "{bar}");
        }
    }
}
