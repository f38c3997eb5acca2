//! Multi-Instance GPU.

use gpudra_model::Engines;
use nvml_wrapper_sys::bindings::NVML_DEVICE_MIG_ENABLE;
use serde::{Deserialize, Serialize};

use super::{
    device::NvmlDevice,
    error::{NvmlError, Result},
    raw_mig::{self, ComputeInstance, ComputeProfile, GpuInstance},
};

/// NVML numbers its profiles from zero, with gaps, and each release has more. The newest nvml.h has 18.
const MAX_PROFILES: u32 = 32;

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

impl<'nvml> NvmlDevice<'nvml> {
    pub(crate) fn mig_enabled(&self) -> Result<bool> {
        Ok(self.0.mig_mode()?.current == NVML_DEVICE_MIG_ENABLE)
    }

    /// It is zero while MIG is off.
    pub(crate) fn max_mig_devices(&self) -> Result<u32> {
        Ok(self.0.mig_device_count()?)
    }

    /// An index that has no device answers `NOT_FOUND`.
    pub(crate) fn mig_device(&self, index: u32) -> Result<Self> {
        Ok(Self(self.0.mig_device_by_index(index)?))
    }

    /// Of a MIG device: the ids of its GPU instance and its compute instance.
    pub(crate) fn instance_ids(&self) -> Result<(u32, u32)> {
        Ok((raw_mig::gpu_instance_id(&self.0)?, raw_mig::compute_instance_id(&self.0)?))
    }

    /// Of a MIG device.
    pub(crate) fn multiprocessors(&self) -> Result<u32> {
        Ok(self.0.attributes()?.multiprocessor_count)
    }

    /// The first memory slice of one of this GPU's instances. Only root may ask.
    pub(crate) fn instance_start(&self, id: u32) -> Result<u32> {
        GpuInstance::by_id(&self.0, id)?.start()
    }

    /// Drivers before 550 give none while MIG is off.
    pub(crate) fn profiles(&self) -> Result<Vec<Profile>> {
        each_profile(|index| self.profile(index))
    }

    fn profile(&self, index: u32) -> Result<Profile> {
        let info = self.0.profile_info(index)?;
        let name = if_listed(raw_mig::profile_name(&self.0, index))?;
        Ok(Profile {
            index,
            id: info.id,
            name: name.and_then(|name| name.strip_prefix("MIG ").map(str::to_owned)),
            compute_slices: info.slice_count,
            max_instances: info.instance_count,
            multiprocessors: info.multiprocessor_count,
            memory_mib: info.memory_size_mb,
            engines: Engines {
                copy: info.copy_engine_count,
                decoders: info.decoder_count,
                encoders: info.encoder_count,
                jpeg: info.jpeg_count,
                optical_flow: info.ofa_count,
            },
            placements: raw_mig::placements(&self.0, info.id)?,
        })
    }

    /// Where a profile's instances start, with or without compute instances in them.
    pub(crate) fn instance_starts(&self, profile_id: u32) -> Result<Vec<u32>> {
        GpuInstance::all(&self.0, profile_id)?.iter().map(GpuInstance::start).collect()
    }

    fn instance_at(&self, profile_id: u32, start: u32) -> Result<Option<GpuInstance<'nvml>>> {
        for instance in GpuInstance::all(&self.0, profile_id)? {
            if instance.start()? == start {
                return Ok(Some(instance));
            }
        }
        Ok(None)
    }

    /// A switch that cannot take effect now is taken back, lest it happen at some later reset.
    pub(crate) fn set_mig(&self, enabled: bool) -> Result<()> {
        // The call can succeed and leave the mode pending. What it returns then is the reason.
        let switch = |enabled| NvmlError::check(self.0.set_mig_mode(enabled)?);
        let outcome = switch(enabled);
        if outcome.is_err()
            && let Err(error) = switch(!enabled)
        {
            eprintln!("gpudra: a MIG switch that failed cannot be taken back, and may still be pending: {error}");
        }
        outcome
    }

    /// Makes a GPU instance with one compute instance that fills it, or finishes one that is half made.
    pub(crate) fn create_instance(&self, profile_id: u32, start: u32) -> Result<()> {
        let profile =
            self.profiles()?.into_iter().find(|profile| profile.id == profile_id).ok_or(NvmlError::NOT_FOUND)?;
        let placement = profile.placements.iter().find(|placement| placement.0 == start).ok_or(NvmlError::NOT_FOUND)?;
        let instance = match self.instance_at(profile_id, start)? {
            Some(instance) => instance,
            None => GpuInstance::create(&self.0, profile_id, *placement)?,
        };
        if !compute_instances(&instance)?.is_empty() {
            return Ok(());
        }
        let filling = filling_profile(compute_profiles(&instance)?, profile.compute_slices);
        instance.create_compute_instance(filling.ok_or(NvmlError::NOT_FOUND)?)
    }

    pub(crate) fn destroy_instance(&self, profile_id: u32, start: u32) -> Result<()> {
        let Some(instance) = self.instance_at(profile_id, start)? else { return Ok(()) };
        for part in compute_instances(&instance)? {
            part.destroy()?;
        }
        instance.destroy()
    }
}

/// Asks for every index that a profile may have. One failed query fails the list, which would otherwise have a hole.
fn each_profile<T>(ask: impl Fn(u32) -> Result<T>) -> Result<Vec<T>> {
    let mut profiles = Vec::new();
    for index in 0..MAX_PROFILES {
        if let Some(profile) = if_listed(ask(index))? {
            profiles.push(profile);
        }
    }
    Ok(profiles)
}

/// NVML calls a gap in its numbering unsupported, and an index past its end invalid. It may show a user nothing.
fn if_listed<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(NvmlError::INVALID_ARGUMENT | NvmlError::NO_PERMISSION) => Ok(None),
        Err(error) if error.means_absent() => Ok(None),
        Err(error) => Err(error),
    }
}

fn compute_profiles(instance: &GpuInstance) -> Result<Vec<ComputeProfile>> {
    each_profile(|index| instance.compute_profile(index))
}

fn compute_instances<'nvml>(instance: &GpuInstance<'nvml>) -> Result<Vec<ComputeInstance<'nvml>>> {
    let mut all = Vec::new();
    for profile in compute_profiles(instance)? {
        all.extend(instance.compute_instances(profile.id)?);
    }
    Ok(all)
}

/// The id of the compute profile that uses a whole GPU instance.
///
/// Several can have its number of slices: in an H100's 1g.20gb, one has 16 multiprocessors and the other all 26.
fn filling_profile(profiles: Vec<ComputeProfile>, slices: u32) -> Option<u32> {
    let fitting = profiles.into_iter().filter(|profile| profile.slices == slices);
    // Of equals, this takes the first, which is the one that NVIDIA's tools take.
    fitting.min_by_key(|profile| std::cmp::Reverse(profile.multiprocessors)).map(|profile| profile.id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_profiles_passes_over_gaps_and_not_over_a_failure() {
        let with_third = |third: Result<u32>| {
            each_profile(|index| match index {
                0 => Ok(0),
                1 => Err(NvmlError::NOT_SUPPORTED),
                2 => third.clone(),
                _ => Err(NvmlError::INVALID_ARGUMENT),
            })
        };
        assert_eq!(with_third(Ok(2)), Ok(vec![0, 2]));
        assert_eq!(with_third(Err(NvmlError::TIMEOUT)), Err(NvmlError::TIMEOUT));
    }
}
