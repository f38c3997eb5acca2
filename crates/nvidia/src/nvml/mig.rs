//! Multi-Instance GPU.

use std::ptr;

use gpudra_model::Engines;
use nvml_wrapper_sys::bindings as sys;
use serde::{Deserialize, Serialize};

use super::{NvmlDevice, NvmlError, Result, c_text, out, symbols::call};

/// More than any GPU has of placements, instances or profiles.
const ROOM: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Profile {
    /// What it is looked up by.
    pub(crate) index: u32,
    /// What instances are made by.
    pub(crate) id: u32,
    /// Drivers before 510 do not say.
    pub(crate) name: Option<String>,
    pub(crate) compute_slices: u32,
    pub(crate) max_instances: u32,
    pub(crate) multiprocessors: u32,
    pub(crate) memory_mib: u64,
    pub(crate) engines: Engines,
    /// The first memory slice and the number of them.
    pub(crate) placements: Vec<(u32, u32)>,
}

impl NvmlDevice<'_> {
    pub(crate) fn mig_enabled(self) -> Result<bool> {
        let (mut current, mut pending) = (0, 0);
        call!(self.nvml.nvmlDeviceGetMigMode(self.handle, &raw mut current, &raw mut pending))?;
        Ok(current == sys::NVML_DEVICE_MIG_ENABLE)
    }

    pub(crate) fn max_mig_devices(self) -> Result<u32> {
        out(|count| call!(self.nvml.nvmlDeviceGetMaxMigDeviceCount(self.handle, count)))
    }

    /// The indices have holes, which answer `NOT_FOUND`.
    pub(crate) fn mig_device(self, index: u32) -> Result<Self> {
        let handle = out(|handle| call!(self.nvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, index, handle)))?;
        Ok(Self { handle, ..self })
    }

    /// Of a MIG device: the ids of its GPU instance and its compute instance.
    pub(crate) fn instance_ids(self) -> Result<(u32, u32)> {
        Ok((
            out(|id| call!(self.nvml.nvmlDeviceGetGpuInstanceId(self.handle, id)))?,
            out(|id| call!(self.nvml.nvmlDeviceGetComputeInstanceId(self.handle, id)))?,
        ))
    }

    /// Of a MIG device.
    pub(crate) fn multiprocessors(self) -> Result<u32> {
        Ok(out(|attributes| call!(self.nvml.nvmlDeviceGetAttributes_v2(self.handle, attributes)))?.multiprocessorCount)
    }

    /// The first memory slice of one of this GPU's instances. Only root may ask.
    pub(crate) fn instance_start(self, id: u32) -> Result<u32> {
        let instance = out(|instance| call!(self.nvml.nvmlDeviceGetGpuInstanceById(self.handle, id, instance)))?;
        Ok(out(|info| call!(self.nvml.nvmlGpuInstanceGetInfo(instance, info)))?.placement.start)
    }

    pub(crate) fn profiles(self) -> Vec<Profile> {
        (0..ROOM as u32).filter_map(|index| self.profile(index).ok()).collect()
    }

    fn profile(self, index: u32) -> Result<Profile> {
        let info = out(|info| call!(self.nvml.nvmlDeviceGetGpuInstanceProfileInfo(self.handle, index, info)))?;
        let placements = list(|placements, count| {
            call!(self.nvml.nvmlDeviceGetGpuInstancePossiblePlacements_v2(self.handle, info.id, placements, count))
        })?;
        let mut named: sys::nvmlGpuInstanceProfileInfo_v2_t = out(|_| Ok(()))?;
        named.version = size_of_val(&named) as u32 | 2 << 24;
        let name = call!(self.nvml.nvmlDeviceGetGpuInstanceProfileInfoV(self.handle, index, &raw mut named));
        Ok(Profile {
            index,
            id: info.id,
            name: name.ok().and_then(|()| c_text(&named.name).strip_prefix("MIG ").map(str::to_owned)),
            compute_slices: info.sliceCount,
            max_instances: info.instanceCount,
            multiprocessors: info.multiprocessorCount,
            memory_mib: info.memorySizeMB,
            engines: Engines {
                copy: info.copyEngineCount,
                decoders: info.decoderCount,
                encoders: info.encoderCount,
                jpeg: info.jpegCount,
                optical_flow: info.ofaCount,
            },
            placements: placements.iter().map(|placement| (placement.start, placement.size)).collect(),
        })
    }

    /// Where a profile's instances start, with or without compute instances in them.
    pub(crate) fn instance_starts(self, profile_id: u32) -> Result<Vec<u32>> {
        Ok(self.instances(profile_id)?.into_iter().map(|(start, _)| start).collect())
    }

    fn instances(self, profile_id: u32) -> Result<Vec<(u32, sys::nvmlGpuInstance_t)>> {
        let instances = list(|instances, count| {
            call!(self.nvml.nvmlDeviceGetGpuInstances(self.handle, profile_id, instances, count))
        })?;
        let with_start = |instance| {
            Ok((out(|info| call!(self.nvml.nvmlGpuInstanceGetInfo(instance, info)))?.placement.start, instance))
        };
        instances.into_iter().map(with_start).collect()
    }

    fn instance_at(self, profile_id: u32, start: u32) -> Result<Option<sys::nvmlGpuInstance_t>> {
        Ok(self.instances(profile_id)?.into_iter().find(|instance| instance.0 == start).map(|instance| instance.1))
    }

    /// A switch that cannot take effect now is taken back, lest it happen at some later reset.
    pub(crate) fn set_mig(self, enabled: bool) -> Result<()> {
        let set = |enabled: bool| {
            out(|status| call!(self.nvml.nvmlDeviceSetMigMode(self.handle, enabled.into(), status)))
                .and_then(NvmlError::check)
        };
        set(enabled).inspect_err(|_| drop(set(!enabled)))
    }

    /// Makes a GPU instance with one compute instance that fills it, or finishes one that is half made.
    pub(crate) fn create_instance(self, profile_id: u32, start: u32) -> Result<()> {
        let profile =
            self.profiles().into_iter().find(|profile| profile.id == profile_id).ok_or(NvmlError::NOT_FOUND)?;
        let size = profile.placements.iter().find(|placement| placement.0 == start).ok_or(NvmlError::NOT_FOUND)?.1;
        let placement = sys::nvmlGpuInstancePlacement_t { start, size };
        let instance = match self.instance_at(profile_id, start)? {
            Some(instance) => instance,
            None => out(|instance| {
                call!(self.nvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                    self.handle,
                    profile_id,
                    &raw const placement,
                    instance
                ))
            })?,
        };
        if !self.compute_instances(instance)?.is_empty() {
            return Ok(());
        }
        let filling = self.compute_profiles(instance).find(|part| part.sliceCount == profile.compute_slices);
        let id = filling.ok_or(NvmlError::NOT_FOUND)?.id;
        out(|made| call!(self.nvml.nvmlGpuInstanceCreateComputeInstance(instance, id, made))).map(drop)
    }

    pub(crate) fn destroy_instance(self, profile_id: u32, start: u32) -> Result<()> {
        let Some(instance) = self.instance_at(profile_id, start)? else { return Ok(()) };
        for part in self.compute_instances(instance)? {
            call!(self.nvml.nvmlComputeInstanceDestroy(part))?;
        }
        call!(self.nvml.nvmlGpuInstanceDestroy(instance))
    }

    fn compute_profiles(
        self,
        instance: sys::nvmlGpuInstance_t,
    ) -> impl Iterator<Item = sys::nvmlComputeInstanceProfileInfo_t> {
        (0..sys::NVML_COMPUTE_INSTANCE_PROFILE_COUNT).filter_map(move |index| {
            let engines = sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
            out(|info| call!(self.nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, engines, info)))
                .ok()
        })
    }

    fn compute_instances(self, instance: sys::nvmlGpuInstance_t) -> Result<Vec<sys::nvmlComputeInstance_t>> {
        let of_profile =
            |id| list(|parts, count| call!(self.nvml.nvmlGpuInstanceGetComputeInstances(instance, id, parts, count)));
        Ok(self.compute_profiles(instance).map(|profile| of_profile(profile.id)).collect::<Result<Vec<_>>>()?.concat())
    }
}

/// Makes a call that fills an array and says how much of it.
fn list<T: Copy>(fill: impl FnOnce(*mut T, *mut u32) -> Result<()>) -> Result<Vec<T>> {
    let mut count = ROOM as u32;
    let items: [T; ROOM] = out(|items: *mut [T; ROOM]| fill(items.cast(), ptr::from_mut(&mut count)))?;
    Ok(items.into_iter().take(count as usize).collect())
}
