//! What a GPU or a MIG device says about itself.

use gpudra_model::{PciAddress, Version};
use nvml_wrapper::{
    Device,
    enum_wrappers::device::{self as enums, GpuVirtualizationMode},
};
use serde::{Deserialize, Serialize};

use super::{
    error::{NvmlError, Result},
    raw,
};

/// `NVML_NVLINK_MAX_LINKS` in the newest nvml.h. An older library calls the links that it does not know invalid.
const MAX_NVLINKS: u32 = 36;

/// How many processes may have a CUDA context on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum ComputeMode {
    Shared,
    Exclusive,
    Prohibited,
}

/// A GPU or a MIG device.
pub(crate) struct NvmlDevice<'nvml>(pub(super) Device<'nvml>);

impl NvmlDevice<'_> {
    /// The address and the device id.
    pub(crate) fn pci(&self) -> Result<(PciAddress, u16)> {
        let info = self.0.pci_info()?;
        Ok((pci_address(&info.bus_id)?, (info.pci_device_id >> 16) as u16))
    }

    pub(crate) fn uuid(&self) -> Result<String> {
        text(self.0.uuid()?)
    }

    pub(crate) fn name(&self) -> Result<String> {
        text(self.0.name()?)
    }

    pub(crate) fn minor(&self) -> Result<u32> {
        Ok(self.0.minor_number()?)
    }

    pub(crate) fn memory(&self) -> Result<u64> {
        Ok(raw::memory(&self.0)?.total)
    }

    pub(crate) fn architecture(&self) -> Result<u32> {
        raw::architecture(&self.0)
    }

    pub(crate) fn brand(&self) -> Result<u32> {
        Ok(self.0.brand()?.as_c())
    }

    pub(crate) fn addressing_mode(&self) -> Result<u32> {
        raw::addressing_mode(&self.0)
    }

    pub(crate) fn compute_capability(&self) -> Result<Version> {
        let capability = self.0.cuda_compute_capability()?;
        Ok(Version::new(capability.major.unsigned_abs(), capability.minor.unsigned_abs(), 0))
    }

    pub(crate) fn cuda_cores(&self) -> Result<u32> {
        Ok(self.0.num_cores()?)
    }

    /// Whether it is a part of a GPU that a hypervisor has given to this virtual machine.
    pub(crate) fn is_vgpu(&self) -> Result<bool> {
        Ok(self.0.virtualization_mode()? == GpuVirtualizationMode::Vgpu)
    }

    pub(crate) fn is_persistent(&self) -> Result<bool> {
        Ok(self.0.is_in_persistent_mode()?)
    }

    pub(crate) fn active_nvlinks(&self) -> Result<Vec<u32>> {
        let mut active = Vec::new();
        for link in 0..MAX_NVLINKS {
            match self.0.link_wrapper_for(link).is_active().map_err(NvmlError::from) {
                Ok(true) => active.push(link),
                Ok(false) | Err(NvmlError::INVALID_ARGUMENT) => {}
                Err(error) if error.means_absent() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(active)
    }

    pub(crate) fn nvlink_ends_at_switch(&self, link: u32) -> Result<bool> {
        raw::nvlink_ends_at_switch(&self.0, link)
    }

    pub(crate) fn nvlink_peer(&self, link: u32) -> Result<PciAddress> {
        pci_address(&self.0.link_wrapper_for(link).remote_pci_info()?.bus_id)
    }

    /// Whether any process has a CUDA context on it.
    pub(crate) fn is_computing(&self) -> Result<bool> {
        Ok(self.0.running_compute_processes_count_v2()? > 0)
    }

    pub(crate) fn compute_mode(&self) -> Result<ComputeMode> {
        Ok(match self.0.compute_mode()? {
            enums::ComputeMode::Default => ComputeMode::Shared,
            enums::ComputeMode::ExclusiveProcess | enums::ComputeMode::ExclusiveThread => ComputeMode::Exclusive,
            enums::ComputeMode::Prohibited => ComputeMode::Prohibited,
        })
    }

    pub(crate) fn set_compute_mode(&mut self, mode: ComputeMode) -> Result<()> {
        let mode = match mode {
            ComputeMode::Shared => enums::ComputeMode::Default,
            ComputeMode::Exclusive => enums::ComputeMode::ExclusiveProcess,
            ComputeMode::Prohibited => enums::ComputeMode::Prohibited,
        };
        Ok(self.0.set_compute_mode(mode)?)
    }
}

/// An empty answer is an error.
pub(super) fn text(answer: String) -> Result<String> {
    match answer.trim() {
        "" => Err(NvmlError::Nonsense),
        text => Ok(text.to_owned()),
    }
}

fn pci_address(bus_id: &str) -> Result<PciAddress> {
    bus_id.parse().map_err(|_| NvmlError::Nonsense)
}
