//! The backends for GPUs that the kernel's DRM subsystem drives: AMD and Intel.

mod amd;
mod clients;
mod hwmon;
mod intel;
mod names;
mod nodes;
mod power;

use std::path::PathBuf;

use gpudra_host::Host;
use gpudra_model::{Gpu, Problem, Reason, Step};

pub use self::{amd::Amd, intel::Intel};

fn device_file(host: &Host, gpu: &Gpu, name: &str) -> PathBuf {
    host.local(format!("/sys/bus/pci/devices/{}/{name}", gpu.pci.address))
}

fn unknown_step(step: &Step) -> Problem {
    Problem::new(Reason::SetupFailed, format!("this kind of GPU cannot do {step:?}"))
}
