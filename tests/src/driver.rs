//! `gpudra run` beside a real API server, with the test playing scheduler and kubelet.

mod grpc;
mod kubelet;
mod observe;
mod process;
mod scheduler;

pub use self::{kubelet::Edits, process::Driver, scheduler::Workload};

pub type Claim = gpudra_proto::dra::Claim;
