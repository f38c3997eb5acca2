//! MIG instances, which `nvml-wrapper` 0.13 lacks.
#![allow(unsafe_code)]

use std::{ffi::c_char, ptr};

use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings as sys;

use super::{
    error::{NvmlError, Result},
    raw::struct_version,
    symbols::function,
};

/// NVML fills these arrays without asking for their length. No profile has more than eight placements or instances.
const ROOM: usize = 32;

/// The first memory slice, and the number of them.
pub(super) type Placement = (u32, u32);

pub(super) struct GpuInstance<'nvml> {
    nvml: &'nvml Nvml,
    handle: sys::nvmlGpuInstance_t,
}

pub(super) struct ComputeInstance<'nvml> {
    nvml: &'nvml Nvml,
    handle: sys::nvmlComputeInstance_t,
}

pub(super) struct ComputeProfile {
    pub(super) id: u32,
    pub(super) slices: u32,
    pub(super) multiprocessors: u32,
}

/// Such as `MIG 1g.10gb`.
pub(super) fn profile_name(gpu: &Device, index: u32) -> Result<String> {
    let get = function!(gpu.nvml(), nvmlDeviceGetGpuInstanceProfileInfoV)?;
    // SAFETY: the struct has only numbers and characters, for which zero is valid.
    let mut info: sys::nvmlGpuInstanceProfileInfo_v2_t = unsafe { std::mem::zeroed() };
    info.version = struct_version::<sys::nvmlGpuInstanceProfileInfo_v2_t>(2);
    // SAFETY: the handle is of this library, and the struct is live and states its own size.
    NvmlError::check(unsafe { get(gpu.handle(), index, &raw mut info) })?;
    Ok(c_text(&info.name))
}

/// The wrapper has this call, and always gives an empty list.
pub(super) fn placements(gpu: &Device, profile_id: u32) -> Result<Vec<Placement>> {
    let get = function!(gpu.nvml(), nvmlDeviceGetGpuInstancePossiblePlacements_v2)?;
    let mut placements = [sys::nvmlGpuInstancePlacement_t { start: 0, size: 0 }; ROOM];
    let mut count = ROOM as u32;
    // SAFETY: the handle is of this library, and the array has room for more placements than any profile has.
    NvmlError::check(unsafe { get(gpu.handle(), profile_id, placements.as_mut_ptr(), &raw mut count) })?;
    Ok(placements.iter().take(count as usize).map(|placement| (placement.start, placement.size)).collect())
}

/// The id of the GPU instance that a MIG device is in.
pub(super) fn gpu_instance_id(mig_device: &Device) -> Result<u32> {
    let get = function!(mig_device.nvml(), nvmlDeviceGetGpuInstanceId)?;
    let mut id = 0;
    // SAFETY: the handle is of this library, and the pointer is to a live unsigned int.
    NvmlError::check(unsafe { get(mig_device.handle(), &raw mut id) })?;
    Ok(id)
}

pub(super) fn compute_instance_id(mig_device: &Device) -> Result<u32> {
    let get = function!(mig_device.nvml(), nvmlDeviceGetComputeInstanceId)?;
    let mut id = 0;
    // SAFETY: the handle is of this library, and the pointer is to a live unsigned int.
    NvmlError::check(unsafe { get(mig_device.handle(), &raw mut id) })?;
    Ok(id)
}

impl<'nvml> GpuInstance<'nvml> {
    pub(super) fn by_id(gpu: &Device<'nvml>, id: u32) -> Result<Self> {
        let get = function!(gpu.nvml(), nvmlDeviceGetGpuInstanceById)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the GPU's handle is of this library, and the pointer is to a live handle.
        NvmlError::check(unsafe { get(gpu.handle(), id, &raw mut handle) })?;
        Ok(Self { nvml: gpu.nvml(), handle })
    }

    pub(super) fn all(gpu: &Device<'nvml>, profile_id: u32) -> Result<Vec<Self>> {
        let get = function!(gpu.nvml(), nvmlDeviceGetGpuInstances)?;
        let mut handles = [ptr::null_mut(); ROOM];
        let mut count = ROOM as u32;
        // SAFETY: the GPU's handle is of this library, and the array has room for more instances than a GPU can have.
        NvmlError::check(unsafe { get(gpu.handle(), profile_id, handles.as_mut_ptr(), &raw mut count) })?;
        Ok(handles.into_iter().take(count as usize).map(|handle| Self { nvml: gpu.nvml(), handle }).collect())
    }

