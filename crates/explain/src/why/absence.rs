//! Devices that are not in the slices at all. What the nodes report decides between the claim and the node.

use gpudra_model::{Dialect, Problem, Reason};

use super::{Cause, Explanation, matching::Mismatch, requests::Wish};
use crate::{Snapshot, reports};

type IsEligible<'a> = &'a dyn Fn(&str) -> bool;

const LOOK_AT_THE_POD: &str = "Read that pod's log, or run `gpudra doctor` in it";

/// No device matches `wish`.
pub(super) fn explain(snapshot: &Snapshot, is_eligible: IsEligible, wish: &Wish, mismatch: Mismatch) -> Explanation {
    let Mismatch { is_of_class, term, values } = mismatch;
    let (class, request) = (wish.class.metadata.name.as_deref().unwrap_or_default(), &wish.terms.name);
    let wants_partition =
        ["partition", "profile", "mig"].iter().any(|word| class.contains(word) || term.contains(word));
    // A GPU that is out says nothing of what it would match, unless the term names it.
    let is_relevant = |problem: &Problem| match problem.reason {
        Reason::FeatureMissing => wants_partition,
        _ => {
            is_of_class
                || problem.gpu.is_some_and(|gpu| term.contains(&gpu.gpu_name()) || term.contains(&gpu.to_string()))
        }
    };
    if let Some(explanation) = reported(snapshot, is_eligible, is_relevant) {
        return explanation;
    }
    if is_of_class && let Some(explanation) = not_running(snapshot, is_eligible) {
        return explanation;
    }
    let owner = if is_of_class { format!("class {class}") } else { format!("request {request}") };
    let values = if values.is_empty() { values } else { format!("; {values}") };
    let cure = if is_of_class {
        "Ask for another class, or offer such devices in gpudra's policy"
    } else {
        "Change that term"
    };
    Cause::SelectorMatchesNothing
        .says(format!("No device matches the term `{term}` in the selector of {owner}{values}"), cure)
}

/// Some devices match, and no node has enough.
pub(super) fn too_few(snapshot: &Snapshot, is_eligible: IsEligible, shortage: &str) -> Explanation {
    let mut out = reports::open_problems(snapshot).into_iter().filter(|(node, _)| is_eligible(node)).flat_map(
        |(node, problems)| {
            problems
                .into_iter()
                .filter(|problem| cause_of(problem.reason) == Some(Cause::Tainted))
                .map(move |problem| (node, problem))
        },
    );
    let aside = out
        .next()
        .map(|(node, problem)| format!(" (on {node}, {}{} keeps one out)", problem.prefix(), problem.reason.name()));
    Cause::TooFewDevices.says(
        format!("{shortage}{}", aside.unwrap_or_default()),
        "Ask for less, since one pod's devices all come from one node",
    )
}

/// The kubelet finds no driver to call.
pub(super) fn unreached(snapshot: &Snapshot, node: &str) -> Explanation {
    let is_it = |other: &str| other == node;
    let known = reported(snapshot, &is_it, |problem| problem.reason.stops_every_claim())
        .or_else(|| not_running(snapshot, &is_it));
    known.unwrap_or_else(|| {
        not_ready(
            node,
            "the kubelet could not reach it",
            "Wait for the kubelet's next try, or run `gpudra doctor` in that node's gpudra pod",
        )
    })
}

fn reported(
    snapshot: &Snapshot,
    is_eligible: IsEligible,
    is_relevant: impl Fn(&Problem) -> bool,
) -> Option<Explanation> {
    let open = reports::open_problems(snapshot);
    let all = open
        .iter()
        .filter(|(node, _)| is_eligible(node))
        .flat_map(|(node, problems)| problems.iter().map(move |problem| (node, problem)));
    let relevant = all
        .filter(|(_, problem)| is_relevant(problem))
        .filter_map(|(node, problem)| Some((cause_of(problem.reason)?, node, problem)));
    let (cause, node, problem) = relevant.min_by_key(|(cause, ..)| *cause != Cause::FeatureGateOff)?;
    let (what, cure) =
        (format!("{}{} ({})", problem.prefix(), problem.cause, problem.reason.name()), problem.reason.cure());
    Some(match cause {
        Cause::FeatureGateOff => cause.says(format!("No such partition is offered on {node}, for {what}"), cure),
        Cause::Tainted => cause.says(
            format!("No device that fits is offered, and on {node} a GPU is withdrawn in place of a taint: {what}"),
            cure,
        ),
        _ => not_ready(node, &what, cure),
    })
}

fn not_running(snapshot: &Snapshot, is_eligible: IsEligible) -> Option<Explanation> {
    if let Some((node, state)) = reports::unready(snapshot).into_iter().find(|(node, _)| is_eligible(node)) {
        return Some(not_ready(node, &state, LOOK_AT_THE_POD));
    }
    let has_pod = snapshot.drivers.iter().flatten().filter_map(reports::node_of).any(is_eligible);
    let has_slices = snapshot
        .slices
        .iter()
        .filter(|slice| Dialect::of_driver(&slice.spec.driver).is_some())
        .filter_map(|slice| slice.spec.node_name.as_deref())
        .any(is_eligible);
    (!has_pod && !has_slices).then(|| {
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
        | HookUnusable
        | LabelsNotAccepted
        | MpsUnavailable
        | ClaimedDeviceUnusable
        | DeviceNodeNotCreated => return None,
        _ => Cause::DriverNotReady,
    })
}
