//! What only the running gpudra can tell.

use std::collections::BTreeSet;

use gpudra_kubelet_plugin::{Daemon, Diagnosis};
use gpudra_model::{Dialect, Reason, some_of};
use k8s_openapi::api::resource::v1::ResourceSlice;

use super::finding::Finding;

const CHECK: &str = "daemon";

/// Its answers from before and after the slices were listed.
pub(super) struct Answers {
    pub(super) before: Daemon,
    pub(super) after: Daemon,
}

/// `known` are the findings so far, which are not repeated.
pub(super) fn check(answers: &Answers, slices: Option<&[ResourceSlice]>, known: &[Finding]) -> Vec<Finding> {
    let diagnosis = match &answers.after {
        Daemon::Answered(diagnosis) => diagnosis,
        Daemon::Stopped => {
            return vec![Finding::failed(
                CHECK,
                Reason::NotRunning,
                "gpudra has run on this node, and does not run now",
            )];
        }
        Daemon::Unreachable(error) => return vec![Finding::skipped(CHECK, error.to_string())],
        Daemon::TooOld => return vec![Finding::skipped(CHECK, "the running gpudra is too old to be asked")],
        _ => return vec![Finding::skipped(CHECK, "gpudra has not run on this node")],
    };

    let mut findings = Vec::new();
    for problem in &diagnosis.problems {
        let finding = Finding::reported(CHECK, problem);
        if !known.iter().chain(&findings).any(|earlier| finding.repeats(earlier)) {
            findings.push(finding);
        }
    }
    if let (Daemon::Answered(before), Some(slices)) = (&answers.before, slices) {
        findings.extend(missing_devices(before, diagnosis, slices));
    }
    if findings.is_empty() {
        let rest = if diagnosis.problems.is_empty() { "nothing wrong" } else { "only what is listed here" };
        findings.push(Finding::ok(CHECK, format!("gpudra runs, and reports {rest}")));
    }
    findings
}

/// A device that came or went while the slices were listed is in only one of the answers, and does not count.
fn missing_devices(before: &Diagnosis, after: &Diagnosis, slices: &[ResourceSlice]) -> Option<Finding> {
    let mut missing: BTreeSet<String> = &before.published & &after.published;
    for ResourceSlice { spec, .. } in slices {
        if Dialect::of_pool(&spec.driver, &spec.pool.name).is_some() {
            for device in spec.devices.iter().flatten() {
                missing.remove(&device.name);
            }
        }
    }
    if missing.is_empty() {
        return None;
    }
    let cause = format!("gpudra has published devices that the node's slices lack: {}", some_of(&missing));
    Some(Finding::failed(CHECK, Reason::SlicesNotAccepted, cause))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_device_is_missed_only_if_it_was_published_both_before_and_after_the_listing() {
        let published = |names: &[&str]| from_value::<Diagnosis>(json!({"published": names})).unwrap();
        let pool = json!({"name": "n/gpudra", "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": "gpudra.dev", "pool": pool, "devices": [{"name": "there"}]});
        let slices = [from_value(json!({"metadata": {}, "spec": spec})).unwrap()];

        let missed = |before, after| missing_devices(&published(before), &published(after), &slices);
        assert!(missed(&["there", "going"], &["there", "coming"]).is_none());
        assert!(missed(&["there", "lost"], &["there", "lost"]).is_some_and(|finding| finding.has_failed()));
    }
}
