//! What has to end before gpudra offers a vendor's GPUs: they must never be offered, or held, under two names.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Problem, Reason, Vendor, some_of};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// The vendor's own DRA driver has slices on this node.
    RivalSlices,
    /// Pods that another plugin has given GPUs, by namespace and name.
    RivalPods(BTreeSet<String>),
    /// gpudra's own slices still have the GPUs under the name from before.
    OldSlices,
    /// Claims that gpudra allocated under the name from before.
    OldClaims(BTreeSet<String>),
}

/// For each vendor, the first thing in the way.
pub type Obstacles = BTreeMap<Vendor, Obstacle>;

impl Obstacle {
    /// A change of dialect is asked for, and must not stop the rollout that brings it.
    pub fn is_ours(&self) -> bool {
        matches!(self, Self::OldSlices | Self::OldClaims(_))
    }

    pub fn problem(&self, vendor: Vendor) -> Problem {
        let (reason, why) = match self {
            Self::RivalSlices => {
                let driver = crate::Dialect::Of(vendor).driver_name();
                (Reason::RivalPlugin, format!("another DRA driver publishes slices for this node as {driver}"))
            }
            Self::RivalPods(pods) => {
                (Reason::HeldFromBefore, format!("pods hold some that another plugin gave them: {}", some_of(pods)))
            }
            Self::OldSlices => (Reason::ChangingDialect, "they are being withdrawn from their old driver name".into()),
            Self::OldClaims(claims) => {
                (Reason::ChangingDialect, format!("claims hold some under their old driver name: {}", some_of(claims)))
            }
        };
        Problem::new(reason, format!("no {vendor} GPU is offered, because {why}"))
    }
}
