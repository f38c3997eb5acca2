//! `nvidia-modprobe`, after `main` in nvidia-modprobe.c of NVIDIA's sources. Like it, it fails without a word.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use gpudra_sim_machine::{Modules, OptionalModule, Simulation};

#[derive(Default)]
struct Request {
    unified_memory: bool,
    modeset: bool,
    minors: Vec<u32>,
}

pub(crate) fn main(arguments: &[&str]) -> Result<ExitCode> {
    let request =
        parse(arguments).context("Invalid commandline, please run `nvidia-modprobe --help` for usage information.")?;
    let has_worked =
        Simulation::change(&crate::machine::root()?, |machine| perform(&request, &mut machine.kernel.modules))?;
    Ok(if has_worked { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn parse(arguments: &[&str]) -> Result<Request> {
    let mut request = Request::default();
    let mut arguments = arguments.iter().copied();
    while let Some(argument) = arguments.next() {
        let (flag, value) = argument.split_once('=').map_or((argument, None), |(flag, value)| (flag, Some(value)));
        match flag {
            "-u" | "--unified-memory" => request.unified_memory = true,
            "-m" | "--modeset" => request.modeset = true,
            "-c" | "--create-nvidia-device-file" => {
                request.minors.push(value.or_else(|| arguments.next()).context("-c needs a minor number")?.parse()?);
            }
            _ => bail!("unrecognized option: {argument:?}"),
        }
    }
    Ok(request)
}

/// It stops at the first thing that fails. With `-u`, the minors are those of nvidia-uvm.
fn perform(request: &Request, modules: &mut Modules) -> bool {
    // The parameters of the `nvidia` module do not apply to the nodes of nvidia-uvm.
    let may_make_nodes = modules.all_params()["ModifyDeviceFiles"] == 1;
    if request.unified_memory {
        if !load(modules, OptionalModule::NvidiaUvm) {
            return false;
        }
        if request.minors.contains(&0) {
            modules.nodes_made.extend(["nvidia-uvm".into(), "nvidia-uvm-tools".into()]);
        }
    } else if may_make_nodes {
        for minor in &request.minors {
            modules.nodes_made.insert(if *minor == 255 { "nvidiactl".into() } else { format!("nvidia{minor}") });
        }
    }
    if request.modeset {
        if !load(modules, OptionalModule::NvidiaModeset) {
            return false;
        }
        if may_make_nodes {
            modules.nodes_made.insert("nvidia-modeset".into());
        }
    }
    true
}

fn load(modules: &mut Modules, module: OptionalModule) -> bool {
    modules.not_loaded.remove(&module);
    modules.is_loaded(module)
}
