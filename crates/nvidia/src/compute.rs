//! `gpudra doctor --compute`: runs a small workload on one device, in a process of its own. It gates nothing.

use std::{env, os::unix::process::CommandExt, process::Command};

use gpudra_model::{Device, Value, cause_chain};

use crate::{
    backend::Nvidia,
    installation::Installation,
    subprocess::{self, RunError},
    worker::IsComputing,
};

/// The subcommand by which the running program must reach [`run_kernel`](crate::run_kernel), with libcuda's path after it.
pub const COMPUTE_COMMAND: &str = "cuda-check";

pub enum ComputeCheck {
    Passed,
    Skipped(String),
    Failed(String),
}

#[derive(Debug, thiserror::Error)]
enum CheckError {
    #[error("the driver has no libcuda")]
    NoLibcuda,
    #[error("the driver's compiler lies in a folder that LD_PRELOAD cannot name")]
    Preload(#[from] env::JoinPathsError),
    #[error(transparent)]
    Run(#[from] RunError),
}

impl Nvidia {
    /// Call it after a survey.
    pub fn check_compute(&self, device: &Device) -> ComputeCheck {
        let Some((session, overview)) = self.connection().and_then(|connection| connection.ready()) else {
            return ComputeCheck::Skipped("NVML is not loaded".into());
        };
        let Some(Value::String(uuid)) = device.attributes.get("uuid") else {
            return ComputeCheck::Skipped("NVML gives no UUID to pick it by".into());
        };
        match session.worker.ask(IsComputing { gpu: device.gpu }) {
            Ok(false) => {}
            Ok(true) => return ComputeCheck::Skipped("it is busy".into()),
            Err(error) => {
                return ComputeCheck::Skipped(format!("it may be busy, for NVML says: {}", cause_chain(&error)));
            }
        }
        match run_on(&overview.driver, uuid) {
            Ok(()) => ComputeCheck::Passed,
            Err(error) => ComputeCheck::Failed(cause_chain(&error).trim_start_matches("gpudra: ").to_owned()),
        }
    }
}

fn run_on(driver: &Installation, uuid: &str) -> Result<(), CheckError> {
    let libcuda = driver.libcuda().ok_or(CheckError::NoLibcuda)?;
    // libcuda loads its compiler by these names, and this process's loader does not look in the host's folders.
    let shared_compiler = format!("libnvidia-gpucomp.so.{}", driver.version.as_deref().unwrap_or_default());
    let compiler = ["libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4", &shared_compiler];
    let compiler = env::join_paths(compiler.into_iter().filter_map(|soname| driver.library(soname)));

    let mut check = Command::new("/proc/self/exe");
    check.arg0("gpudra").arg(COMPUTE_COMMAND).arg(libcuda);
    check.env("LD_PRELOAD", compiler?);
    // A kernel from the cache would pass without the compiler, and a diagnosis writes no file.
    check.env("CUDA_CACHE_DISABLE", "1");
    check.env("CUDA_VISIBLE_DEVICES", uuid);
    subprocess::run(&mut check, "")?;
    Ok(())
}
