use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::PathBuf,
    sync::{Mutex, OnceLock},
    thread,
    time::Duration,
};

use gpudra_model::{PciAddress, lock};
use serde::Serialize;

use super::{
    inspect::inspect,
    protocol::{
        Change, GpuChange, GpuFacts, Inspect, IsComputing, Locate, Location, Measure, Message, Request, SystemFacts,
    },
};
use crate::nvml::{EventSet, Nvml, NvmlDevice, NvmlError, Result};

struct Server {
    library: PathBuf,
    nvml: OnceLock<Result<Nvml>>,
    events: OnceLock<Option<EventSet<'static>>>,
    /// By token.
    watched: Mutex<HashMap<usize, PciAddress>>,
    histories: Mutex<HashMap<PciAddress, History>>,
    parent: Mutex<UnixStream>,
}

#[derive(Clone, Default)]
struct History {
    last_facts: Option<GpuFacts>,
    changes_begun: u64,
    changes_ended: u64,
}

/// The worker process: answers its parent until the parent goes away.
pub fn serve(library: PathBuf) -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (nvml, events, watched, histories) = Default::default();
    // Never freed: threads that hang in the library cannot be joined.
    let server: &Server = Box::leak(Box::new(Server {
        library,
        nvml,
        events,
        watched,
        histories,
        parent: Mutex::new(socket.try_clone()?),
    }));
    for line in BufReader::new(socket).lines() {
        let (id, request) = serde_json::from_str(&line?)?;
        // A thread each, so that a call which never returns holds up no other.
        thread::Builder::new().spawn(move || server.send(&Message::Reply { id, answer: server.answer(request) }))?;
    }
    Ok(())
}

impl Server {
    fn send(&self, message: &Message) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        lock(&self.parent).write_all(line.as_bytes())
    }

    fn answer(&'static self, request: Request) -> Result<serde_json::Value> {
        let nvml = self.nvml.get_or_init(|| Nvml::load(&self.library)).as_ref().map_err(Clone::clone)?;
        match request {
            Request::Start(_) => json(SystemFacts {
                driver_version: nvml.driver_version().ok(),
                cuda_version: nvml.cuda_version().ok(),
                gpu_count: nvml.gpu_count()?,
            }),
            Request::Locate(Locate { index }) => {
                let (address, device_id) = nvml.gpu_by_index(index)?.pci()?;
                json(Location { address, device_id })
            }
            Request::Inspect(Inspect { gpu: address }) => {
                let gpu = nvml.gpu(address)?;
                self.watch(nvml, gpu, address);
                json(self.inspect(gpu, address)?)
            }
            Request::IsComputing(IsComputing { gpu }) => json(nvml.gpu(gpu)?.is_computing()?),
            Request::Measure(Measure { gpu }) => json(nvml.gpu(gpu)?.usage(gpu)),
            Request::Change(Change { gpu, change }) => json(self.change(nvml.gpu(gpu)?, gpu, change)?),
        }
    }

    fn inspect(&self, gpu: NvmlDevice, address: PciAddress) -> Result<GpuFacts> {
        let before = lock(&self.histories).entry(address).or_default().clone();
        let facts = inspect(gpu, before.last_facts.clone().unwrap_or_default());
        let mut histories = lock(&self.histories);
        let history = histories.entry(address).or_default();
        match before.last_facts {
            // Half a change would look like a sick GPU, or like somebody else's partition.
            Some(last) if history.changes_begun != before.changes_ended => Ok(last),
            _ => facts.inspect(|facts| history.last_facts = Some(facts.clone())),
        }
    }

    fn change(&self, gpu: NvmlDevice, address: PciAddress, change: GpuChange) -> Result<()> {
        lock(&self.histories).entry(address).or_default().changes_begun += 1;
        let outcome = match change {
            GpuChange::Mig(enabled) => gpu.set_mig(enabled),
            GpuChange::Exclusive(exclusive) => gpu.set_exclusive(exclusive),
            GpuChange::Create { profile_id, start } => gpu.create_instance(profile_id, start),
            GpuChange::Destroy { profile_id, start } => gpu.destroy_instance(profile_id, start),
        };
        lock(&self.histories).entry(address).or_default().changes_ended += 1;
        outcome
    }

    /// A GPU without events is still polled.
    fn watch(&'static self, nvml: &'static Nvml, gpu: NvmlDevice, address: PciAddress) {
        let start = || {
            let events = nvml.event_set().ok()?;
            thread::Builder::new().spawn(move || self.forward(events)).ok().map(|_| events)
        };
        if lock(&self.watched).insert(gpu.token(), address).is_none()
            && self.events.get_or_init(start).is_none_or(|events| events.watch(gpu).is_err())
        {
            lock(&self.watched).remove(&gpu.token());
        }
    }

    fn forward(&self, events: EventSet) -> io::Result<()> {
        loop {
            match events.next_xid() {
                Ok((token, xid)) => {
                    let gpu = lock(&self.watched).get(&token).copied();
                    gpu.map_or(Ok(()), |gpu| self.send(&Message::Xid { gpu, xid }))?;
                }
                Err(error) if error == NvmlError::TIMEOUT => {}
                // With a GPU lost, or none registered yet, the wait fails at once.
                Err(_) => thread::sleep(Duration::from_millis(500)),
            }
        }
    }
}

fn json(answer: impl Serialize) -> Result<serde_json::Value> {
    serde_json::to_value(answer).map_err(|_| NvmlError::Nonsense)
}
