//! Devices that are not in the slices at all. What the nodes report decides between the claim and the node.

use std::collections::BTreeSet;

use gpudra_model::{Dialect, PciAddress, Problem, Reason, Vendor};

use super::{Cause, Explanation, matching::Mismatch, requests::Wish};
use crate::{Snapshot, reports};

type IsEligible<'a> = &'a dyn Fn(&str) -> bool;

/// No device matches `wish`.
pub(super) fn explain(snapshot: &Snapshot, is_eligible: IsEligible, wish: &Wish, mismatch: Mismatch) -> Explanation {
    let Mismatch { is_of_class, term, values } = mismatch;
    let (class, request) = (wish.class.metadata.name.as_deref().unwrap_or_default(), &wish.terms.name);
    let wants_partition =
        ["partition", "profile", "mig"].iter().any(|word| class.contains(word) || term.contains(word));
    // A GPU that is out says nothing of what it would match, unless the term names it.
    let is_relevant = |node: &str, problem: &Problem| match (problem.reason, problem.gpu) {
        (Reason::FeatureMissing, _) => wants_partition,
        (_, Some(gpu)) => {
            !is_published(snapshot, node, Some(gpu))
                && (is_of_class || term.contains(&gpu.gpu_name()) || term.contains(&gpu.to_string()))
        }
        // These name the vendor whose GPUs they keep out.
        (Reason::HeldFromBefore | Reason::ChangingDialect | Reason::RivalPlugin | Reason::DriverReleased, _) => {
            let is_about = |text: &str| Vendor::ALL.into_iter().find(|vendor| text.contains(&vendor.to_string()));
            is_of_class && is_about(class).is_none_or(|vendor| is_about(&problem.cause) == Some(vendor))
        }
        _ => is_of_class && !is_published(snapshot, node, None),
    };
    if let Some(explanation) = reported(snapshot, is_eligible, is_relevant) {
        return explanation;
    }
    let is_silent = |node: &str| is_eligible(node) && !is_published(snapshot, node, None);
    if is_of_class
        && let Some(explanation) = unready(snapshot, &is_silent).or_else(|| not_installed(snapshot, is_eligible))
    {
        return explanation;
    }
    let owner = if is_of_class { format!("class {class}") } else { format!("request {request}") };
    let values = if values.is_empty() { values } else { format!("; {values}") };
    let cure = match reports::unready(snapshot).into_keys().find(|node| is_silent(node)) {
        Some(node) => format!("Change that term, unless it is meant for {node}, whose gpudra publishes nothing"),
        None if is_of_class => "Ask for another class, or offer such devices in gpudra's policy".into(),
        None => "Change that term".into(),
    };
    Cause::SelectorMatchesNothing
        .says(format!("No device matches the term `{term}` in the selector of {owner}{values}"), cure)
}

/// Some devices match, and every node is `short` of at least so many.
pub(super) fn too_few(snapshot: &Snapshot, is_eligible: IsEligible, (shortage, short): (String, usize)) -> Explanation {
    let is_out = |node: &str, problem: &Problem| {
        problem.gpu.is_some() && cause_of(problem.reason).is_some() && !is_published(snapshot, node, problem.gpu)
    };
    let open = reports::open_problems(snapshot);
    let would_do = |node: &str| {
        let out: BTreeSet<_> = open
            .get(node)
            .into_iter()
            .flatten()
            .filter(|problem| is_out(node, problem))
            .map(|problem| problem.gpu)
            .collect();
        is_eligible(node) && out.len() >= short
    };
    reported(snapshot, &would_do, is_out).unwrap_or_else(|| {
        Cause::TooFewDevices.says(shortage, "Ask for less, since one pod's devices all come from one node")
    })
}

/// Whether the node's slices have any of gpudra's devices, or any of one GPU.
fn is_published(snapshot: &Snapshot, node: &str, gpu: Option<PciAddress>) -> bool {
    let specs = snapshot.slices.iter().map(|slice| &slice.spec).filter(|spec| spec.node_name.as_deref() == Some(node));
    let mut devices = specs
        .filter(|spec| Dialect::of_pool(&spec.driver, &spec.pool.name).is_some())
        .flat_map(|spec| spec.devices.iter().flatten());
    devices.any(|device| gpu.is_none() || PciAddress::from_device_name(&device.name) == gpu)
}

