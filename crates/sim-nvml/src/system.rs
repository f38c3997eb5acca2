//! The library as a whole.

use std::ffi::{CStr, c_char};

use crate::{
    ffi::{DRIVER_NOT_LOADED, INVALID_ARGUMENT, NOT_FOUND, Out, Result, UNKNOWN},
    machine::major_minor,
    session::{self, Listed},
    target::{Handle, Target},
};

nvml! {
    fn nvmlInit_v2() { session::init(0) }

    fn nvmlInitWithFlags([flags: u32]) { session::init(flags) }

    fn nvmlShutdown() { session::shutdown() }

    fn nvmlSystemGetDriverVersion([version: Out<c_char>, capacity: u32]) {
        version.set_text(capacity, &session::machine()?.version)
    }

    fn nvmlSystemGetCudaDriverVersion([version: Out<i32>]) {
        let driver = session::machine()?.now()?.state.machine.nvidia_driver.clone().ok_or(DRIVER_NOT_LOADED)?;
        let (major, minor) = major_minor(&driver.cuda_version);
        version.set(major.saturating_mul(1000).saturating_add(minor.saturating_mul(10)))
    }

    fn nvmlDeviceGetCount_v2([count: Out<u32>]) { count.set(session::listed()?.len() as u32) }

    fn nvmlDeviceGetHandleByPciBusId_v2([bus_id: *const c_char, device: Out<Handle>]) {
        let machine = session::machine()?;
        if bus_id.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        // SAFETY: by NVML's contract it is a C string.
        let address = unsafe { CStr::from_ptr(bus_id) }.to_string_lossy().parse().map_err(|_| INVALID_ARGUMENT)?;
        let serial = machine.now()?.state.cards.iter().find(|card| card.address == address).ok_or(NOT_FOUND)?.serial();
        let gpu = session::listed()?.into_iter().find(|gpu| machine.serials[gpu.index] == serial).ok_or(NOT_FOUND)?;
        device.set(handle_of(gpu, "nvmlDeviceGetHandleByPciBusId_v2")?)
    }

    fn nvmlDeviceGetHandleByIndex_v2([index: u32, device: Out<Handle>]) {
        let gpu = *session::listed()?.get(index as usize).ok_or(INVALID_ARGUMENT)?;
        device.set(handle_of(gpu, "nvmlDeviceGetHandleByIndex_v2")?)
    }
}

fn handle_of(gpu: Listed, function: &str) -> Result<Handle> {
    if !gpu.has_opened {
        return Err(UNKNOWN);
    }
    let handle = Handle::of_card(gpu.index);
    Target::of(handle, function)?;
    Ok(handle)
}
