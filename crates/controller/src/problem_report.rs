//! A problem as one gpudra tells it to another, which may be of another version.

use std::fmt;

use gpudra_model::{PciAddress, Problem, Reason, Vendor, plain_text};
use serde::{Deserialize, Serialize};

/// Its JSON is in Events and in the daemon's answer to `doctor`, so fields may be added and never changed.
///
/// It carries all that is needed to show it, because the reader may not know its reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ProblemReport {
    /// The name of a [`Reason`].
    pub reason: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<PciAddress>,
    /// The name of the vendor, if the problem keeps all of one vendor's GPUs out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vendor: Option<String>,
    pub cause: String,
    pub cure: String,
    /// Whether it is a state that somebody asked for, or that passes by itself, rather than a fault.
    #[serde(default)]
    pub is_notice: bool,
}

impl ProblemReport {
    /// `None` for a reason of a newer gpudra.
    pub fn known_reason(&self) -> Option<Reason> {
        Reason::ALL.iter().copied().find(|reason| reason.name() == self.reason)
    }

    /// Whether both tell of the same thing, though perhaps with different causes. One that names no vendor stands for
    /// any, because the closing Events of gpudra 0.1.0 name none.
    pub fn is_same_matter(&self, other: &Self) -> bool {
        let is_same_vendor = self.vendor.is_none() || other.vendor.is_none() || self.vendor == other.vendor;
        self.reason == other.reason && self.gpu == other.gpu && is_same_vendor
    }

    /// The cause, after its GPU's name if it has one.
    pub fn cause_with_gpu(&self) -> String {
        match self.gpu {
            Some(gpu) => format!("{}: {}", gpu.gpu_name(), self.cause),
            None => self.cause.clone(),
        }
    }
}

impl From<&Problem> for ProblemReport {
    fn from(problem: &Problem) -> Self {
        Self {
            reason: problem.reason.name().into(),
            gpu: problem.gpu,
            vendor: vendor_kept_out(problem).map(|vendor| vendor.to_string()),
            cause: plain_text(&problem.cause).trim_end_matches('.').into(),
            cure: problem.reason.cure().into(),
            is_notice: problem.reason.is_notice(),
        }
    }
}

impl fmt::Display for ProblemReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&plain_text(&format!("{}. {}", self.cause_with_gpu(), self.cure)))
    }
}

/// A [`Problem`] has no field for a vendor, but the causes of these reasons name it before they name any pod or claim.
/// It is looked up here, in the program that worded the cause, so that no reader depends on the wording.
fn vendor_kept_out(problem: &Problem) -> Option<Vendor> {
    let keeps_a_vendor_out = matches!(
        problem.reason,
        Reason::HeldFromBefore | Reason::ChangingDialect | Reason::RivalPlugin | Reason::DriverReleased
    );
    if !keeps_a_vendor_out || problem.gpu.is_some() {
        return None;
    }
    problem.cause.split(|c: char| !c.is_alphanumeric()).find_map(|word| word.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use gpudra_model::Obstacle;

    use super::*;

    #[test]
    fn an_obstacle_is_reported_with_its_vendor_whatever_its_pods_are_called() {
        let names: BTreeSet<_> = Vendor::ALL.iter().map(|vendor| format!("{vendor}/trainer")).collect();
        let obstacles = [
            Obstacle::RivalSlices,
            Obstacle::OldSlices,
            Obstacle::RivalPods(names.clone()),
            Obstacle::OldClaims(names),
        ];
        for obstacle in obstacles {
            for vendor in Vendor::ALL {
                let report = ProblemReport::from(&obstacle.problem(vendor));
                assert_eq!(report.vendor, Some(vendor.to_string()), "{report}");
            }
        }
    }
}
