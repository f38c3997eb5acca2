//! What a GPU is doing, as `gpudra-sim load` has set it.

use gpudra_sim_machine::Fault;
use nvml_wrapper_sys::bindings::{nvmlProcessInfo_v2_t, nvmlUtilization_t};

use crate::ffi::{INSUFFICIENT_SIZE, NOT_SUPPORTED, Out};

nvml! {
    fn nvmlDeviceGetUtilizationRates(device => target, [rates: Out<nvmlUtilization_t>]) {
        if target.card.mig_enabled {
            return Err(NOT_SUPPORTED);
        }
        rates.set(nvmlUtilization_t { gpu: target.card.load.percent, memory: 0 })
    }

    fn nvmlDeviceGetTemperature(device => target, [_sensor: u32, degrees: Out<u32>]) {
        degrees.set(target.card.load.celsius())
    }

    fn nvmlDeviceGetPowerUsage(device => target, [milliwatts: Out<u32>]) { milliwatts.set(target.card.load.watts() * 1000) }

    fn nvmlDeviceGetComputeRunningProcesses_v2(device => target, [count: Out<u32>, all: Out<nvmlProcessInfo_v2_t>]) {
        let outsider = target.card.has(Fault::Busy).then_some((1, 1024));
        let processes: Vec<_> = target.card.load.processes.iter().copied().chain(outsider).collect();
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
