//! The outdated items of release 0.1, as a thin layer over those that have replaced them.

use std::{convert::Infallible, io, path::Path, sync::atomic::AtomicBool};

use gpudra_host::Host;

use crate::{cuda, mps::Supervisor};

/// Makes a context on the first visible GPU, and copies a pattern there and back.
#[deprecated(note = "use `run_kernel`, which also checks the driver's compiler")]
pub fn copy_memory(libcuda: &Path) -> Result<(), String> {
    cuda::copy_pattern(libcuda).map_err(|error| error.to_string())
}

/// Runs a supervisor that is never stopped.
#[deprecated(note = "use `MpsSupervisor`, which can be stopped")]
pub fn supervise_mps(host: &Host, driver_root: Option<&Path>) -> io::Result<Infallible> {
    loop {
        Supervisor::new(host, driver_root).run(&AtomicBool::new(false))?;
    }
}
