//! The NVML calls that gpudra makes.
//!
//! They go through `nvml-wrapper`. Those that it lacks or gets wrong are in [`raw`] and [`raw_mig`], and each says why.

mod error;
mod events;
mod health;
mod mig;
mod raw;
mod raw_mig;
mod symbols;
mod usage;

use std::path::Path;

use gpudra_model::{PciAddress, Version};
use nvml_wrapper::{
    Device,
    bitmasks::InitFlags,
    enum_wrappers::device::{self as enums, GpuVirtualizationMode},
};
use serde::{Deserialize, Serialize};

pub use self::symbols::{SYMBOLS, Symbol};
pub(crate) use self::{
    error::{NvmlError, Result},
    events::XidWatch,
    health::Fabric,
    mig::Profile,
};

/// `NVML_NVLINK_MAX_LINKS` in the newest nvml.h. An older library calls the links that it does not know invalid.
const MAX_NVLINKS: u32 = 36;

pub(crate) struct Nvml(nvml_wrapper::Nvml);

impl Nvml {
    /// Opens every GPU that this process may, one after the other. Without persistence mode, each takes seconds.
    pub(crate) fn load(library: &Path) -> Result<Self> {
        // NO_GPUS lets it start although no GPU opens. NO_ATTACH must not be set: the library then lists no GPU at all.
        Ok(Self(nvml_wrapper::Nvml::builder().lib_path(library.as_os_str()).flags(InitFlags::NO_GPUS).init()?))
    }

    pub(crate) fn driver_version(&self) -> Result<String> {
        text(self.0.sys_driver_version()?)
    }

    pub(crate) fn cuda_version(&self) -> Result<Version> {
        let version = raw::cuda_version(&self.0)?.unsigned_abs();
        Ok(Version::new(version / 1000, version % 1000 / 10, 0))
    }

    pub(crate) fn gpu_count(&self) -> Result<u32> {
        Ok(self.0.device_count()?)
    }

    pub(crate) fn gpu(&self, address: PciAddress) -> Result<NvmlDevice<'_>> {
        Ok(NvmlDevice(self.0.device_by_pci_bus_id(address.to_string())?))
    }

    pub(crate) fn gpu_by_index(&self, index: u32) -> Result<NvmlDevice<'_>> {
        Ok(NvmlDevice(self.0.device_by_index(index)?))
    }
}

/// How many processes may have a CUDA context on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ComputeMode {
    Shared,
    Exclusive,
    Prohibited,
}

/// A GPU or a MIG device.
pub(crate) struct NvmlDevice<'nvml>(Device<'nvml>);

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

    pub(crate) fn active_nvlinks(&self) -> Vec<u32> {
        (0..MAX_NVLINKS).filter(|&link| matches!(self.0.link_wrapper_for(link).is_active(), Ok(true))).collect()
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

    pub(crate) fn set_exclusive(&mut self, exclusive: bool) -> Result<()> {
        let mode = if exclusive { enums::ComputeMode::ExclusiveProcess } else { enums::ComputeMode::Default };
        Ok(self.0.set_compute_mode(mode)?)
    }
}

fn text(answer: String) -> Result<String> {
    match answer.trim() {
        "" => Err(NvmlError::Nonsense),
        text => Ok(text.to_owned()),
    }
}

fn pci_address(bus_id: &str) -> Result<PciAddress> {
    bus_id.parse().map_err(|_| NvmlError::Nonsense)
}
