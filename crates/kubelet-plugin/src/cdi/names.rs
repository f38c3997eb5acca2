//! The names of a spec's devices and variables. The kubelet stores the former, so they never change.

use gpudra_model::Vendor;

use crate::claim::{ClaimRef, ClaimUid, Grant};

pub(super) const LIMITS_SUFFIX: &str = "_LIMITS";

/// No part can hold an underscore, so two grants never get one name by chance.
pub(super) fn grant_name(uid: &ClaimUid, grant: &Grant) -> String {
    let mut name = format!("{uid}_{}_{}", grant.request, grant.device);
    if grant.admin {
        name += "_admin";
    }
    if let Some(vendor) = grant.dialect.vendor() {
        name += &format!("_{vendor}");
    }
    name
}

pub(super) fn driver_name(uid: &ClaimUid, vendor: Vendor) -> String {
    format!("{uid}_{vendor}")
}

pub(super) fn record_name(uid: &ClaimUid) -> String {
    format!("{uid}_record")
}

/// Each device has its own, because the runtime keeps only the last value of a name that two claims set.
pub(super) fn variable(grant: &Grant) -> String {
    format!("GPUDRA_{}", grant.device.to_uppercase().replace('-', "_"))
}

/// What every process that was given this grant starts with in its environment.
pub(crate) fn marker(id: &ClaimRef, grant: &Grant) -> String {
    format!("{}={}/{}", variable(grant), id.path(), grant.request)
}
