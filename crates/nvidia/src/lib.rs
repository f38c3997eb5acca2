//! The backend for NVIDIA GPUs. NVML is loaded from the host's driver, in a worker process that can be killed.

mod aside;
mod backend;
mod compute;
mod cuda;
mod cuts;
mod describe;
mod driver_files;
mod elf;
mod installation;
mod modules;
mod mps;
mod nodes;
mod nvml;
mod serving;
mod session;
mod steps;
mod subprocess;
mod survey;
mod unsupported;
mod worker;

pub use backend::Nvidia;
pub use compute::{COMPUTE_COMMAND, ComputeCheck};
pub use cuda::{copy_memory, run_kernel};

pub use mps::{SharedMemorySize as MpsSharedMemorySize, Supervisor as MpsSupervisor, supervise as supervise_mps};
pub use nvml::{SYMBOLS, Symbol};
pub use worker::{WORKER_COMMAND, serve as serve_worker};
