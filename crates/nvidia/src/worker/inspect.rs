use super::protocol::{GpuFacts, HealthFacts, MigFacts, NvlinkEnd};
use crate::nvml::{NvmlDevice, NvmlError, Profile, Result};

/// A query that fails costs its one fact, unless it says that the GPU is out of order.
fn optional<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(error) if [NvmlError::GPU_IS_LOST, NvmlError::RESET_REQUIRED].contains(&error) => Err(error),
        answer => Ok(answer.ok()),
    }
}

/// A query that has worked before keeps its `last` answer, so that a hiccup neither lifts a fault nor hides a GPU
/// from a rule of the policy. MIG is the exception: there, an old answer is no answer.
pub(super) fn inspect(gpu: &NvmlDevice, last: GpuFacts) -> Result<GpuFacts> {
    let mig_enabled = optional(gpu.mig_enabled())?;
    let max_mig_devices = optional(gpu.max_mig_devices())?.filter(|&count| count > 0).or(last.max_mig_devices);
    let mig_enabled =
        if mig_enabled.is_none() && last.mig_enabled.is_some() { Some(gpu.mig_enabled()?) } else { mig_enabled };
    let mig_slots = if mig_enabled == Some(true) { max_mig_devices.unwrap_or(7) } else { 0 };
    let nvlink_end = |link| match gpu.nvlink_ends_at_switch(link) {
        Ok(true) => Some(NvlinkEnd::Switch),
        _ => gpu.nvlink_peer(link).ok().map(NvlinkEnd::Gpu),
    };
    let mut profiles: Vec<_> = last.mig_profiles.into_iter().map(|(profile, _)| profile).collect();
    if mig_enabled.is_some() && profiles.is_empty() {
        profiles = gpu.profiles();
    }
    let with_instances = |profile: Profile| {
        let starts = match (mig_enabled == Some(true)).then(|| gpu.instance_starts(profile.id)) {
            Some(Err(error)) if error != NvmlError::NO_PERMISSION && error != NvmlError::NOT_SUPPORTED => {
                return Err(error);
            }
            starts => starts.and_then(Result::ok).unwrap_or_default(),
        };
        Ok((profile, starts))
    };
    Ok(GpuFacts {
        uuid: optional(gpu.uuid())?.or(last.uuid),
        name: optional(gpu.name())?.or(last.name),
        minor: optional(gpu.minor())?.or(last.minor),
        memory: optional(gpu.memory())?.or(last.memory),
        architecture: optional(gpu.architecture())?.or(last.architecture),
        brand: optional(gpu.brand())?.or(last.brand),
        addressing_mode: optional(gpu.addressing_mode())?.or(last.addressing_mode),
        compute_capability: optional(gpu.compute_capability())?.or(last.compute_capability),
        cuda_cores: optional(gpu.cuda_cores())?.or(last.cuda_cores),
        is_vgpu: optional(gpu.is_vgpu())?.unwrap_or(last.is_vgpu),
        is_persistent: optional(gpu.is_persistent())?,
        compute_mode: optional(gpu.compute_mode())?,
        nvlinks: gpu.active_nvlinks().into_iter().filter_map(nvlink_end).collect(),
        mig_enabled,
        max_mig_devices,
        mig_devices: (0..mig_slots).filter_map(|index| inspect_mig(gpu, index).transpose()).collect::<Result<_>>()?,
        mig_profiles: profiles.into_iter().map(with_instances).collect::<Result<_>>()?,
        health: health(gpu, last.health)?,
    })
}

fn health(gpu: &NvmlDevice, last: HealthFacts) -> Result<HealthFacts> {
    let (remap_pending, remap_failed) = optional(gpu.remapped_rows())?.unzip();
    Ok(HealthFacts {
        uncorrected_errors: optional(gpu.uncorrected_errors())?,
        remap_pending: remap_pending.unwrap_or(last.remap_pending),
        retirement_pending: optional(gpu.retirement_pending())?.unwrap_or(last.retirement_pending),
        remap_failed: remap_failed.unwrap_or(last.remap_failed),
        recovery_action: optional(gpu.recovery_action())?.unwrap_or(last.recovery_action),
        fabric: optional(gpu.fabric())?.unwrap_or(last.fabric),
    })
}

fn inspect_mig(gpu: &NvmlDevice, index: u32) -> Result<Option<MigFacts>> {
    let device = match gpu.mig_device(index) {
        Err(error) if error == NvmlError::NOT_FOUND => return Ok(None),
        device => device?,
    };
    let Some((gpu_instance, compute_instance)) = optional(device.instance_ids())? else { return Ok(None) };
    Ok(Some(MigFacts {
        gpu_instance,
        compute_instance,
        start: optional(gpu.instance_start(gpu_instance))?,
        uuid: optional(device.uuid())?,
        name: optional(device.name())?,
        memory: optional(device.memory())?,
        multiprocessors: optional(device.multiprocessors())?,
    }))
}
