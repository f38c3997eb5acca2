//! `nvidia-cuda-mps-server`, which only a control daemon starts.

use std::{env, process::ExitCode, thread, time::Duration};

use anyhow::Result;
use gpudra_sim_machine::{Card, Fault, State};

use super::link::{Link, Peer, SOCKET, pipe_directory};

pub(crate) fn server(arguments: &[&str]) -> Result<ExitCode> {
    if let ["-h" | "--help"] = arguments {
        println!("MPS Server for Linux/Unix.\nThis is a stand-in from gpudra-sim.");
        return Ok(ExitCode::SUCCESS);
    }
    let pipes = pipe_directory();
    // With no daemon the real one says nothing, and ends well.
    let Ok(mut daemon) = Link::greet(&pipes) else { return Ok(ExitCode::SUCCESS) };

    log("Initializing server process");
    if let Err(error) = open_gpu(&State::load(&crate::machine::root()?)?) {
        log(&format!("Driver initialization failed with: {error}"));
        log(&format!("Failed to start : {error}"));
        daemon.introduce(Peer::FailedServer)?;
        return Ok(ExitCode::FAILURE);
    }
    daemon.introduce(Peer::ReadyServer)?;

    if daemon.wait_for_shutdown().is_err() {
        // Nothing says that the real one ends with its daemon. This one stays until its machine is deleted.
        while pipes.join(SOCKET).exists() {
            thread::sleep(Duration::from_millis(200));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Fails with the text that `cuGetErrorString` has for the error.
fn open_gpu(state: &State) -> Result<(), &'static str> {
    let wanted = env::var("CUDA_VISIBLE_DEVICES").ok();
    let is_visible = |card: &&Card| {
        let mut uuids: Vec<_> = card.instances.iter().map(|&instance| card.uuid(Some(instance))).collect();
        if !card.mig_enabled {
            uuids.push(card.uuid(None));
        }
        let is_usable = card.spec.nvidia.is_some() && card.is_on_bus() && !card.has(Fault::Lost);
        is_usable && wanted.as_ref().is_none_or(|wanted| uuids.contains(wanted))
    };
    let card = state.cards.iter().find(is_visible).ok_or("no CUDA-capable device is detected")?;
    if card.has(Fault::FabricDown) {
        return Err("system not yet initialized");
    }
    if card.exclusive && card.has(Fault::Busy) {
        return Err("CUDA-capable device(s) is/are busy or unavailable");
    }
    Ok(())
}

fn log(text: &str) {
    super::log::line("Other", text);
}
