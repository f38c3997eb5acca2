//! The library as a whole.

use std::path::Path;

use gpudra_model::{PciAddress, Version};
use nvml_wrapper::bitmasks::InitFlags;

use super::{
    device::{NvmlDevice, text},
    error::Result,
    raw,
};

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
