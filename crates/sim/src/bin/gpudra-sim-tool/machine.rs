//! Finds the simulated machine that this program is on.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use gpudra_sim_machine::State;

/// The machine's folder.
pub(crate) fn root() -> Result<PathBuf> {
    let program = env::current_exe()?;
    Ok(State::root_above(&program).context("this is not on a simulated machine")?.to_owned())
}
