//! What a GPU is doing.

use std::collections::BTreeMap;

use gpudra_model::{PciAddress, Usage};
use nvml_wrapper::{
    enum_wrappers::device::TemperatureSensor, enums::device::UsedGpuMemory, struct_wrappers::device::ProcessInfo,
};

use super::{
    device::NvmlDevice,
    error::{NvmlError, Result},
    raw,
};

impl NvmlDevice<'_> {
    pub(crate) fn usage(&self, gpu: PciAddress) -> Usage {
        Usage {
            gpu,
            utilization: self.0.utilization_rates().ok().map(|rates| f64::from(rates.gpu) / 100.0),
            memory_used: raw::memory(&self.0).ok().map(|memory| memory.used),
            celsius: self.celsius().ok(),
            watts: self.0.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
            processes: self.memory_by_process().into_iter().collect(),
        }
    }

    fn celsius(&self) -> Result<f64> {
        match raw::temperature(&self.0) {
            Err(NvmlError::MissingSymbol(_)) => Ok(self.0.temperature(TemperatureSensor::Gpu)?.into()),
            degrees => Ok(degrees?.into()),
        }
    }

    /// A process that both computes and draws is in two lists, with the same bytes.
    fn memory_by_process(&self) -> BTreeMap<u32, u64> {
        let computing = self.0.running_compute_processes_v2().unwrap_or_default();
        let drawing = self.0.running_graphics_processes_v2().unwrap_or_default();
        let mps_clients = raw::mps_processes(&self.0).unwrap_or_default().into_iter().map(ProcessInfo::from);
        let with_bytes = |process: ProcessInfo| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((process.pid, bytes)),
            UsedGpuMemory::Unavailable => None,
        };
        computing.into_iter().chain(drawing).chain(mps_clients).filter_map(with_bytes).collect()
    }
}
