//! The list of NVML symbols that gpudra calls. A call to any other does not compile.

/// An NVML function that gpudra calls.
pub struct Symbol {
    pub name: &'static str,
    /// What happens with a driver that lacks it. Without a fallback, every driver from 470 on must have it.
    pub fallback: Option<&'static str>,
}

const fn required(name: &'static str) -> Symbol {
    Symbol { name, fallback: None }
}

const fn optional(name: &'static str, fallback: &'static str) -> Symbol {
    Symbol { name, fallback: Some(fallback) }
}

pub const SYMBOLS: &[Symbol] = &[
    required("nvmlInitWithFlags"),
    required("nvmlSystemGetDriverVersion"),
    required("nvmlSystemGetCudaDriverVersion"),
    required("nvmlDeviceGetCount_v2"),
    required("nvmlDeviceGetHandleByIndex_v2"),
    required("nvmlDeviceGetPciInfo_v3"),
    required("nvmlDeviceGetUUID"),
    required("nvmlDeviceGetName"),
    required("nvmlDeviceGetMinorNumber"),
    required("nvmlDeviceGetMemoryInfo"),
    required("nvmlDeviceGetArchitecture"),
    required("nvmlDeviceGetCudaComputeCapability"),
    optional("nvmlDeviceGetNumGpuCores", "computeUnits is 0"),
    required("nvmlDeviceGetNvLinkState"),
    required("nvmlDeviceGetNvLinkRemoteDeviceType"),
    required("nvmlDeviceGetNvLinkRemotePciInfo_v2"),
    required("nvmlDeviceGetMigMode"),
    required("nvmlDeviceGetMaxMigDeviceCount"),
    required("nvmlDeviceGetMigDeviceHandleByIndex"),
    required("nvmlDeviceGetGpuInstanceId"),
    required("nvmlDeviceGetComputeInstanceId"),
    required("nvmlDeviceGetAttributes_v2"),
    required("nvmlDeviceGetGpuInstanceById"),
    required("nvmlGpuInstanceGetInfo"),
    required("nvmlDeviceGetHandleByPciBusId_v2"),
    required("nvmlDeviceGetComputeRunningProcesses_v2"),
    required("nvmlDeviceSetComputeMode"),
    required("nvmlDeviceSetMigMode"),
    required("nvmlDeviceGetGpuInstanceProfileInfo"),
    required("nvmlDeviceGetGpuInstancePossiblePlacements_v2"),
    required("nvmlDeviceGetGpuInstances"),
    required("nvmlDeviceCreateGpuInstanceWithPlacement"),
    required("nvmlGpuInstanceGetComputeInstanceProfileInfo"),
    required("nvmlGpuInstanceGetComputeInstances"),
    required("nvmlGpuInstanceCreateComputeInstance"),
    required("nvmlComputeInstanceDestroy"),
    required("nvmlGpuInstanceDestroy"),
    required("nvmlDeviceGetTotalEccErrors"),
    required("nvmlDeviceGetRemappedRows"),
    required("nvmlDeviceGetRetiredPagesPendingStatus"),
    required("nvmlDeviceGetFieldValues"),
    required("nvmlEventSetCreate"),
    required("nvmlDeviceRegisterEvents"),
    required("nvmlEventSetWait_v2"),
    required("nvmlDeviceGetBrand"),
    required("nvmlDeviceGetUtilizationRates"),
    required("nvmlDeviceGetTemperature"),
    required("nvmlDeviceGetPowerUsage"),
    required("nvmlDeviceGetGraphicsRunningProcesses_v2"),
    optional("nvmlDeviceGetMPSComputeRunningProcesses_v2", "the memory of MPS clients is not told apart"),
    optional("nvmlDeviceGetAddressingMode", "the dialect has no addressingMode"),
    optional("nvmlDeviceGetGpuInstanceProfileInfoV", "the profile's name is worked out from its size"),
    optional("nvmlDeviceGetGpuFabricInfo", "Fabric Manager is not waited for"),
];

pub(super) const fn is_listed(name: &str) -> bool {
    let mut index = 0;
    while index < SYMBOLS.len() && !SYMBOLS[index].name.eq_ignore_ascii_case(name) {
        index += 1;
    }
    index < SYMBOLS.len()
}

/// `call!(library.nvmlFunction(arguments))` gives a `Result`, also where the library lacks the function.
macro_rules! call {
    ($library:ident . $function:ident ($($argument:expr),*)) => {
        call!(@ $library, $function, $($argument),*)
    };
    ($owner:ident . $field:tt . $function:ident ($($argument:expr),*)) => {
        call!(@ $owner.$field, $function, $($argument),*)
    };
    (@ $library:expr, $function:ident, $($argument:expr),*) => {{
        const { assert!($crate::nvml::symbols::is_listed(stringify!($function)), "add it to SYMBOLS") };
        match &$library.$function {
            // SAFETY: the signature is nvml.h's. Handles come from this library, and each pointer is to a live value
            // of the declared type, or to a buffer whose length goes with it.
            Ok(function) => $crate::nvml::NvmlError::check(unsafe { function($($argument),*) }),
            Err(_) => Err($crate::nvml::NvmlError::MissingSymbol(stringify!($function).into())),
        }
    }};
}
pub(super) use call;
