//! The faults and states that only amdgpu, i915 and xe keep.

use anyhow::{Result, bail};
use gpudra_sim_machine::{Card, DrmState};

pub(super) const KINDS: [&str; 5] = ["asleep", "resetting", "reset-failed", "poison", "host-process"];

pub(super) fn inject(drm: &mut DrmState, card: &Card, kind: &str) -> Result<()> {
    let mut kept = drm.card(card.address);
    let is_discrete_amd = card.spec.amd.as_ref().is_some_and(|amd| !amd.apu);
    match (kind, card.kernel_driver()) {
        ("asleep", Some("amdgpu" | "i915" | "xe")) => {
            kept.put_to_sleep = true;
            kept.woken = false;
        }
        ("resetting", Some("amdgpu")) => kept.resetting = true,
        ("reset-failed", Some("amdgpu" | "xe")) => {
            kept.resetting = false;
            kept.reset_failed = true;
            // `xe_device_declare_wedged` keeps the card awake from then on.
            kept.put_to_sleep = false;
        }
        ("poison", Some("amdgpu")) if is_discrete_amd => kept.poisoned = true,
        ("host-process", Some("amdgpu")) => kept.host_process = true,
        _ => bail!("the card at {} cannot have the fault {kind}; `lost` works on any", card.address),
    }
    drm.cards.insert(card.address, kept);
    Ok(())
}
