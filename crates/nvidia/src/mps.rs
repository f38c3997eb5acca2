//! The Multi-Process Service. Its daemons run in a pod of their own, so that they outlive gpudra's.
//!
//! The two pods share a folder. gpudra writes `<device>/uuid` there for each daemon that it wants, and the supervisor
//! keeps `<device>/running` locked for as long as that daemon serves. The MPS pod is not upgraded with gpudra's, so each
//! side must understand the other's releases.

mod daemon;
mod folders;
mod log;
mod shared_memory;
mod supervisor;

use std::{
    fs::{self, File, TryLockError},
    io,
    path::Path,
    time::Duration,
};

use gpudra_host::{Host, replace_file, sysfs};
use gpudra_model::{Access, Limits, Mount, PciAddress, Problem, Reason};

pub use self::{
    shared_memory::SharedMemorySize,
    supervisor::{Supervisor, supervise},
};
use crate::subprocess::wait_for;

/// Below the host root, and gone after a reboot. The supervisor keeps it locked.
const DAEMONS: &str = "/run/gpudra/mps";
/// The daemons' `/dev/shm`, which their clients must share.
const SHARED_MEMORY: &str = "/run/gpudra/mps-shm";
const CLIENT_PIPES: &str = "/tmp/nvidia-mps";
/// The kubelet gives a prepare 45 s.
const TIME_LIMIT: Duration = Duration::from_secs(30);

// The files in a device's folder.
const UUID: &str = "uuid";
const MULTI_USER: &str = "multi-user";
const PIPES: &str = "pipe";
/// It is made once a daemon has served, and is locked while one does.
const RUNNING: &str = "running";
/// It is locked from before a daemon starts until its last process has ended.
const BUSY: &str = "busy";
/// Why the latest daemon did not start. Removing it asks for another try.
const ERROR: &str = "error";

pub(crate) fn client_access(host: &Host, unit: &str, limits: &Limits) -> Access {
    let memory = limits.memory.map(|bytes| format!("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={}M", bytes >> 20));
    let threads = limits.compute_percent.map(|percent| format!("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={percent}"));
    let mount = |target: &str, source: &str| Mount { container_path: target.into(), host_path: host.on_node(source) };
    Access {
        nodes: Vec::new(),
        env: [format!("CUDA_MPS_PIPE_DIRECTORY={CLIENT_PIPES}")].into_iter().chain(memory).chain(threads).collect(),
        shared_dirs: vec![mount(CLIENT_PIPES, &format!("{DAEMONS}/{unit}/{PIPES}")), mount("/dev/shm", SHARED_MEMORY)],
    }
}

pub(crate) fn start(host: &Host, unit: &str, uuid: &str, multi_user: bool) -> Result<(), Problem> {
    let dir = host.local(DAEMONS).join(unit);
    if !is_locked(&host.local(DAEMONS)) {
        return Err(unavailable("no MPS supervisor runs on this node".into()));
    }
    let ask = || {
        fs::create_dir_all(dir.join(PIPES))?;
        let _ = fs::remove_file(dir.join(ERROR));
        replace_file(&dir.join(MULTI_USER), multi_user.to_string().as_bytes(), 0o644)?;
        replace_file(&dir.join(UUID), uuid.as_bytes(), 0o644)
    };
    ask().map_err(|error| unavailable(format!("cannot write in {}: {error}", dir.display())))?;

    let outcome = || if is_running(host, unit) { Some(Ok(())) } else { sysfs::text(dir.join(ERROR)).map(Err) };
    let too_slow = || Err(format!("its server is not ready after {} s", TIME_LIMIT.as_secs()));
    let outcome = wait_for(TIME_LIMIT, outcome).unwrap_or_else(too_slow);
    outcome.map_err(|why| unavailable(format!("the MPS daemon for {unit} did not start: {why}")))
}

pub(crate) fn stop(host: &Host, unit: &str) -> Result<(), Problem> {
    let dir = host.local(DAEMONS).join(unit);
    let _ = fs::remove_file(dir.join(UUID));
    wait_for(TIME_LIMIT, || (!is_running(host, unit) && !is_locked(&dir.join(BUSY))).then_some(()))
        .ok_or_else(|| unavailable(format!("the MPS daemon for {unit} does not stop")))?;
    match fs::remove_dir_all(&dir) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(unavailable(format!("cannot remove {}: {error}", dir.display())))
        }
        _ => Ok(()),
    }
}

/// Ends the daemons of a GPU and of all its partitions.
pub(crate) fn stop_all(host: &Host, gpu: PciAddress) -> Result<(), Problem> {
    let units = sysfs::names(host.local(DAEMONS));
    units.iter().filter(|unit| PciAddress::from_device_name(unit) == Some(gpu)).try_for_each(|unit| stop(host, unit))
}

pub(crate) fn is_running(host: &Host, unit: &str) -> bool {
    is_locked(&host.local(DAEMONS).join(unit).join(RUNNING))
}

/// A lock ends with its process, so unlike a marker file it cannot go stale.
fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn unavailable(cause: String) -> Problem {
    Problem::new(Reason::MpsUnavailable, cause)
}
