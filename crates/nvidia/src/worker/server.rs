use std::{
    collections::{HashMap, HashSet},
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
    hiding::hide,
    inspect::inspect,
    protocol::{
        Briefing, Change, GpuChange, GpuFacts, Inspect, IsComputing, Locate, Location, Measure, Message, Request,
        SystemFacts,
    },
};
use crate::nvml::{Nvml, NvmlDevice, NvmlError, Result, XidWatch};

struct Server {
    nvml: OnceLock<Result<Nvml>>,
    watched: Mutex<HashSet<PciAddress>>,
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
    let parent = Mutex::new(socket.try_clone()?);
    let mut lines = BufReader::new(socket).lines();
    let Some(briefing) = lines.next() else { return Ok(()) };
    let Briefing { hidden_nodes, known } = serde_json::from_str(&briefing?)?;
    match hide(&hidden_nodes) {
        // Only root can hide a GPU. Anybody else is running a command that ends in a moment.
        Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
            eprintln!("gpudra: NVML will keep {hidden_nodes:?} open, because they cannot be hidden from it: {error}");
        }
        _ => {}
    }

    let history = |(gpu, facts)| (gpu, History { last_facts: Some(facts), ..History::default() });
    let histories = Mutex::new(known.into_iter().map(history).collect());
    // It is never freed, because threads that hang in the library cannot be joined.
    let server: &Server =
        Box::leak(Box::new(Server { nvml: OnceLock::new(), watched: Mutex::default(), histories, parent }));
    // This thread goes on reading meanwhile, so that the process ends with its parent however long the init takes.
    thread::Builder::new().spawn(move || {
        server.nvml.get_or_init(|| Nvml::load(&library));
        server.send(&Message::Loaded)
    })?;
    for line in lines {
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
        let nvml = self.nvml.wait().as_ref().map_err(Clone::clone)?;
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
                self.watch(&gpu, address);
                json(self.inspect(&gpu, address)?)
            }
            Request::IsComputing(IsComputing { gpu }) => json(nvml.gpu(gpu)?.is_computing()?),
            Request::Measure(Measure { gpu }) => json(nvml.gpu(gpu)?.usage(gpu)),
            Request::Change(Change { gpu, change }) => json(self.change(nvml.gpu(gpu)?, gpu, change)?),
        }
    }

    fn inspect(&self, gpu: &NvmlDevice, address: PciAddress) -> Result<GpuFacts> {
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

    fn change(&self, mut gpu: NvmlDevice, address: PciAddress, change: GpuChange) -> Result<()> {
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

    /// If the watch cannot be started, the GPU is still polled, and the next inspection tries again.
    fn watch(&'static self, gpu: &NvmlDevice<'static>, address: PciAddress) {
        if !lock(&self.watched).insert(address) {
            return;
        }
        let forward = |watch| thread::Builder::new().spawn(move || self.forward(&watch, address));
        if !gpu.watch_xids().is_ok_and(|watch| forward(watch).is_ok()) {
            lock(&self.watched).remove(&address);
        }
    }

    fn forward(&self, watch: &XidWatch, gpu: PciAddress) -> io::Result<()> {
        loop {
            match watch.next_xid() {
                Ok(xid) => self.send(&Message::Xid { gpu, xid })?,
                Err(error) if error == NvmlError::TIMEOUT => {}
                // The wait for a lost GPU fails at once.
                Err(_) => thread::sleep(Duration::from_millis(500)),
            }
        }
    }
}

fn json(answer: impl Serialize) -> Result<serde_json::Value> {
    serde_json::to_value(answer).map_err(|_| NvmlError::Nonsense)
}
