//! The CPU time that the simulator takes to load and change a machine.
//!
//! That work grows with the number of cards, and the simulated NVML does it inside gpudra's worker. With this log a
//! benchmark can tell it apart from gpudra's own.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::time::ClockId;

use crate::STATE_DIR;

/// A file with one line of nanoseconds for each load and each change, by any process.
pub struct CpuLog {
    file: PathBuf,
}

impl CpuLog {
    /// Makes the machine at `root` keep the log from now on.
    pub fn start(root: &Path) -> io::Result<Self> {
        let file = file_in(root);
        fs::write(&file, "")?;
        Ok(Self { file })
    }

    pub fn total(&self) -> io::Result<Duration> {
        let mut total = Duration::ZERO;
        for line in fs::read_to_string(&self.file)?.lines() {
            total += Duration::from_nanos(line.parse().map_err(io::Error::other)?);
        }
        Ok(total)
    }
}

/// Does `work`, and logs its CPU time if the machine keeps a log.
pub(crate) fn logged<T>(root: &Path, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let Ok(mut log) = File::options().append(true).open(file_in(root)) else { return work() };
    let before = thread_cpu()?;
    let outcome = work();
    let taken = thread_cpu()? - before;
    log.write_all(format!("{}\n", taken.as_nanos()).as_bytes())?;
    outcome
}

fn thread_cpu() -> nix::Result<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

fn file_in(root: &Path) -> PathBuf {
    root.join(STATE_DIR).join("cpu-time")
}
