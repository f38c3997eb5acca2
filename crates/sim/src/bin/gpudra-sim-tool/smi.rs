//! `nvidia-smi`.

use std::{path::Path, process::ExitCode};

use anyhow::{Context, Result, ensure};
use gpudra_sim_machine::State;

pub(crate) fn main(arguments: &[&str]) -> Result<ExitCode> {
    match arguments {
        ["compute-policy", "-i", gpu, "--set-timeslice", value] => {
            set_time_slice(&crate::machine_root()?, gpu, value.parse()?)?
        }
        _ => println!("This is a stand-in for nvidia-smi, from gpudra-sim."),
    }
    Ok(ExitCode::SUCCESS)
}

fn set_time_slice(root: &Path, gpu: &str, value: u8) -> Result<()> {
    State::change(root, |state| {
        let card = state.card_mut(gpu.parse()?).context("No devices were found")?;
        let is_supported =
            card.spec.nvidia.as_ref().is_some_and(|gpu| !gpu.unsupported.iter().any(|name| name == "set-timeslice"));
        ensure!(
            is_supported && value <= 3 && !card.mig_enabled && !card.exclusive,
            "Failed to set timeslice: Not Supported"
        );
        card.time_slice = value;
        Ok(())
    })?
}
