//! The calls that a worker has been sent and has not answered. Callers fill the table, and one thread empties it.

use std::{
    io::{BufRead, BufReader},
    os::unix::net::UnixStream,
    sync::{
        Condvar, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::Sender,
    },
    time::Duration,
};

use dashmap::{DashMap, DashSet};
use gpudra_model::{Signal, SignalSink, lock};

use super::{
    error::NvmlRefusal,
    protocol::{Message, Request},
};
use crate::changes::ChangeUnderWay;

pub(super) type CallId = u64;
pub(super) type Reply = Result<serde_json::Value, NvmlRefusal>;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// NVML's init is under way.
    #[default]
    Starting,
    Serving,
    /// The process has gone, and with it every call.
    Ended,
}

#[derive(Default)]
pub(super) struct Calls {
    next_id: AtomicU64,
    open: DashMap<CallId, Call>,
    /// The requests that were given up on, and have not been answered since.
    hung: DashSet<Request>,
    /// The requests that hung in an earlier worker, and that this one has not answered yet.
    hung_elsewhere: DashSet<Request>,
    phase: Mutex<Phase>,
    phase_changed: Condvar,
}

struct Call {
    request: Request,
    /// A change counts as under way for as long as it may take effect, whether or not anybody waits for it. It comes
    /// before `caller`, so that it is dropped before the caller wakes.
    change: Option<ChangeUnderWay>,
    /// `None` once the caller has given up.
    caller: Option<Sender<(CallId, Reply)>>,
}

impl Calls {
    /// The reply goes to `caller`. If the worker ends first, `caller` is dropped.
    pub(super) fn open(
        &self,
        request: Request,
        caller: Sender<(CallId, Reply)>,
        change: Option<ChangeUnderWay>,
    ) -> CallId {
        let id = self.next_id.fetch_add(1, Relaxed);
        self.open.insert(id, Call { request, caller: Some(caller), change });
        // The table is cleared after the phase has changed, so no call can slip in between and stay.
        if self.phase() == Phase::Ended {
            self.forget(id);
        }
        id
    }

    /// For a call that never reached the worker.
    pub(super) fn forget(&self, id: CallId) {
        self.open.remove(&id);
    }

    pub(super) fn give_up_on(&self, id: CallId) {
        if let Some(mut call) = self.open.get_mut(&id) {
            call.caller = None;
            self.hung.insert(call.request.clone());
        }
    }

    pub(super) fn hung_last_time(&self, request: &Request) -> bool {
        self.hung.contains(request) || self.hung_elsewhere.contains(request)
    }

    pub(super) fn note_hang_elsewhere(&self, request: Request) {
        self.hung_elsewhere.insert(request);
    }

    pub(super) fn any_hangs(&self) -> bool {
        !self.hung.is_empty()
    }

    /// How many calls nobody waits for any more. Each keeps a thread of the worker.
    pub(super) fn abandoned(&self) -> usize {
        self.open.iter().filter(|call| call.caller.is_none()).count()
    }

    pub(super) fn age_of_oldest_change(&self) -> Option<Duration> {
        self.open.iter().filter_map(|call| call.change.as_ref().map(ChangeUnderWay::age)).max()
    }

    pub(super) fn phase(&self) -> Phase {
        *lock(&self.phase)
    }

    /// Waits up to `patience` for the phase to be another than [`Phase::Starting`].
    pub(super) fn phase_within(&self, patience: Duration) -> Phase {
        let is_starting = |phase: &mut Phase| *phase == Phase::Starting;
        let waited = self.phase_changed.wait_timeout_while(lock(&self.phase), patience, is_starting);
        let (phase, _) = waited.unwrap_or_else(PoisonError::into_inner);
        *phase
    }

    /// Takes in the worker's messages until it has gone.
    pub(super) fn receive(&self, socket: UnixStream, signals: &SignalSink) {
        // A read fails only when the worker has ended with requests still unread.
        for line in BufReader::new(socket).lines().map_while(Result::ok) {
            match serde_json::from_str(&line) {
                Ok(Message::Loaded) => self.enter(Phase::Serving),
                Ok(Message::Reply { id, answer }) => self.close(id, answer),
                Ok(Message::Xid { gpu, xid }) => signals(gpu, Signal::Xid(xid)),
                Err(error) => {
                    tracing::warn!("the NVML worker is replaced, because its message cannot be read: {error}");
                    break;
                }
            }
        }
        self.enter(Phase::Ended);
        self.open.clear();
    }

    fn close(&self, id: CallId, reply: Reply) {
        let Some((_, call)) = self.open.remove(&id) else { return };
        self.hung.remove(&call.request);
        self.hung_elsewhere.remove(&call.request);
        // The change must be over before its caller wakes, who may begin the next at once.
        drop(call.change);
        if let Some(caller) = call.caller {
            // This fails if the caller is giving up at this very moment.
            let _ = caller.send((id, reply));
        }
    }

    fn enter(&self, phase: Phase) {
        *lock(&self.phase) = phase;
        self.phase_changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use gpudra_model::PciAddress;

    use super::*;
    use crate::{
        changes::ChangeTracker,
        worker::protocol::{Change, GpuChange},
    };

    #[test]
    fn a_change_that_was_given_up_on_is_under_way_until_its_reply_or_the_workers_end() {
        let gpu = PciAddress::default();
        let request = Request::from(Change { gpu, change: GpuChange::Mig(true) });
        let changes = ChangeTracker::default();
        let calls = Calls::default();
        let abandon_a_change = || {
            let id = calls.open(request.clone(), mpsc::channel().0, Some(changes.begin(gpu).unwrap()));
            calls.give_up_on(id);
            assert!(changes.begin(gpu).is_none() && calls.hung_last_time(&request));
            id
        };

        calls.close(abandon_a_change(), Ok(serde_json::Value::Null));
        assert!(changes.begin(gpu).is_some() && !calls.any_hangs());

        abandon_a_change();
        let (ours, workers) = UnixStream::pair().unwrap();
        drop(workers);
        let signals: SignalSink = Arc::new(|_, _| ());
        calls.receive(ours, &signals);
        assert!(changes.begin(gpu).is_some());
    }
}
