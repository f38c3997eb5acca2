//! A safe face on the NVML calls that gpudra makes.
//!
//! `nvml-wrapper` is passed over for its `-sys` crate: it calls symbols that driver 470 lacks and has no MIG instances.
#![allow(unsafe_code)]

mod error;
mod health;
mod mig;
mod symbols;
mod usage;

use std::{
    ffi::{CString, c_char, c_uint},
    mem,
    path::Path,
    ptr,
};

use gpudra_model::{PciAddress, Version};
use nvml_wrapper_sys::bindings::{self as sys, NvmlLib};

use self::symbols::call;
pub use self::symbols::{SYMBOLS, Symbol};
pub(crate) use self::{
    error::{NvmlError, Result},
    health::EventSet,
    mig::Profile,
};

/// Longer than any string that NVML returns.
const TEXT_BUFFER: usize = 256;

pub(crate) struct Nvml(NvmlLib);

impl Nvml {
    pub(crate) fn load(library: &Path) -> Result<Self> {
        // SAFETY: loading runs the library's initialisers. It is the host's own driver, which we have to trust.
        let library = unsafe { NvmlLib::new(library) }.map_err(|error| NvmlError::Load(error.to_string()))?;
        // Without this flag one broken GPU fails the whole library.
        call!(library.nvmlInitWithFlags(sys::NVML_INIT_FLAG_NO_ATTACH))?;
        Ok(Self(library))
    }

    pub(crate) fn driver_version(&self) -> Result<String> {
        text(|buffer, length| call!(self.0.nvmlSystemGetDriverVersion(buffer, length)))
    }

    pub(crate) fn cuda_version(&self) -> Result<Version> {
        let version = out(|version| call!(self.0.nvmlSystemGetCudaDriverVersion(version)))?.unsigned_abs();
        Ok(Version::new(version / 1000, version % 1000 / 10, 0))
    }

    pub(crate) fn gpu_count(&self) -> Result<u32> {
        out(|count| call!(self.0.nvmlDeviceGetCount_v2(count)))
    }

    /// Attaches to this GPU and to no other.
    pub(crate) fn gpu(&self, address: PciAddress) -> Result<NvmlDevice<'_>> {
        let address = CString::new(address.to_string()).map_err(|_| NvmlError::Nonsense)?;
        let handle = out(|handle| call!(self.0.nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr(), handle)))?;
        Ok(NvmlDevice { nvml: &self.0, handle })
    }

    pub(crate) fn gpu_by_index(&self, index: u32) -> Result<NvmlDevice<'_>> {
        let handle = out(|handle| call!(self.0.nvmlDeviceGetHandleByIndex_v2(index, handle)))?;
        Ok(NvmlDevice { nvml: &self.0, handle })
    }
}

/// A GPU or a MIG device.
#[derive(Clone, Copy)]
pub(crate) struct NvmlDevice<'a> {
    nvml: &'a NvmlLib,
    handle: sys::nvmlDevice_t,
}

