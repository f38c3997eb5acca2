//! The parent's side of a worker: it starts the process, asks it questions with a time limit, and kills it.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, Stdio},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use gpudra_model::{SignalSink, lock};
use serde::Serialize;

use super::{
    calls::{CallId, Calls, Phase, Reply},
    error::CallError,
    protocol::{Briefing, Change, Question, Request, WORKER_COMMAND},
};
use crate::{changes::ChangeUnderWay, subprocess};

/// How long a batch of calls may go without any answer. It starts again with each one, because the driver
/// answers for one GPU at a time.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// For a call that hung last time, so that one sick GPU does not slow every survey.
const SHORT_PATIENCE: Duration = Duration::from_millis(500);
/// A worker is replaced once a change has taken this long. Only its end makes sure that the change comes no further.
const CHANGE_LIMIT: Duration = Duration::from_secs(40);
/// A worker is replaced once this many calls have been given up on, because each keeps one of its threads.
const MAX_ABANDONED: usize = 64;
/// While this many killed workers are stuck in the kernel, one more would only join them.
const MAX_DYING: usize = 4;

/// How many workers have been killed and have not ended yet.
static DYING: AtomicUsize = AtomicUsize::new(0);

/// A running worker process. Dropping it kills the process.
pub(crate) struct Worker {
    child: Option<Child>,
    socket: Mutex<UnixStream>,
    calls: Arc<Calls>,
    is_retired: AtomicBool,
}

impl Worker {
    pub(crate) fn spawn(library: &Path, briefing: &Briefing, signals: SignalSink) -> Result<Self, CallError> {
        if DYING.load(Relaxed) >= MAX_DYING {
            return Err(CallError::TooManyStuck);
        }
        Self::start(library, briefing, signals).map_err(|error| CallError::Spawn(Arc::new(error)))
    }

    fn start(library: &Path, briefing: &Briefing, signals: SignalSink) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let replies = ours.try_clone()?;
        let child = Command::new("/proc/self/exe")
            .arg0("gpudra")
            .arg(WORKER_COMMAND)
            .arg(library)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        let worker = Self {
            child: Some(child),
            socket: Mutex::new(ours),
            calls: Arc::default(),
            is_retired: AtomicBool::new(false),
        };
        let calls = Arc::clone(&worker.calls);
        thread::Builder::new().name("nvml-replies".into()).spawn(move || calls.receive(replies, &signals))?;
        worker.write_line(briefing)?;
        Ok(worker)
    }

    /// False if NVML's init is still under way after `patience`. It goes on all the same.
    pub(crate) fn wait_for_init(&self, patience: Duration) -> bool {
        self.calls.phase_within(patience) != Phase::Starting
    }

    /// Whether NVML's init is over, and the process is still there.
    pub(crate) fn is_serving(&self) -> bool {
        self.calls.phase() == Phase::Serving
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.calls.phase() == Phase::Ended
    }

    /// Whether its init, or a call that was given up on, may still be inside the driver.
    pub(crate) fn is_stuck(&self) -> bool {
        match self.calls.phase() {
            Phase::Starting => true,
            Phase::Serving => self.calls.any_hangs(),
            Phase::Ended => false,
        }
    }

    /// Whether a fresh process would serve better.
    pub(crate) fn needs_replacing(&self) -> bool {
        self.has_ended()
            || self.is_retired.load(Relaxed)
            || self.calls.abandoned() > MAX_ABANDONED
            || self.calls.age_of_oldest_change().is_some_and(|age| age > CHANGE_LIMIT)
    }

    /// Has it replaced as soon as a successor is ready. It goes on answering until then.
    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    /// Has it wait only briefly for this question, which an earlier worker could not answer.
    pub(crate) fn expect_to_hang(&self, question: impl Question) {
        self.calls.note_hang_elsewhere(question.into());
    }

    pub(crate) fn ask<Q: Question>(&self, question: Q) -> Result<Q::Answer, CallError> {
        self.call_one::<Q>(question.into(), None)
    }

    /// Asks all at once, and gives the answers in the same order.
    pub(crate) fn ask_all<Q: Question>(
        &self,
        questions: impl IntoIterator<Item = Q>,
    ) -> Vec<Result<Q::Answer, CallError>> {
        self.call_all::<Q>(questions.into_iter().map(|question| (question.into(), None)))
    }

    /// `under_way` is kept until the worker has answered or has gone, which may be long after this returns.
    pub(crate) fn change(&self, change: Change, under_way: ChangeUnderWay) -> Result<(), CallError> {
        self.call_one::<Change>(change.into(), Some(under_way))
    }

    fn call_one<Q: Question>(&self, request: Request, change: Option<ChangeUnderWay>) -> Result<Q::Answer, CallError> {
        self.call_all::<Q>([(request, change)]).remove(0)
    }

    fn call_all<Q: Question>(
        &self,
        requests: impl IntoIterator<Item = (Request, Option<ChangeUnderWay>)>,
    ) -> Vec<Result<Q::Answer, CallError>> {
        let (sender, receiver) = mpsc::channel();
        let mut ids = Vec::new();
        let mut expected = HashSet::new();
        for (request, change) in requests {
            let is_expected = !self.calls.hung_last_time(&request);
            let id = self.calls.open(request.clone(), sender.clone(), change);
            if self.write_line(&(id, request)).is_err() {
                // The worker has gone, and the caller is told so below.
                self.calls.forget(id);
            }
            ids.push(id);
            if is_expected {
                expected.insert(id);
            }
        }
        drop(sender);

        let (mut replies, end) = collect_replies(&receiver, expected);
        let answer = |id| match (replies.remove(&id), end) {
            (Some(reply), _) => serde_json::from_value(reply?).map_err(|error| CallError::Garbled(Arc::new(error))),
            (None, RecvTimeoutError::Disconnected) => Err(CallError::WorkerEnded),
            (None, RecvTimeoutError::Timeout) => {
                self.calls.give_up_on(id);
                Err(CallError::Hung(PATIENCE))
            }
        };
        ids.into_iter().map(answer).collect()
    }

    fn write_line(&self, message: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        lock(&self.socket).write_all(line.as_bytes())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(child) = self.child.take() {
            subprocess::kill(child, Dying::count());
        }
    }
}

/// Gives the replies that came, and why no more did. Only the `expected` calls are waited for with full patience.
fn collect_replies(
    receiver: &Receiver<(CallId, Reply)>,
    mut expected: HashSet<CallId>,
) -> (HashMap<CallId, Reply>, RecvTimeoutError) {
    let mut replies = HashMap::new();
    loop {
        let patience = if expected.is_empty() { SHORT_PATIENCE } else { PATIENCE };
        match receiver.recv_timeout(patience) {
            Ok((id, reply)) => {
                expected.remove(&id);
                replies.insert(id, reply);
            }
            // Each call has a sender, so the channel also ends once all have been answered.
            Err(end) => return (replies, end),
        }
    }
}

/// Counts as one in [`DYING`] for as long as it lives.
struct Dying;

impl Dying {
    fn count() -> Self {
        DYING.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for Dying {
    fn drop(&mut self) {
        DYING.fetch_sub(1, Relaxed);
    }
}
