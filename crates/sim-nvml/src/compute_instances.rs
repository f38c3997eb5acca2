//! The compute instance in a MIG GPU instance. The simulator has room for one in each.

use gpudra_sim_machine::{Fault, Profile};
use nvml_wrapper_sys::bindings::nvmlComputeInstanceProfileInfo_t;

use crate::{
    ffi::{IN_USE, INSUFFICIENT_RESOURCES, INVALID_ARGUMENT, NOT_SUPPORTED, Out, Result},
    target::{Handle, Target},
};

/// For each compute profile, by its index, the index of the GPU instance profile whose size it has. The last is the
/// one slice with double memory.
const SIZES: [Option<u32>; 8] = [Some(0), Some(1), Some(2), Some(3), Some(4), None, None, Some(9)];

impl Target {
    /// The size of a compute profile that fits in this GPU instance.
    fn compute_profile(&self, index: u32) -> Result<Profile> {
        let room = self.instance()?.1;
        let size = SIZES.get(index as usize).ok_or(INVALID_ARGUMENT)?.ok_or(NOT_SUPPORTED)?;
        let profile = self.geometry()?.profiles().find(|profile| profile.index == size).ok_or(NOT_SUPPORTED)?;
        // An A100 has no second profile of one slice, because both would have the same multiprocessors.
        let is_repeat = self.geometry()?.profiles().any(|other| {
            other.index < size && other.memory_slices == 1 && other.multiprocessors == profile.multiprocessors
        });
        if is_repeat || profile.multiprocessors > room.multiprocessors { Err(NOT_SUPPORTED) } else { Ok(profile) }
    }

    /// The index and the size of the compute instance that this GPU instance has.
    pub(crate) fn compute_instance(&self) -> Result<Option<(u32, Profile)>> {
        let (instance, room) = self.instance()?;
        if !instance.has_compute_instance {
            return Ok(None);
        }
        let fills =
            |&index: &u32| self.compute_profile(index).is_ok_and(|size| size.multiprocessors == room.multiprocessors);
        let chosen = self.driver.compute_profiles.get(&instance.id).copied();
        let index = chosen.or_else(|| (0..SIZES.len() as u32).find(fills)).ok_or(NOT_SUPPORTED)?;
        Ok(Some((index, self.compute_profile(index)?)))
    }

    /// `None` destroys it.
    fn set_compute_instance(&self, profile: Option<u32>) -> Result {
        let id = self.instance()?.0.id;
        self.change(|card, driver| {
            let instance = card.instances.iter_mut().find(|instance| instance.id == id).ok_or(INVALID_ARGUMENT)?;
            match (instance.has_compute_instance, profile) {
                (true, Some(_)) => return Err(INSUFFICIENT_RESOURCES),
                (false, None) => return Err(INVALID_ARGUMENT),
                (false, Some(profile)) => driver.compute_profiles.insert(id, profile),
                (true, None) => driver.compute_profiles.remove(&id),
            };
            instance.has_compute_instance = profile.is_some();
            Ok(())
        })
    }
}

nvml! {
    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(handle => target, [index: u32, _engines: u32, info: Out<nvmlComputeInstanceProfileInfo_t>]) {
        let size = target.compute_profile(index)?;
        info.edit(|info| {
            info.id = index;
            info.sliceCount = size.compute_slices;
            info.instanceCount = 1;
            info.multiprocessorCount = size.multiprocessors;
        })
    }

    fn nvmlGpuInstanceGetComputeInstances(handle => target, [profile: u32, all: Out<Handle>, count: Out<u32>]) {
        target.compute_profile(profile)?;
        let existing = target.compute_instance()?.filter(|&(index, _)| index == profile);
        all.set_all(&count, existing.map(|_| handle))
    }

    fn nvmlGpuInstanceCreateComputeInstance(handle => target, [profile: u32, made: Out<Handle>]) {
        target.compute_profile(profile)?;
        target.set_compute_instance(Some(profile))?;
        made.set(handle)
    }

    fn nvmlComputeInstanceDestroy(handle => target,) {
        // nvml.h: IN_USE while a process runs on it.
        if target.card.has(Fault::Busy) {
            return Err(IN_USE);
        }
        target.set_compute_instance(None)
    }
}
