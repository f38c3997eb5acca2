//! Multi-Instance GPU: making and destroying. A wrong order fails as it does on hardware.

use std::{thread, time::Duration};

use gpudra_sim_machine::{Card, Fault, Instance};
use nvml_wrapper_sys::bindings::{nvmlComputeInstanceProfileInfo_t, nvmlGpuInstancePlacement_t};

use crate::{
    ffi::{IN_USE, INSUFFICIENT_RESOURCES, INVALID_ARGUMENT, NOT_SUPPORTED, Out, RESET_REQUIRED, Result},
    machine::{Handle, Target, major_minor},
};

/// The compute slices of each compute instance profile, by index, which is also its id.
const COMPUTE_PROFILES: [u32; 5] = [1, 2, 3, 4, 7];

impl Target {
    fn change_instance(&self, change: impl FnOnce(&mut Instance) -> Result) -> Result {
        let id = self.instance()?.0.id;
        self.change(|card| {
            change(card.instances.iter_mut().find(|instance| instance.id == id).ok_or(INVALID_ARGUMENT)?)
        })
    }

    fn is_filled_by(&self, compute_profile: u32) -> Result<bool> {
        Ok(COMPUTE_PROFILES.get(compute_profile as usize) == Some(&self.instance()?.1.compute_slices))
    }
}

fn switch(card: &mut Card, enabled: bool, needs_reset: bool) -> Result {
    if card.mig_enabled == enabled {
        return Ok(());
    }
    if card.has(Fault::Busy) || card.exclusive || !card.instances.is_empty() {
        return Err(IN_USE);
    }
    if needs_reset {
        return Err(RESET_REQUIRED);
    }
    card.mig_enabled = enabled;
    card.mig_switches += 1;
    Ok(())
}

nvml! {
    fn nvmlDeviceSetMigMode(device => target, [mode: u32, activation: Out<u32>]) {
        target.geometry()?;
        let needs_reset = major_minor(&target.gpu.compute_capability).0 < 9;
        // The call succeeds even when the switch does not.
        activation.set(target.change(|card| switch(card, mode == 1, needs_reset)).err().unwrap_or(0))
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(device => target, [id: u32, place: Out<nvmlGpuInstancePlacement_t>, made: Out<Handle>]) {
        let (profile, place) = (target.geometry()?.profile(id).ok_or(INVALID_ARGUMENT)?, place.edit(|place| *place)?);
        if !target.card.mig_enabled {
            return Err(NOT_SUPPORTED);
        }
        if place.size != profile.memory_slices || !profile.starts.contains(&place.start) {
            return Err(INVALID_ARGUMENT);
        }
        while Target::of(device, "")?.card.has(Fault::Slow) {
            thread::sleep(Duration::from_millis(20));
        }
        made.set(device.with_instance(target.change(|card| card.place(&profile, place.start).ok_or(INSUFFICIENT_RESOURCES))?))
    }

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(handle => target, [index: u32, _engines: u32, info: Out<nvmlComputeInstanceProfileInfo_t>]) {
        let room = target.instance()?.1.compute_slices;
        let slices = COMPUTE_PROFILES.get(index as usize).filter(|&&slices| slices <= room).ok_or(NOT_SUPPORTED)?;
        info.edit(|info| (info.id, info.sliceCount, info.instanceCount) = (index, *slices, room / slices))
    }

    fn nvmlGpuInstanceGetComputeInstances(handle => target, [profile: u32, all: Out<Handle>, count: Out<u32>]) {
        all.set_all(&count, (target.instance()?.0.has_compute_instance && target.is_filled_by(profile)?).then_some(handle))
    }

    fn nvmlGpuInstanceCreateComputeInstance(handle => target, [profile: u32, made: Out<Handle>]) {
        if !target.is_filled_by(profile)? {
            return Err(NOT_SUPPORTED);
        }
        target.change_instance(|instance| match std::mem::replace(&mut instance.has_compute_instance, true) {
            true => Err(INSUFFICIENT_RESOURCES),
            false => made.set(handle),
        })
    }

    fn nvmlComputeInstanceDestroy(handle => target,) {
        if target.card.has(Fault::Busy) {
            return Err(IN_USE);
        }
        target.change_instance(|instance| std::mem::take(&mut instance.has_compute_instance).then_some(()).ok_or(INVALID_ARGUMENT))
    }

    fn nvmlGpuInstanceDestroy(handle => target,) {
        let (doomed, _) = target.instance()?;
        if doomed.has_compute_instance {
            return Err(IN_USE);
        }
        target.change(|card| {
            card.instances.retain(|instance| instance.id != doomed.id);
            Ok(())
        })
    }
}
