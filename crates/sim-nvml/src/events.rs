//! XID events.

use std::{
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use gpudra_model::lock;
use gpudra_sim_machine::State;
use nvml_wrapper_sys::bindings::{self as sys, nvmlEventData_t};

use crate::{
    ffi::{INVALID_ARGUMENT, NOT_SUPPORTED, Out, Result, TIMEOUT},
    machine::log_call,
    session,
    target::Handle,
};

const POLL_PERIOD: Duration = Duration::from_millis(100);

/// A set's handle is its index plus one.
static EVENT_SETS: Mutex<Vec<Vec<Registration>>> = Mutex::new(Vec::new());

struct Registration {
    card: Handle,
    /// How many of the machine's XIDs have been looked through for this card.
    seen: usize,
}

nvml! {
    fn nvmlEventSetCreate([set: Out<usize>]) {
        session::machine()?;
        let mut sets = lock(&EVENT_SETS);
        sets.push(Vec::new());
        set.set(sets.len())
    }

    fn nvmlEventSetFree([set: usize]) { with_set(set, Vec::clear) }

    fn nvmlDeviceRegisterEvents(device => target, [kinds: u64, set: usize]) {
        // nvml.h: ECC events are only for GPUs with ECC.
        if kinds & !u64::from(sys::nvmlEventTypeXidCriticalError) != 0 && !target.gpu.ecc {
            return Err(NOT_SUPPORTED);
        }
        with_set(set, |cards| {
            if cards.iter().all(|registered| registered.card != device) {
                cards.push(Registration { card: device, seen: target.simulation.state.xids.len() });
            }
        })
    }

    fn nvmlEventSetWait_v2([set: usize, event: Out<nvmlEventData_t>, timeout_ms: u32]) {
        log_call(&format!("nvmlEventSetWait_v2 {timeout_ms}"));
        let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
        // A wait does not notice the cards that are registered after it has begun.
        let watched = with_set(set, |cards| cards.len())?;
        loop {
            let simulation = session::machine()?.now()?;
            let next = |cards: &mut Vec<Registration>| {
                cards.iter_mut().take(watched).find_map(|registered| registered.next_event(&simulation.state))
            };
            if let Some(next) = with_set(set, next)? {
                return event.set(next);
            }
            thread::sleep(deadline.checked_duration_since(Instant::now()).ok_or(TIMEOUT)?.min(POLL_PERIOD));
        }
    }
}

fn with_set<T>(set: usize, action: impl FnOnce(&mut Vec<Registration>) -> T) -> Result<T> {
    lock(&EVENT_SETS).get_mut(set.wrapping_sub(1)).map(action).ok_or(INVALID_ARGUMENT)
}

impl Registration {
    fn next_event(&mut self, state: &State) -> Option<nvmlEventData_t> {
        let address = state.cards.iter().find(|card| Ok(card.serial()) == self.card.serial())?.address;
        while let Some(&(source, xid)) = state.xids.get(self.seen) {
            self.seen += 1;
            if source == address {
                return Some(nvmlEventData_t {
                    device: self.card.0 as _,
                    eventType: sys::nvmlEventTypeXidCriticalError.into(),
                    eventData: xid.into(),
                    gpuInstanceId: u32::MAX,
                    computeInstanceId: u32::MAX,
                });
            }
        }
        None
    }
}
