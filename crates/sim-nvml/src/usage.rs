//! What a GPU is doing, as `gpudra-sim load` has set it.

use gpudra_sim_machine::Fault;
use nvml_wrapper_sys::bindings::{nvmlProcessInfo_v2_t, nvmlTemperature_t, nvmlUtilization_t};

use crate::{
    ffi::{ARGUMENT_VERSION_MISMATCH, INSUFFICIENT_SIZE, NOT_SUPPORTED, Out, struct_version},
    target::Target,
};

impl Target {
    /// Process ids, each with its MiB.
    pub(crate) fn processes(&self) -> Vec<(u32, u32)> {
        let outsider = self.card.has(Fault::Busy).then_some((1, 1024));
        self.card.load.processes.iter().copied().chain(outsider).collect()
    }
}

nvml! {
    fn nvmlDeviceGetUtilizationRates(device => target, [rates: Out<nvmlUtilization_t>]) {
        // nvml.h: it is not supported while MIG is on.
        if target.card.mig_enabled {
            return Err(NOT_SUPPORTED);
        }
        rates.set(nvmlUtilization_t { gpu: target.card.load.percent, memory: 0 })
    }

    fn nvmlDeviceGetTemperature(device => target, [_sensor: u32, degrees: Out<u32>]) {
        degrees.set(target.card.load.celsius())
    }

    // nvml.h: the same reading, in a versioned struct.
    fn nvmlDeviceGetTemperatureV(device => target, [reading: Out<nvmlTemperature_t>]) {
        if reading.edit(|reading| reading.version)? != struct_version::<nvmlTemperature_t>(1) {
            return Err(ARGUMENT_VERSION_MISMATCH);
        }
        reading.edit(|reading| reading.temperature = target.card.load.celsius() as i32)
    }

    fn nvmlDeviceGetPowerUsage(device => target, [milliwatts: Out<u32>]) { milliwatts.set(target.card.load.watts() * 1000) }

    fn nvmlDeviceGetComputeRunningProcesses_v2(device => target, [count: Out<u32>, all: Out<nvmlProcessInfo_v2_t>]) {
        let processes = target.processes();
        if count.edit(|room| std::mem::replace(room, processes.len() as u32))? < processes.len() as u32 {
            return Err(INSUFFICIENT_SIZE);
        }
        let (gpuInstanceId, computeInstanceId) = (u32::MAX, u32::MAX);
        let info = |(pid, mib)| nvmlProcessInfo_v2_t { pid, usedGpuMemory: u64::from(mib) << 20, gpuInstanceId, computeInstanceId };
        all.set_all(&count, processes.into_iter().map(info))
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v2(device => _, [count: Out<u32>, _all: Out<nvmlProcessInfo_v2_t>]) { count.set(0) }

    fn nvmlDeviceGetMPSComputeRunningProcesses_v2(device => _, [count: Out<u32>, _all: Out<nvmlProcessInfo_v2_t>]) { count.set(0) }
}
