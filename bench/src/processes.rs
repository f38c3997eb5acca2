//! What gpudra and its NVML worker take of the machine.

use std::{fs, time::Duration};

use gpudra_tests::Driver;
use nix::{time::ClockId, unistd::Pid};

/// The unit of the times in `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);

fn daemon(driver: &Driver) -> Pid {
    Pid::from_raw(driver.pid().as_raw_nonzero().get())
}

fn children(driver: &Driver) -> Vec<Pid> {
    driver.children().iter().map(|pid| Pid::from_raw(pid.parse().unwrap())).collect()
}

/// A field of `smaps_rollup` in MiB, summed over gpudra and its NVML worker.
pub(crate) fn memory(driver: &Driver, field: &str) -> f64 {
    let mut processes = children(driver);
    processes.push(daemon(driver));
    processes.into_iter().map(|pid| memory_of(pid, field)).sum()
}

/// The same without the worker.
pub(crate) fn own_memory(driver: &Driver, field: &str) -> f64 {
    memory_of(daemon(driver), field)
}

fn memory_of(pid: Pid, field: &str) -> f64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let value = rollup.lines().find_map(|line| line.strip_prefix(&format!("{field}:"))).unwrap();
    value.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// The process's CPU clock counts nanoseconds of user and system time, over all its threads, also those that have ended.
fn cpu_clock(pid: Pid) -> nix::Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
}

/// The CPU time of any process so far.
pub(crate) fn cpu_of(process: rustix::process::Pid) -> Duration {
    cpu_clock(Pid::from_raw(process.as_raw_nonzero().get())).unwrap()
}

/// The CPU time of gpudra so far, without that of its children.
pub(crate) fn own_cpu(driver: &Driver) -> Duration {
    cpu_clock(daemon(driver)).unwrap()
}

/// The CPU time of gpudra's children so far, also of those that have ended.
pub(crate) fn children_cpu(driver: &Driver) -> Duration {
    // A child that ends just now has no clock any more, and is counted with the ended ones.
    let running: Duration = children(driver).into_iter().filter_map(|pid| cpu_clock(pid).ok()).sum();
    running + cpu_of_ended_children(daemon(driver))
}

fn cpu_of_ended_children(parent: Pid) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{parent}/stat")).unwrap();
    // The third field follows the program's name, which may have spaces. `cutime` and `cstime` are fields 16 and 17.
    let (_, from_third_field) = stat.rsplit_once(") ").unwrap();
    let ticks: u32 = from_third_field.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
    TICK * ticks
}