impl NvmlDevice<'_> {
    /// The address and the device id.
    pub(crate) fn pci(self) -> Result<(PciAddress, u16)> {
        let info = out(|info| call!(self.nvml.nvmlDeviceGetPciInfo_v3(self.handle, info)))?;
        Ok((pci_address(&info)?, (info.pciDeviceId >> 16) as u16))
    }

    pub(crate) fn uuid(self) -> Result<String> {
        text(|buffer, length| call!(self.nvml.nvmlDeviceGetUUID(self.handle, buffer, length)))
    }

    pub(crate) fn name(self) -> Result<String> {
        text(|buffer, length| call!(self.nvml.nvmlDeviceGetName(self.handle, buffer, length)))
    }

    pub(crate) fn minor(self) -> Result<u32> {
        out(|minor| call!(self.nvml.nvmlDeviceGetMinorNumber(self.handle, minor)))
    }

    pub(crate) fn memory(self) -> Result<u64> {
        Ok(out(|memory| call!(self.nvml.nvmlDeviceGetMemoryInfo(self.handle, memory)))?.total)
    }

    pub(crate) fn architecture(self) -> Result<u32> {
        out(|architecture| call!(self.nvml.nvmlDeviceGetArchitecture(self.handle, architecture)))
    }

    pub(crate) fn brand(self) -> Result<u32> {
        out(|brand| call!(self.nvml.nvmlDeviceGetBrand(self.handle, brand)))
    }

    pub(crate) fn addressing_mode(self) -> Result<u32> {
        let version = size_of::<sys::nvmlDeviceAddressingMode_t>() as u32 | 1 << 24;
        let mut mode = sys::nvmlDeviceAddressingMode_t { version, value: 0 };
        call!(self.nvml.nvmlDeviceGetAddressingMode(self.handle, &raw mut mode)).map(|()| mode.value)
    }

    pub(crate) fn compute_capability(self) -> Result<Version> {
        let (mut major, mut minor) = (0, 0);
        call!(self.nvml.nvmlDeviceGetCudaComputeCapability(self.handle, &raw mut major, &raw mut minor))?;
        Ok(Version::new(major.unsigned_abs(), minor.unsigned_abs(), 0))
    }

    pub(crate) fn cuda_cores(self) -> Result<u32> {
        out(|cores| call!(self.nvml.nvmlDeviceGetNumGpuCores(self.handle, cores)))
    }

    pub(crate) fn active_nvlinks(self) -> impl Iterator<Item = u32> {
        let is_active = move |link| out(|state| call!(self.nvml.nvmlDeviceGetNvLinkState(self.handle, link, state)));
        (0..sys::NVML_NVLINK_MAX_LINKS).filter(move |&link| is_active(link) == Ok(1))
    }

    pub(crate) fn nvlink_ends_at_switch(self, link: u32) -> Result<bool> {
        let kind = out(|kind| call!(self.nvml.nvmlDeviceGetNvLinkRemoteDeviceType(self.handle, link, kind)))?;
        Ok(kind == sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH)
    }

    pub(crate) fn nvlink_peer(self, link: u32) -> Result<PciAddress> {
        pci_address(&out(|info| call!(self.nvml.nvmlDeviceGetNvLinkRemotePciInfo_v2(self.handle, link, info)))?)
    }

    /// Whether any process has a CUDA context on it.
    pub(crate) fn is_computing(self) -> Result<bool> {
        let mut count = 0;
        match call!(self.nvml.nvmlDeviceGetComputeRunningProcesses_v2(self.handle, &raw mut count, ptr::null_mut())) {
            Err(error) if error == NvmlError::INSUFFICIENT_SIZE => Ok(true),
            outcome => outcome.map(|()| false),
        }
    }

    pub(crate) fn set_exclusive(self, exclusive: bool) -> Result<()> {
        let mode = match exclusive {
            true => sys::nvmlComputeMode_enum_NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            false => sys::nvmlComputeMode_enum_NVML_COMPUTEMODE_DEFAULT,
        };
        call!(self.nvml.nvmlDeviceSetComputeMode(self.handle, mode))
    }
}

/// Makes a call that fills one out-parameter.
fn out<T: Copy>(fill: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    // SAFETY: NVML's out-parameters are numbers, handles and C structs of those, for which zero is valid.
    let mut value: T = unsafe { mem::zeroed() };
    fill(&raw mut value)?;
    Ok(value)
}

fn text(fill: impl FnOnce(*mut c_char, c_uint) -> Result<()>) -> Result<String> {
    let mut buffer = [0; TEXT_BUFFER];
    fill(buffer.as_mut_ptr(), TEXT_BUFFER as c_uint)?;
    Some(c_text(&buffer)).filter(|text| !text.is_empty()).ok_or(NvmlError::Nonsense)
}

fn c_text(buffer: &[c_char]) -> String {
    let bytes: Vec<u8> = buffer.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

fn pci_address(info: &sys::nvmlPciInfo_t) -> Result<PciAddress> {
    c_text(&info.busId).parse().map_err(|_| NvmlError::Nonsense)
}
