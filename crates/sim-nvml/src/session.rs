//! From the first init to the last shutdown: which GPUs the library lists.

use std::{sync::Mutex, thread, time::Duration};

use gpudra_model::lock;
use gpudra_sim_machine::NvidiaFault;
use nvml_wrapper_sys::bindings::NVML_INIT_FLAG_NO_ATTACH;

use crate::{
    ffi::{Result, UNINITIALIZED},
    machine::Machine,
};

/// From this branch on, a GPU that fails to open is left out. Before it, it is listed and gives no handle.
const OMITS_BAD_GPUS: i32 = 550;

static SESSION: Mutex<Option<Session>> = Mutex::new(None);

struct Session {
    machine: &'static Machine,
    inits: u32,
    listed: Vec<Listed>,
}

#[derive(Clone, Copy)]
pub(crate) struct Listed {
    /// Its place in the machine's `serials`.
    pub(crate) index: usize,
    pub(crate) has_opened: bool,
}

pub(crate) fn init(flags: u32) -> Result {
    let machine = Machine::find()?;
    let listed = if flags & NVML_INIT_FLAG_NO_ATTACH == 0 { open_gpus(machine)? } else { Vec::new() };
    lock(&SESSION).get_or_insert(Session { machine, inits: 0, listed }).inits += 1;
    Ok(())
}

pub(crate) fn shutdown() -> Result {
    let mut session = lock(&SESSION);
    session.as_mut().ok_or(UNINITIALIZED)?.inits -= 1;
    session.take_if(|session| session.inits == 0);
    Ok(())
}

pub(crate) fn machine() -> Result<&'static Machine> {
    Ok(lock(&SESSION).as_ref().ok_or(UNINITIALIZED)?.machine)
}

pub(crate) fn listed() -> Result<Vec<Listed>> {
    Ok(lock(&SESSION).as_ref().ok_or(UNINITIALIZED)?.listed.clone())
}

/// The real library opens every GPU in turn within its init.
fn open_gpus(machine: &Machine) -> Result<Vec<Listed>> {
    let mut listed = Vec::new();
    for (index, &serial) in machine.serials.iter().enumerate() {
        let has = |fault| {
            let simulation = machine.now()?;
            let card = simulation.state.cards.iter().find(|card| card.serial() == serial);
            Result::Ok(card.is_some_and(|card| simulation.kernel.nvidia.card(card.address).faults.contains(&fault)))
        };
        while has(NvidiaFault::SlowStart)? {
            thread::sleep(Duration::from_millis(20));
        }
        let has_opened = !has(NvidiaFault::OpenFails)?;
        if has_opened || machine.branch() < OMITS_BAD_GPUS {
            listed.push(Listed { index, has_opened });
        }
    }
    Ok(listed)
}
