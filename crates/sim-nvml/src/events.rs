//! XID events.

use std::{
    sync::{Condvar, Mutex},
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

/// The count of the machine's XIDs, while a thread polls for it to change.
static POLLED_COUNT: Mutex<Option<usize>> = Mutex::new(None);
static POLL_ENDED: Condvar = Condvar::new();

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
        log_call(&format!("nvmlDeviceRegisterEvents on set {set}"));
        with_set(set, |cards| {
            if cards.iter().all(|registered| registered.card != device) {
                cards.push(Registration { card: device, seen: target.simulation.state.xids.len() });
            }
        })
    }

    fn nvmlEventSetWait_v2([set: usize, event: Out<nvmlEventData_t>, timeout_ms: u32]) {
        // A wait may never return, so it is also logged as it begins.
        log_call(&format!("nvmlEventSetWait_v2 on set {set}"));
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
            let time_left = deadline.checked_duration_since(Instant::now()).ok_or(TIMEOUT)?;
            wait_for_another_xid(simulation.state.xids.len(), time_left);
        }
    }
}

/// Returns when the machine no longer has `count` XIDs, or earlier.
///
/// The real library's waits sleep in the kernel and cost nothing, however many there are. So here one polls for all.
fn wait_for_another_xid(count: usize, limit: Duration) {
    let mut polled = lock(&POLLED_COUNT);
    if let Some(polled_count) = *polled {
        let limit = if polled_count == count { limit } else { limit.min(POLL_PERIOD) };
        drop(POLL_ENDED.wait_timeout(polled, limit));
        return;
    }
    *polled = Some(count);
    drop(polled);

    let start = Instant::now();
    while xid_count() == Ok(count)
        && let Some(time_left) = limit.checked_sub(start.elapsed())
    {
        thread::sleep(time_left.min(POLL_PERIOD));
    }
    *lock(&POLLED_COUNT) = None;
    POLL_ENDED.notify_all();
}

fn xid_count() -> Result<usize> {
    Ok(session::machine()?.now()?.state.xids.len())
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