/// The kubelet finds no driver to call.
pub(super) fn unreached(snapshot: &Snapshot, node: &str) -> Explanation {
    let is_it = |other: &str| other == node;
    let known = reported(snapshot, &is_it, |_, problem| problem.reason.stops_every_claim())
        .or_else(|| unready(snapshot, &is_it))
        .or_else(|| not_installed(snapshot, &is_it));
    known.unwrap_or_else(|| {
        not_ready(
            node,
            "the kubelet could not reach it",
            "Check that the node has a Ready gpudra pod; the kubelet keeps trying",
        )
    })
}

fn reported(
    snapshot: &Snapshot,
    is_eligible: IsEligible,
    is_relevant: impl Fn(&str, &Problem) -> bool,
) -> Option<Explanation> {
    let open = reports::open_problems(snapshot);
    let all = open
        .iter()
        .filter(|(node, _)| is_eligible(node))
        .flat_map(|(node, problems)| problems.iter().map(move |problem| (node, problem)));
    let relevant = all
        .filter(|(node, problem)| is_relevant(node, problem))
        .filter_map(|(node, problem)| Some((cause_of(problem.reason)?, node, problem)));
    let (cause, node, problem) = relevant.min_by_key(|(cause, ..)| *cause != Cause::FeatureGateOff)?;
    let (what, cure) =
        (format!("{}{} ({})", problem.prefix(), problem.cause, problem.reason.name()), problem.reason.cure());
    Some(match cause {
        Cause::FeatureGateOff => cause.says(format!("No such partition is offered on {node}, for {what}"), cure),
        Cause::Tainted => cause.says(
            format!(
                "Too few devices that fit are offered, and on {node} a GPU is withdrawn in place of a taint: {what}"
            ),
            cure,
        ),
        _ => not_ready(node, &what, cure),
    })
}

fn unready(snapshot: &Snapshot, is_eligible: IsEligible) -> Option<Explanation> {
    let (node, state) = reports::unready(snapshot).into_iter().find(|(node, _)| is_eligible(node))?;
    Some(not_ready(node, &state, "Read that pod's log, or run `gpudra doctor` in it"))
}

fn not_installed(snapshot: &Snapshot, is_eligible: IsEligible) -> Option<Explanation> {
    let of_gpus = snapshot.slices.iter().filter(|slice| Dialect::of_driver(&slice.spec.driver).is_some());
    let mut nodes: Vec<_> = snapshot.drivers.iter().flatten().filter_map(reports::node_of).collect();
    nodes.extend(of_gpus.filter_map(|slice| slice.spec.node_name.as_deref()));
    (!nodes.into_iter().any(is_eligible)).then(|| {
        let message =
            "gpudra is not ready: no node that the pod may run on has a gpudra pod in sight, or publishes a GPU";
        Cause::DriverNotReady
            .says(message, "Install the chart, and check that its nodeSelector and tolerations cover the GPU nodes")
    })
}

fn not_ready(node: &str, why: &str, cure: &str) -> Explanation {
    Cause::DriverNotReady.says(format!("gpudra is not ready on {node}: {why}"), cure)
}

/// `None` for a problem that keeps no device out of the slices.
fn cause_of(reason: Reason) -> Option<Cause> {
    use Reason::*;
    Some(match reason {
        FeatureMissing => Cause::FeatureGateOff,
        GpuUnresponsive
        | GpuRemoved
        | FatalXid
        | UncorrectedMemoryError
        | ResetRequired
        | RowRemapFailed
        | GpuWedged
        | FabricNotReady
        | Cordoned
        | Reconfiguring => Cause::Tainted,
        CheckpointDamaged
        | HoldersUnknown
        | HookUnusable
        | LabelsNotAccepted
        | MpsUnavailable
        | ClaimedDeviceUnusable
        | DeviceNodeNotCreated => return None,
        _ => Cause::DriverNotReady,
    })
}
