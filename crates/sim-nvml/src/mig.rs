//! Multi-Instance GPU: what there is, and what there could be.

use gpudra_sim_machine::{Geometry, Instance, Profile};
use nvml_wrapper_sys::bindings::{
    nvmlDeviceAttributes_t, nvmlGpuInstanceInfo_t, nvmlGpuInstancePlacement_t, nvmlGpuInstanceProfileInfo_t,
    nvmlGpuInstanceProfileInfo_v2_t,
};

use crate::{
    ffi::{ARGUMENT_VERSION_MISMATCH, INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, Out, Result, c_array},
    machine::{Handle, Target},
};

const MAX_DEVICES: u32 = 7;
const PROFILE_INDICES: u32 = 18;

impl Target {
    pub(crate) fn profile(&self) -> Option<Profile> {
        self.card.geometry()?.profile(self.instance?.profile_id)
    }

    pub(crate) fn geometry(&self) -> Result<Geometry> {
        self.card.geometry().ok_or(NOT_SUPPORTED)
    }

    pub(crate) fn instance(&self) -> Result<(Instance, Profile)> {
        self.instance.zip(self.profile()).ok_or(NOT_SUPPORTED)
    }

    fn profile_by_index(&self, index: u32) -> Result<Profile> {
        let absent = if index < PROFILE_INDICES { NOT_SUPPORTED } else { INVALID_ARGUMENT };
        self.geometry()?.profiles().find(|profile| profile.index == index).ok_or(absent)
    }
}

/// Fills the fields that both versions of the profile struct have.
macro_rules! describe {
    ($info:ident, $profile:ident) => {{
        ($info.id, $info.sliceCount, $info.instanceCount) =
            ($profile.id, $profile.compute_slices, $profile.max_instances);
        ($info.multiprocessorCount, $info.memorySizeMB) = ($profile.multiprocessors, $profile.memory_mib);
        $info.copyEngineCount = $profile.compute_slices;
        $info.decoderCount = $profile.memory_slices / 2 + u32::from($profile.name.ends_with("+me"));
        $info.ofaCount = ($profile.name.ends_with("+me") || $profile.compute_slices == MAX_DEVICES).into();
    }};
}

nvml! {
    fn nvmlDeviceGetMigMode(device => target, [current: Out<u32>, pending: Out<u32>]) {
        target.geometry()?;
        current.set(target.card.mig_enabled.into()).and(pending.set(target.card.mig_enabled.into()))
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device => target, [count: Out<u32>]) {
        count.set(target.geometry().map_or(0, |_| MAX_DEVICES))
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device => target, [index: u32, mig: Out<Handle>]) {
        target.geometry()?;
        if index >= MAX_DEVICES {
            return Err(INVALID_ARGUMENT);
        }
        // By placement, which leaves the holes that real indices have.
        let found = target.card.instances.iter().find(|instance| instance.start == index && instance.has_compute_instance);
        mig.set(device.with_instance(found.ok_or(NOT_FOUND)?.id))
    }

    fn nvmlDeviceGetGpuInstanceId(device => target, [id: Out<u32>]) { id.set(target.instance()?.0.id) }

    fn nvmlDeviceGetComputeInstanceId(device => target, [id: Out<u32>]) { target.instance().and_then(|_| id.set(0)) }

    fn nvmlDeviceGetAttributes_v2(device => target, [attributes: Out<nvmlDeviceAttributes_t>]) {
        let (_, profile) = target.instance()?;
        attributes.edit(|attributes| {
            attributes.multiprocessorCount = profile.multiprocessors;
            attributes.gpuInstanceSliceCount = profile.compute_slices;
            attributes.computeInstanceSliceCount = profile.compute_slices;
            attributes.memorySizeMB = profile.memory_mib;
        })
    }

    fn nvmlDeviceGetGpuInstanceProfileInfo(device => target, [index: u32, info: Out<nvmlGpuInstanceProfileInfo_t>]) {
        let profile = target.profile_by_index(index)?;
        info.edit(|info| describe!(info, profile))
    }

    fn nvmlDeviceGetGpuInstanceProfileInfoV(device => target, [index: u32, info: Out<nvmlGpuInstanceProfileInfo_v2_t>]) {
        let profile = target.profile_by_index(index)?;
        if info.edit(|info| info.version)? != size_of::<nvmlGpuInstanceProfileInfo_v2_t>() as u32 | 2 << 24 {
            return Err(ARGUMENT_VERSION_MISMATCH);
        }
        info.edit(|info| {
            describe!(info, profile);
            info.name = c_array(&format!("MIG {}", profile.name));
        })
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(device => target, [id: u32, all: Out<nvmlGpuInstancePlacement_t>, count: Out<u32>]) {
        let profile = target.geometry()?.profile(id).ok_or(NOT_SUPPORTED)?;
        all.set_all(&count, profile.starts.iter().map(|&start| nvmlGpuInstancePlacement_t { start, size: profile.memory_slices }))
    }

    fn nvmlDeviceGetGpuInstances(device => target, [profile_id: u32, all: Out<Handle>, count: Out<u32>]) {
        if !target.card.mig_enabled {
            return Err(NOT_SUPPORTED);
        }
        let instances = target.card.instances.iter().filter(|instance| instance.profile_id == profile_id);
        all.set_all(&count, instances.map(|instance| device.with_instance(instance.id)))
    }

    fn nvmlDeviceGetGpuInstanceById(device => target, [id: u32, instance: Out<Handle>]) {
        target.card.instances.iter().find(|instance| instance.id == id).ok_or(NOT_FOUND)?;
        instance.set(device.with_instance(id))
    }

    fn nvmlGpuInstanceGetInfo(handle => target, [info: Out<nvmlGpuInstanceInfo_t>]) {
        let (instance, profile) = target.instance()?;
        info.set(nvmlGpuInstanceInfo_t {
            device: handle.with_instance(0).0 as _,
            id: instance.id,
            profileId: profile.id,
            placement: nvmlGpuInstancePlacement_t { start: instance.start, size: profile.memory_slices },
        })
    }
}
