use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, Stdio},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use gpudra_model::{PciAddress, Signal, SignalSink, lock};

use super::{
    WORKER_COMMAND,
    protocol::{Briefing, Message, Question, Request},
};
use crate::nvml::{NvmlError, Result};

/// How long a batch of calls may go without any answer. It starts again with each one, because the driver
/// answers for one GPU at a time.
const PATIENCE: Duration = Duration::from_secs(10);
/// For a call that hung last time, so that one sick GPU does not slow every survey.
const SHORT_PATIENCE: Duration = Duration::from_millis(500);
/// Each abandoned call keeps a thread of the worker.
const MAX_ABANDONED: usize = 64;

/// Workers that were killed and have not ended. While several are stuck in the kernel, one more would only join them.
static UNDEAD: AtomicUsize = AtomicUsize::new(0);
const MAX_UNDEAD: usize = 4;

/// A running worker process. Dropping it kills the process.
pub(crate) struct Worker {
    child: Option<Child>,
    requests: Mutex<UnixStream>,
    exchange: Arc<(Mutex<Exchange>, Condvar)>,
}

#[derive(Default)]
struct Exchange {
    is_loaded: bool,
    next_id: u64,
    /// The calls that somebody waits for, with their answers once these have come.
    open: HashMap<u64, Option<Result<serde_json::Value>>>,
    hung: Vec<Request>,
    /// Changes that nobody waits for any more, and that may yet take effect.
    overdue: HashMap<u64, PciAddress>,
    abandoned: usize,
    ended: bool,
}

impl Worker {
    pub(crate) fn spawn(library: &Path, briefing: &Briefing, signals: SignalSink) -> io::Result<Self> {
        if UNDEAD.load(Relaxed) >= MAX_UNDEAD {
            return Err(io::Error::other("earlier ones are stuck in the kernel driver"));
        }
        let (ours, theirs) = UnixStream::pair()?;
        let child = Command::new("/proc/self/exe")
            .arg0("gpudra")
            .arg(WORKER_COMMAND)
            .arg(library)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        let worker = Self { child: Some(child), requests: Mutex::new(ours.try_clone()?), exchange: Arc::default() };
        let exchange = Arc::clone(&worker.exchange);
        thread::Builder::new().name("nvml-replies".into()).spawn(move || receive(ours, &exchange, &signals))?;
        let line = serde_json::to_string(briefing)? + "\n";
        lock(&worker.requests).write_all(line.as_bytes())?;
        Ok(worker)
    }

    /// False if NVML's init is still under way after `patience`. It goes on all the same.
    pub(crate) fn wait_for_init(&self, patience: Duration) -> bool {
        let is_starting = |exchange: &mut Exchange| !exchange.is_loaded && !exchange.ended;
        let waited = self.exchange.1.wait_timeout_while(lock(&self.exchange.0), patience, is_starting);
        !is_starting(&mut waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    /// Whether its init, or a call that was given up on, may still be inside the driver.
    pub(crate) fn is_stuck(&self) -> bool {
        let exchange = lock(&self.exchange.0);
        !exchange.ended && (!exchange.is_loaded || !exchange.hung.is_empty())
    }

    pub(crate) fn has_ended(&self) -> bool {
        lock(&self.exchange.0).ended
    }

    /// Whether a fresh process would serve better.
    pub(crate) fn is_spent(&self) -> bool {
        let exchange = lock(&self.exchange.0);
        exchange.ended || exchange.abandoned > MAX_ABANDONED
    }

    pub(crate) fn is_still_changing(&self, gpu: PciAddress) -> bool {
        lock(&self.exchange.0).overdue.values().any(|&other| other == gpu)
    }

    /// Has it replaced as soon as a successor is ready. It goes on answering until then.
    pub(crate) fn retire(&self) {
        lock(&self.exchange.0).abandoned += MAX_ABANDONED + 1;
    }

    pub(crate) fn ask<Q: Question>(&self, question: Q) -> Result<Q::Answer> {
        self.ask_all([question]).pop().unwrap_or(Err(NvmlError::Nonsense))
    }

    /// Asks all at once, and gives the answers in the same order.
    pub(crate) fn ask_all<Q: Question>(&self, questions: impl IntoIterator<Item = Q>) -> Vec<Result<Q::Answer>> {
        let calls: Vec<_> = questions.into_iter().map(|question| self.send(question.into())).collect();
        let mut exchange = self.wait(&calls);
        let answer = |(id, request)| {
            let answer = exchange.open.remove(&id).flatten();
            exchange.hung.retain(|hung| *hung != request);
            match answer {
                Some(answer) => serde_json::from_value(answer?).map_err(|_| NvmlError::Nonsense),
                None if exchange.ended => Err(NvmlError::Worker("it ended in the middle of a call".into())),
                None => {
                    if let Request::Change(change) = &request {
                        exchange.overdue.insert(id, change.gpu);
                    }
                    exchange.hung.push(request);
                    exchange.abandoned += 1;
                    Err(NvmlError::Hung(PATIENCE.as_secs()))
                }
            }
        };
        calls.into_iter().map(answer).collect()
    }

    fn send(&self, request: Request) -> (u64, Request) {
        let id = {
            let mut exchange = lock(&self.exchange.0);
            exchange.next_id += 1;
            let id = exchange.next_id;
            exchange.open.insert(id, None);
            id
        };
        let line = serde_json::json!([id, request]).to_string() + "\n";
        if lock(&self.requests).write_all(line.as_bytes()).is_err() {
            lock(&self.exchange.0).ended = true;
        }
        (id, request)
    }

    fn wait(&self, calls: &[(u64, Request)]) -> MutexGuard<'_, Exchange> {
        let (mut exchange, mut last_progress, mut last_waiting) = (lock(&self.exchange.0), Instant::now(), calls.len());
        loop {
            let waiting: Vec<_> = calls.iter().filter(|(id, _)| matches!(exchange.open.get(id), Some(None))).collect();
            if waiting.len() < last_waiting {
                (last_progress, last_waiting) = (Instant::now(), waiting.len());
            }
            let all_hung_before = waiting.iter().all(|(_, request)| exchange.hung.contains(request));
            let patience = if all_hung_before { SHORT_PATIENCE } else { PATIENCE };
            match patience.checked_sub(last_progress.elapsed()) {
                Some(left) if !waiting.is_empty() && !exchange.ended => {
                    exchange = self.exchange.1.wait_timeout(exchange, left).unwrap_or_else(PoisonError::into_inner).0;
                }
                _ => return exchange,
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            // A process that is stuck inside the kernel may never end, so it is reaped on the side.
            let _ = thread::Builder::new().spawn(move || {
                UNDEAD.fetch_add(1, Relaxed);
                let _ = child.wait();
                UNDEAD.fetch_sub(1, Relaxed);
            });
        }
    }
}

fn receive(socket: UnixStream, (exchange, changed): &(Mutex<Exchange>, Condvar), signals: &SignalSink) {
    for message in BufReader::new(socket).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
        match message {
            Message::Loaded => {
                lock(exchange).is_loaded = true;
                changed.notify_all();
            }
            Message::Reply { id, answer } => {
                let mut exchange = lock(exchange);
                exchange.overdue.remove(&id);
                exchange.open.entry(id).and_modify(|slot| *slot = Some(answer));
                changed.notify_all();
            }
            Message::Xid { gpu, xid } => signals(gpu, Signal::Xid(xid)),
        }
    }
    lock(exchange).ended = true;
    changed.notify_all();
}