    pub(super) fn create(gpu: &Device<'nvml>, profile_id: u32, (start, size): Placement) -> Result<Self> {
        let create = function!(gpu.nvml(), nvmlDeviceCreateGpuInstanceWithPlacement)?;
        let placement = sys::nvmlGpuInstancePlacement_t { start, size };
        let mut handle = ptr::null_mut();
        // SAFETY: the GPU's handle is of this library. NVML reads the live placement, and writes the live handle.
        NvmlError::check(unsafe { create(gpu.handle(), profile_id, &raw const placement, &raw mut handle) })?;
        Ok(Self { nvml: gpu.nvml(), handle })
    }

    /// Its first memory slice.
    pub(super) fn start(&self) -> Result<u32> {
        let get = function!(self.nvml, nvmlGpuInstanceGetInfo)?;
        let placement = sys::nvmlGpuInstancePlacement_t { start: 0, size: 0 };
        let mut info = sys::nvmlGpuInstanceInfo_t { device: ptr::null_mut(), id: 0, profileId: 0, placement };
        // SAFETY: this library gave the handle, `destroy` has not consumed it, and the pointer is to a live struct.
        NvmlError::check(unsafe { get(self.handle, &raw mut info) })?;
        Ok(info.placement.start)
    }

    pub(super) fn compute_profile(&self, index: u32) -> Result<ComputeProfile> {
        let get = function!(self.nvml, nvmlGpuInstanceGetComputeInstanceProfileInfo)?;
        // SAFETY: the struct has only numbers, for which zero is valid.
        let mut info: sys::nvmlComputeInstanceProfileInfo_t = unsafe { std::mem::zeroed() };
        let engines = sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
        // SAFETY: this library gave the handle, the pointer is to a live struct, and NVML checks the index.
        NvmlError::check(unsafe { get(self.handle, index, engines, &raw mut info) })?;
        Ok(ComputeProfile { id: info.id, slices: info.sliceCount, multiprocessors: info.multiprocessorCount })
    }

    pub(super) fn compute_instances(&self, profile_id: u32) -> Result<Vec<ComputeInstance<'nvml>>> {
        let get = function!(self.nvml, nvmlGpuInstanceGetComputeInstances)?;
        let mut handles = [ptr::null_mut(); ROOM];
        let mut count = ROOM as u32;
        // SAFETY: this library gave the handle, and the array has room for more instances than a GPU can have.
        NvmlError::check(unsafe { get(self.handle, profile_id, handles.as_mut_ptr(), &raw mut count) })?;
        Ok(handles.into_iter().take(count as usize).map(|handle| ComputeInstance { nvml: self.nvml, handle }).collect())
    }

    pub(super) fn create_compute_instance(&self, profile_id: u32) -> Result<()> {
        let create = function!(self.nvml, nvmlGpuInstanceCreateComputeInstance)?;
        let mut made = ptr::null_mut();
        // SAFETY: this library gave the handle, and the pointer is to a live handle.
        NvmlError::check(unsafe { create(self.handle, profile_id, &raw mut made) })
    }

    pub(super) fn destroy(self) -> Result<()> {
        let destroy = function!(self.nvml, nvmlGpuInstanceDestroy)?;
        // SAFETY: this library gave the handle, and taking `self` keeps it from being used again.
        NvmlError::check(unsafe { destroy(self.handle) })
    }
}

impl ComputeInstance<'_> {
    pub(super) fn destroy(self) -> Result<()> {
        let destroy = function!(self.nvml, nvmlComputeInstanceDestroy)?;
        // SAFETY: this library gave the handle, and taking `self` keeps it from being used again.
        NvmlError::check(unsafe { destroy(self.handle) })
    }
}

fn c_text(buffer: &[c_char]) -> String {
    let bytes: Vec<u8> = buffer.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).trim().to_owned()
}
