//! The faults that only NVIDIA's kernel driver keeps.

use gpudra_model::PciAddress;
use gpudra_sim_machine::{Fault, NvidiaState};

pub(super) const KINDS: [&str; 0] = [];

pub(super) fn inject(_driver: &mut NvidiaState, _address: PciAddress, _kind: &str) {}

pub(super) fn heal(_driver: &mut NvidiaState, _address: PciAddress) {}

/// What can still be seen of an XID after its event has passed.
pub(super) fn aftermath(xid: u32) -> Option<Fault> {
    match xid {
        79 => Some(Fault::Lost),
        48 => Some(Fault::Ecc),
        46 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 154 | 155 | 156 | 158 => Some(Fault::NeedsReset),
        _ => None,
    }
}
