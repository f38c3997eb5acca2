//! Multi-Instance GPU: the mode, and making and destroying GPU instances.

use std::{thread, time::Duration};

use gpudra_sim_machine::Fault;
use nvml_wrapper_sys::bindings::nvmlGpuInstancePlacement_t;

use crate::{
    ffi::{IN_USE, INSUFFICIENT_RESOURCES, INVALID_ARGUMENT, NOT_SUPPORTED, Out, RESET_REQUIRED},
    target::{Handle, Target},
};

nvml! {
    fn nvmlDeviceSetMigMode(device => target, [mode: u32, activation: Out<u32>]) {
        target.geometry()?;
        if mode > 1 {
            return Err(INVALID_ARGUMENT);
        }
        let enabled = mode == 1;
        if target.card.mig_enabled == enabled {
            return activation.set(0);
        }
        // NVIDIA's open kernel module refuses it in `subdeviceCtrlCmdGpuSetPartitioningMode`.
        if target.simulation.kernel.nvidia.vgpu_guest {
            return Err(NOT_SUPPORTED);
        }
        if !target.card.instances.is_empty() {
            return Err(IN_USE);
        }
        // nvml.h: the call succeeds, and `activation` says why the mode is not in force yet.
        if target.card.has(Fault::Busy) || target.card.exclusive {
            return activation.set(IN_USE);
        }
        // NVIDIA's MIG User Guide: before Hopper, a switch takes a reset of the GPU.
        if target.capability().0 < 9 {
            return activation.set(RESET_REQUIRED);
        }
        target.change(|card, driver| {
            card.mig_enabled = enabled;
            card.mig_switches += 1;
            // `kmigmgrSetMIGState` in the kernel module suspends the registration with the fabric while MIG is on.
            driver.registration_suspended = enabled && card.has(Fault::FabricDown);
            Ok(())
        })?;
        activation.set(0)
    }

    fn nvmlDeviceCreateGpuInstanceWithPlacement(device => target, [id: u32, place: Out<nvmlGpuInstancePlacement_t>, made: Out<Handle>]) {
        let profile = target.geometry()?.profile(id).ok_or(INVALID_ARGUMENT)?;
        let place = place.edit(|place| *place)?;
        if !target.card.mig_enabled || target.simulation.kernel.nvidia.vgpu_guest {
            return Err(NOT_SUPPORTED);
        }
        // nvml.h: INVALID_ARGUMENT for a placement that is not valid.
        if place.size != profile.memory_slices || !profile.starts.contains(&place.start) {
            return Err(INVALID_ARGUMENT);
        }
        while Target::of(device, "")?.card.has(Fault::Slow) {
            thread::sleep(Duration::from_millis(20));
        }
        let id = target.change(|card, _| card.place(&profile, place.start).ok_or(INSUFFICIENT_RESOURCES))?;
        made.set(device.with_instance(id))
    }

    fn nvmlGpuInstanceDestroy(handle => target,) {
        let (doomed, _) = target.instance()?;
        if doomed.has_compute_instance {
            return Err(IN_USE);
        }
        target.change(|card, _| {
            card.instances.retain(|instance| instance.id != doomed.id);
            Ok(())
        })
    }
}
