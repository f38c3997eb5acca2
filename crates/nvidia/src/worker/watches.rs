//! A thread for each GPU that waits for its XIDs.

use std::{io, thread, time::Duration};

use dashmap::{DashMap, DashSet};
use gpudra_model::PciAddress;

use super::error::WatchError;
use crate::nvml::{NvmlDevice, NvmlError, XidWatch};

const LONG_WAIT: Duration = Duration::from_secs(60);
/// The pause after a wait has failed. The next wait is as short, so that it soon shows whether the watch works again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Watches {
    /// The GPUs whose watch runs, or is being started.
    started: DashSet<PciAddress>,
    failures: DashMap<PciAddress, WatchError>,
}

impl Watches {
    /// Passes the GPU's XIDs to `forward` from now on, unless it is watched already. After a failure, the next call
    /// tries again.
    pub(super) fn ensure(
        &'static self,
        gpu: &NvmlDevice<'static>,
        address: PciAddress,
        forward: impl Fn(u32) -> io::Result<()> + Send + 'static,
    ) {
        if !self.started.insert(address) {
            return;
        }
        let start = || {
            let watch = gpu.watch_xids().map_err(WatchError::Register)?;
            self.failures.remove(&address);
            let thread = thread::Builder::new().spawn(move || self.follow(&watch, address, forward));
            thread.map_err(|error| WatchError::Thread(error.to_string()))
        };
        if let Err(error) = start() {
            self.failures.insert(address, error);
            self.started.remove(&address);
        }
    }

    pub(super) fn failure(&self, gpu: PciAddress) -> Option<WatchError> {
        self.failures.get(&gpu).map(|failure| failure.clone())
    }

    /// It ends only when `forward` fails, which means that the parent has gone.
    fn follow(&self, watch: &XidWatch, gpu: PciAddress, forward: impl Fn(u32) -> io::Result<()>) -> io::Result<()> {
        loop {
            let limit = if self.failures.contains_key(&gpu) { RETRY_PAUSE } else { LONG_WAIT };
            match watch.next_xid(limit) {
                Ok(xid) => forward(xid)?,
                Err(NvmlError::TIMEOUT) => {}
                Err(error) => {
                    self.failures.insert(gpu, WatchError::Wait(error));
                    // The wait for a lost GPU fails at once.
                    thread::sleep(RETRY_PAUSE);
                    continue;
                }
            }
            self.failures.remove(&gpu);
        }
    }
}
