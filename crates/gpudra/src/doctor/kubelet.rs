//! The kubelet's folder and version.

use std::path::Path;

use gpudra_host::Host;
use gpudra_model::{Reason, Version};
use k8s_openapi::api::core::v1::Node;

use super::{finding::Finding, processes::CommandLine};
use crate::cli::DEFAULT_KUBELET_DIR;

const OLDEST: Version = Version::new(1, 34, 2);
/// Those of k0s and MicroK8s too.
const USUAL_DIRS: [&str; 3] =
    [DEFAULT_KUBELET_DIR, "/var/lib/k0s/kubelet", "/var/snap/microk8s/common/var/lib/kubelet"];

pub(super) fn folder(host: &Host, dir: &Path, is_in_a_cluster: bool) -> Finding {
    const CHECK: &str = "kubelet folder";
    let node = host.node();
    let is_a_root = |dir: &Path| node.resolve(dir.join("plugins_registry")).is_some();
    let not_found = |cause: String| Finding::failed(CHECK, Reason::KubeletNotFound, cause);
    let kubelet = CommandLine::of(host, "kubelet");
    let stated_dir = kubelet.as_ref().and_then(|kubelet| kubelet.flag("--root-dir"));

    if let Some(actual) = &stated_dir
        && node.resolve(actual) != node.resolve(dir)
    {
        return not_found(format!("the kubelet runs in {actual}, not in {}", dir.display()));
    }
    if is_a_root(dir) {
        return Finding::ok(CHECK, dir.display().to_string());
    }
    let lacks = format!("{} has no plugins_registry", dir.display());
    if let Some(other) = USUAL_DIRS.into_iter().find(|usual| is_a_root(usual.as_ref())) {
        return not_found(format!("{lacks}, and {other} has one"));
    }
    if kubelet.is_some() || is_in_a_cluster || dir != DEFAULT_KUBELET_DIR {
        return not_found(lacks);
    }
    Finding::skipped(CHECK, "no kubelet is to be seen on this machine")
}

pub(super) fn version(node: Result<&Node, &str>) -> Finding {
    const CHECK: &str = "kubelet version";
    let info = match node {
        Ok(node) => node.status.as_ref().and_then(|status| status.node_info.as_ref()),
        Err(why) => return Finding::skipped(CHECK, why),
    };
    let text = info.map_or("", |info| &info.kubelet_version);
    let flaw = match Version::from_kubernetes(text) {
        None => return Finding::skipped(CHECK, "the Node does not state it"),
        Some(version) if version >= OLDEST => return Finding::ok(CHECK, text),
        Some(version) if version.minor == OLDEST.minor => "stops starting GPU pods after 30 idle minutes",
        Some(_) => "lacks the DRA interface that gpudra serves",
    };
    Finding::failed(CHECK, Reason::KubeletTooOld, format!("{text} {flaw}"))
}
