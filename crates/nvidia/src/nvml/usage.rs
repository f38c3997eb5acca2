//! What a GPU is doing.

use std::collections::BTreeMap;

use gpudra_model::{PciAddress, Usage};
use nvml_wrapper_sys::bindings::{self as sys, nvmlProcessInfo_v2_t};

use super::{NvmlDevice, Result, out, symbols::call};

const MAX_PROCESSES: usize = 512;
/// NVML's "not available".
const UNKNOWN_BYTES: u64 = u64::MAX;

impl NvmlDevice<'_> {
    pub(crate) fn usage(self, gpu: PciAddress) -> Usage {
        let (nvml, handle, sensor) = (self.nvml, self.handle, sys::nvmlTemperatureSensors_enum_NVML_TEMPERATURE_GPU);
        let rates = out(|rates| call!(nvml.nvmlDeviceGetUtilizationRates(handle, rates)));
        let milliwatts = out(|power| call!(nvml.nvmlDeviceGetPowerUsage(handle, power)));
        // A process that both computes and draws is in two lists, with the same bytes.
        let processes: BTreeMap<_, _> = [
            processes(|count, all| call!(nvml.nvmlDeviceGetComputeRunningProcesses_v2(handle, count, all))),
            processes(|count, all| call!(nvml.nvmlDeviceGetGraphicsRunningProcesses_v2(handle, count, all))),
            processes(|count, all| call!(nvml.nvmlDeviceGetMPSComputeRunningProcesses_v2(handle, count, all))),
        ]
        .into_iter()
        .flatten()
        .collect();
        Usage {
            gpu,
            utilization: rates.ok().map(|rates| f64::from(rates.gpu) / 100.0),
            memory_used: out(|memory| call!(nvml.nvmlDeviceGetMemoryInfo(handle, memory)))
                .ok()
                .map(|memory| memory.used),
            celsius: out(|degrees| call!(nvml.nvmlDeviceGetTemperature(handle, sensor, degrees))).ok().map(f64::from),
            watts: milliwatts.ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
            processes: processes.into_iter().collect(),
        }
    }
}

fn processes(fill: impl FnOnce(*mut u32, *mut nvmlProcessInfo_v2_t) -> Result<()>) -> Vec<(u32, u64)> {
    let mut count = MAX_PROCESSES as u32;
    let all = out(|all: *mut [nvmlProcessInfo_v2_t; MAX_PROCESSES]| fill(&raw mut count, all.cast()));
    let listed = all.iter().flatten().take(count as usize).map(|process| (process.pid, process.usedGpuMemory));
    listed.filter(|&(_, bytes)| bytes != UNKNOWN_BYTES).collect()
}
