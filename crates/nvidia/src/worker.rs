//! NVML in a process of its own. Its calls cannot be cancelled, it cannot be reloaded in place after a driver
//! upgrade, and its open handles pin the kernel module. Killing a process solves all three.
//!
//! The two sides exchange lines of JSON over a socket, which is the worker's standard input.

mod client;
mod hiding;
mod inspect;
mod protocol;
mod server;

pub(crate) use client::Worker;
pub(crate) use protocol::{
    Briefing, Change, GpuChange, GpuFacts, HealthFacts, Inspect, IsComputing, Locate, Measure, MigFacts, NvlinkEnd,
    Start, SystemFacts,
};
pub use server::serve;

/// The subcommand by which the running program must reach [`serve`], with the library's path after it.
pub const WORKER_COMMAND: &str = "nvml-worker";
