//! What keeps a pod from an IMEX channel, or makes the one that it has useless.

use std::collections::{BTreeMap, BTreeSet};

use gpudra_controller::results_of;
use gpudra_model::{CLIQUE_LABEL, Pool, channel_number, some_of};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;

use super::{
    case::Case,
    explanation::{Cause, Explanation},
    inquiry::Inquiry,
    node_selection::eligible_nodes,
    requests::Alternative,
};
use crate::{
    catalog::Catalog,
    fabric::{channel_of, cliques, held_channels},
    snapshot::Snapshot,
};

const SHARE_ONE_CLAIM: &str = "Create one ResourceClaim for the job, and name it in every pod's resourceClaimName";

/// For a pod that has its devices. It may run, and still share no memory with the rest of its job.
pub(super) fn useless(inquiry: &Inquiry, claims: &[&ResourceClaim]) -> Option<Explanation> {
    let (claim, channel) = claims.iter().find_map(|claim| Some((claim, channel_of(claim)?)))?;
    let is_the_pods_own = claim.owner_references().iter().any(|owner| owner.kind == "Pod");
    if is_the_pods_own {
        let message = format!(
            "The pod has channel {channel} to itself, because a template makes a claim for each pod, so it can share no \
             memory with the job's other pods"
        );
        return Some(Cause::ChannelNotShared.says(message, SHARE_ONE_CLAIM));
    }

    let cliques = cliques(inquiry.snapshot);
    let mut pods_by_clique = BTreeMap::<_, Vec<_>>::new();
    for pod in inquiry.users_of(claim) {
        let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) else { continue };
        if let Some(clique) = cliques.iter().find(|clique| clique.nodes.contains(node)) {
            pods_by_clique.entry(&clique.name).or_default().push(pod.name_any());
        }
    }
    if pods_by_clique.len() < 2 {
        return None;
    }
    let groups: Vec<_> =
        pods_by_clique.into_iter().map(|(clique, pods)| format!("{} in {clique}", some_of(pods))).collect();
    let message = format!("The pods that share channel {channel} are in different cliques: {}", groups.join("; "));
    let cure = format!("NVLink joins only the pods of one clique, so give the job pod affinity on {CLIQUE_LABEL}");
    Some(Cause::SpansCliques.says(message, cure))
}

/// For a pod that waits for a node. `unallocated` has the alternatives of each request.
pub(super) fn out_of_reach(
    case: &Case,
    snapshot: &Snapshot,
    claims: &[&ResourceClaim],
    unallocated: &[Vec<Alternative>],
) -> Option<Explanation> {
    let is_for_a_channel = |it: &Alternative| it.class.metadata.name.as_deref() == Some(Pool::Channels.driver_name());
    let asks_for_one = unallocated.iter().flatten().any(is_for_a_channel);
    let with_one = claims.iter().find(|claim| channel_of(claim).is_some());
    if !asks_for_one && with_one.is_none() {
        return None;
    }
    let in_pool = asks_for_one.then(|| empty_pool(snapshot)).flatten();
    in_pool.or_else(|| no_node_with_a_clique(case)).or_else(|| tied_to_one_node(with_one?))
}

fn empty_pool(snapshot: &Snapshot) -> Option<Explanation> {
    let catalog = Catalog::new(snapshot);
    let channels: Vec<_> = catalog.devices.iter().filter(|it| it.driver == Pool::Channels.driver_name()).collect();
    if channels.is_empty() {
        let cure = "Set gpudra's Helm value imex.channels, and run `helm upgrade`";
        return Some(Cause::SelectorMatchesNothing.says("The pool of IMEX channels has no slices", cure));
    }
    if !channels.iter().all(|channel| channel.is_taken) {
        return None;
    }
    // A claim keeps its channel when the pool shrinks, and its end would free none.
    let in_pool: BTreeSet<_> = channels.iter().filter_map(|channel| channel_number(&channel.spec.name)).collect();
    let held = held_channels(snapshot).into_iter().filter(|held| in_pool.contains(&held.channel));
    let holders = some_of(held.map(|held| held.claim));
    let message = format!("All {} IMEX channels are taken, by the claims {holders}", channels.len());
    let cure =
        "Wait for one of those jobs to end, or raise gpudra's Helm value imex.channels. A job needs only one claim";
    Some(Cause::AllTaken.says(message, cure))
}

fn no_node_with_a_clique(case: &Case) -> Option<Explanation> {
    let nodes = case.nodes.as_ref()?;
    let eligible = eligible_nodes(&case.pod, nodes);
    let mut with_clique = nodes.iter().filter(|node| node.labels().contains_key(CLIQUE_LABEL));
    if eligible.is_empty() || with_clique.any(|node| eligible.contains(node.name_any().as_str())) {
        return None;
    }
    let message = format!("Channels are only for nodes with the label {CLIQUE_LABEL}, and the pod may run on none");
    let cure =
        "gpudra sets it once a node's GPUs have joined one clique; `kubectl gpu status` shows what is in the way";
    Some(Cause::SelectorMatchesNothing.says(message, cure))
}

fn tied_to_one_node(claim: &ResourceClaim) -> Option<Explanation> {
    let of_a_node =
        results_of(claim).find(|it| Pool::of(&it.driver, &it.pool).is_some_and(|pool| pool != Pool::Channels))?;
    let message = format!(
        "The claim {} has both a channel and {}, so all its pods need that one node",
        claim.name_any(),
        of_a_node.device
    );
    Some(Cause::ChannelNotShared.says(message, "Ask for each pod's GPUs in a claim of its own, from a template"))
}
