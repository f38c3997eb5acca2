//! Finds the machine that this library lies in, and reads its state.

use std::{
    ffi::{CStr, OsStr},
    fs::{self, File},
    io::Write,
    mem,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
    thread,
};

use gpudra_model::lock;
use gpudra_sim_machine::{Card, Fault, STATE_DIR, Simulation, State};

use crate::ffi::{DRIVER_NOT_LOADED, Result, UNKNOWN, VERSION_MISMATCH};

/// Where this file exists in the simulator's folder, each call adds a line to it.
const CALL_LOG: &str = "nvml-calls";

static MACHINE: OnceLock<Machine> = OnceLock::new();

pub(crate) struct Machine {
    root: PathBuf,
    pub(crate) version: String,
    /// The cards that had the driver when the library was first initialised. Like the real one, it never looks again.
    pub(crate) serials: Vec<u64>,
    call_log: Option<File>,
}

impl Machine {
    pub(crate) fn find() -> Result<&'static Self> {
        if let Some(machine) = MACHINE.get() {
            return Ok(machine);
        }
        let file = own_file().ok_or(DRIVER_NOT_LOADED)?;
        let root = State::root_above(&file).ok_or(DRIVER_NOT_LOADED)?;
        let kernel = fs::read_to_string(root.join("sys/module/nvidia/version")).map_err(|_| DRIVER_NOT_LOADED)?;
        let version = kernel.trim().to_owned();
        let own_version = file.file_name().and_then(|name| name.to_str()?.strip_prefix("libnvidia-ml.so."));
        if own_version.is_some_and(|own| own.contains('.') && own != version) {
            return Err(VERSION_MISMATCH);
        }
        let cards = &read(root)?.state.cards;
        let serials = cards.iter().filter(|card| card.kernel_driver() == Some("nvidia")).map(Card::serial).collect();
        let call_log = File::options().append(true).open(root.join(STATE_DIR).join(CALL_LOG)).ok();
        Ok(MACHINE.get_or_init(|| Self { root: root.to_owned(), version, serials, call_log }))
    }

    /// The driver's branch, such as 550.
    pub(crate) fn branch(&self) -> i32 {
        major_minor(&self.version).0
    }

    pub(crate) fn now(&self) -> Result<Arc<Simulation>> {
        read(&self.root)
    }

    /// Changes the machine for every process on it.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Simulation) -> Result<T>) -> Result<T> {
        Simulation::change(&self.root, change).map_err(|_| UNKNOWN)?
    }
}

pub(crate) fn log_call(call: &str) {
    if let Some(mut log) = MACHINE.get().and_then(|machine| machine.call_log.as_ref()) {
        let _ = log.write_all(format!("{call}\n").as_bytes());
    }
}

fn read(root: &Path) -> Result<Arc<Simulation>> {
    type Stamp = (u64, u64, i64, i64);
    static LAST: Mutex<Option<(Stamp, Arc<Simulation>)>> = Mutex::new(None);
    let stamp = fs::metadata(State::file(root)).map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
    let stamp = stamp.map_err(|_| DRIVER_NOT_LOADED)?;
    let last = lock(&LAST).clone();
    let simulation = match last {
        Some((last_stamp, simulation)) if last_stamp == stamp => simulation,
        _ => Arc::new(Simulation::load(root).map_err(|_| DRIVER_NOT_LOADED)?),
    };
    *lock(&LAST) = Some((stamp, Arc::clone(&simulation)));
    if simulation.state.cards.iter().any(|card| card.has(Fault::HangLibrary)) {
        hang();
    }
    Ok(simulation)
}

/// Healing the card does not end a call that is already stuck.
pub(crate) fn hang() -> ! {
    loop {
        thread::park();
    }
}

fn own_file() -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`. When `dladdr` succeeds it points `dli_fname` at a C string.
    let path = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(own_file as *const _, &raw mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    fs::canonicalize(OsStr::from_bytes(path.to_bytes())).ok()
}

/// `8.0` as `(8, 0)`.
pub(crate) fn major_minor(text: &str) -> (i32, i32) {
    let mut numbers = text.split('.').map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}
