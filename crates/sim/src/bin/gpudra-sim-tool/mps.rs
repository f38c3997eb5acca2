//! The programs of the Multi-Process Service.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use gpudra_sim_machine::State;

pub(crate) fn control(arguments: &[&str]) -> Result<ExitCode> {
    let pipe = PathBuf::from(env::var_os("CUDA_MPS_PIPE_DIRECTORY").context("no pipe directory")?).join("control");
    match arguments {
        ["-f"] | ["-f", "-M"] => run_daemon(&crate::machine_root()?, &pipe)?,
        [] => {
            ensure!(io::read_to_string(io::stdin())? == "quit\n", "the only command is quit");
            fs::remove_file(pipe)?;
        }
        _ => bail!("unknown arguments {arguments:?}"),
    }
    Ok(ExitCode::SUCCESS)
}

/// Serves for as long as its pipe exists. The pipe is a file that names the device.
fn run_daemon(root: &Path, pipe: &Path) -> Result<()> {
    let (uuid, state) = (env::var("CUDA_VISIBLE_DEVICES")?, State::load(root)?);
    let usable = state.cards.iter().flat_map(|card| {
        let whole = (!card.mig_enabled).then_some(None);
        card.instances.iter().copied().map(Some).chain(whole).map(|instance| card.uuid(instance))
    });
    ensure!(usable.into_iter().any(|other| other == uuid), "no device has the UUID {uuid}");
    fs::write(pipe, format!("{uuid} {}\n", std::process::id()))?;
    while pipe.exists() {
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
