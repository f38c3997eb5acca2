//! Multi-Instance GPU: what there is, and what there could be.

use gpudra_sim_machine::{Geometry, Instance, Profile};
use nvml_wrapper_sys::bindings::{
    nvmlDeviceAttributes_t, nvmlGpuInstanceInfo_t, nvmlGpuInstancePlacement_t, nvmlGpuInstanceProfileInfo_t,
    nvmlGpuInstanceProfileInfo_v2_t,
};

use crate::{
    ffi::{INVALID_ARGUMENT, NOT_FOUND, NOT_SUPPORTED, Out, Result, c_array, struct_version},
    target::{Handle, Target},
};

const MAX_DEVICES: u32 = 7;
/// From this branch on, profiles can be read while MIG is off.
const SHOWS_PROFILES_WHILE_OFF: i32 = 550;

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
        // `NVML_GPU_INSTANCE_PROFILE_COUNT` is 10 up to 555, and 18 in the newest nvml.h.
        let count = if self.machine.branch() <= 555 { 10 } else { 18 };
        if index >= count {
            return Err(INVALID_ARGUMENT);
        }
        if !self.card.mig_enabled && self.machine.branch() < SHOWS_PROFILES_WHILE_OFF {
            return Err(NOT_SUPPORTED);
        }
        self.geometry()?.profiles().find(|profile| profile.index == index).ok_or(NOT_SUPPORTED)
    }
}

/// The copy engines, decoders and JPEG engines of a profile, from the listings in NVIDIA's MIG User Guide.
fn engines(geometry: Geometry, profile: &Profile) -> (u32, u32, u32) {
    let slices = profile.compute_slices;
    match geometry {
        Geometry::H100 if slices == MAX_DEVICES => (8, 7, 7),
        Geometry::H100 => (slices, slices, slices),
        Geometry::A100 if slices == MAX_DEVICES => (7, 5, 1),
        Geometry::A100 if profile.name.ends_with("+me") => (1, 1, 1),
        Geometry::A100 => (slices, profile.memory_slices / 2, 0),
    }
}

/// Fills the fields that both versions of the profile struct have.
macro_rules! describe {
    ($info:ident, $geometry:ident, $profile:ident) => {{
        $info.id = $profile.id;
        $info.sliceCount = $profile.compute_slices;
        $info.instanceCount = $profile.max_instances;
        $info.multiprocessorCount = $profile.multiprocessors;
        $info.memorySizeMB = $profile.memory_mib;
        ($info.copyEngineCount, $info.decoderCount, $info.jpegCount) = engines($geometry, &$profile);
        $info.ofaCount = ($profile.name.ends_with("+me") || $profile.compute_slices == MAX_DEVICES).into();
    }};
}

nvml! {
    fn nvmlDeviceGetMigMode(device => target, [current: Out<u32>, pending: Out<u32>]) {
        target.geometry()?;
        current.set(target.card.mig_enabled.into()).and(pending.set(target.card.mig_enabled.into()))
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device => target, [count: Out<u32>]) {
        count.set(if target.card.mig_enabled { MAX_DEVICES } else { 0 })
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device => target, [index: u32, mig: Out<Handle>]) {
        target.geometry()?;
        let found = target.card.instances.iter().filter(|instance| instance.has_compute_instance).nth(index as usize);
        mig.set(device.with_instance(found.ok_or(NOT_FOUND)?.id))
    }

    fn nvmlDeviceGetGpuInstanceId(device => target, [id: Out<u32>]) { id.set(target.instance.ok_or(INVALID_ARGUMENT)?.id) }

    fn nvmlDeviceGetComputeInstanceId(device => target, [id: Out<u32>]) {
        target.instance.ok_or(INVALID_ARGUMENT)?;
        id.set(0)
    }

    fn nvmlDeviceGetAttributes_v2(device => target, [attributes: Out<nvmlDeviceAttributes_t>]) {
        let (_, profile) = target.instance()?;
        let (_, compute) = target.compute_instance()?.ok_or(INVALID_ARGUMENT)?;
        attributes.edit(|attributes| {
            attributes.multiprocessorCount = compute.multiprocessors;
            attributes.gpuInstanceSliceCount = profile.compute_slices;
            attributes.computeInstanceSliceCount = compute.compute_slices;
            attributes.memorySizeMB = profile.memory_mib;
        })
    }

    fn nvmlDeviceGetGpuInstanceProfileInfo(device => target, [index: u32, info: Out<nvmlGpuInstanceProfileInfo_t>]) {
        let profile = target.profile_by_index(index)?;
        let geometry = target.geometry()?;
        info.edit(|info| describe!(info, geometry, profile))
    }

    fn nvmlDeviceGetGpuInstanceProfileInfoV(device => target, [index: u32, info: Out<nvmlGpuInstanceProfileInfo_v2_t>]) {
        if info.edit(|info| info.version)? != struct_version::<nvmlGpuInstanceProfileInfo_v2_t>(2) {
            return Err(INVALID_ARGUMENT);
        }
        let profile = target.profile_by_index(index)?;
        let geometry = target.geometry()?;
        info.edit(|info| {
            describe!(info, geometry, profile);
            info.name = c_array(&format!("MIG {}", profile.name));
        })
    }

    fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(device => target, [id: u32, all: Out<nvmlGpuInstancePlacement_t>, count: Out<u32>]) {
        let profile = target.geometry()?.profile(id).ok_or(INVALID_ARGUMENT)?;
        all.set_all(&count, profile.starts.iter().map(|&start| nvmlGpuInstancePlacement_t { start, size: profile.memory_slices }))
    }

    fn nvmlDeviceGetGpuInstances(device => target, [profile_id: u32, all: Out<Handle>, count: Out<u32>]) {
        target.geometry()?;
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
