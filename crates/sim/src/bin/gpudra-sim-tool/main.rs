//! The programs of a simulated machine's NVIDIA driver. The name of its file says which one it is.

mod modprobe;
mod mps;
mod smi;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail};
use gpudra_sim_machine::State;

fn main() -> Result<ExitCode> {
    let program = env::current_exe()?;
    let arguments: Vec<_> = env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    match program.file_name().and_then(|name| name.to_str()) {
        Some("nvidia-modprobe") => modprobe::main(&arguments),
        Some("nvidia-smi") => smi::main(&arguments),
        Some("nvidia-cuda-mps-control") => mps::control(&arguments),
        Some("nvidia-cuda-mps-server") => mps::server(&arguments),
        _ => bail!("{} is no program of NVIDIA's driver", program.display()),
    }
}

/// The folder of the machine that this program is on.
fn machine_root() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(State::root_above(&program).context("this is not on a simulated machine")?.to_owned())
}
