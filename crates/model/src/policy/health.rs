//! The section `health`: which faults take a GPU out of service.

use serde::Deserialize;

use super::values::Number;
use crate::Reason;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct HealthPolicy {
    ignore_xids: Vec<Number<1, 9999>>,
    fatal_xids: Vec<Number<1, 9999>>,
    ignore: Vec<Ignorable>,
    pub(crate) evict: bool,
}

/// The faults that leave a GPU reachable, so that one can choose to run on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Ignorable {
    FatalXid,
    UncorrectedMemoryError,
    ResetRequired,
    RowRemapFailed,
    GpuWedged,
    FabricNotReady,
}

impl Ignorable {
    fn reason(self) -> Reason {
        match self {
            Self::FatalXid => Reason::FatalXid,
            Self::UncorrectedMemoryError => Reason::UncorrectedMemoryError,
            Self::ResetRequired => Reason::ResetRequired,
            Self::RowRemapFailed => Reason::RowRemapFailed,
            Self::GpuWedged => Reason::GpuWedged,
            Self::FabricNotReady => Reason::FabricNotReady,
        }
    }
}

impl HealthPolicy {
    /// Whether the XID is listed in `ignoreXids`.
    pub(crate) fn ignores_xid(&self, xid: u32) -> bool {
        self.ignore_xids.contains(&Number(xid))
    }

    /// Whether the XID is listed in `fatalXids`.
    pub(crate) fn adds_xid(&self, xid: u32) -> bool {
        self.fatal_xids.contains(&Number(xid))
    }

    pub(crate) fn ignores(&self, reason: Reason) -> bool {
        self.ignore.iter().any(|ignored| ignored.reason() == reason)
    }
}
