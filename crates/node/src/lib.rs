//! Runs the owners of one node's GPUs: it brings them surveys, signals and the policy, and passes on what they decide.
//!
//! This crate is internal to gpudra. Its items may change in any release.

mod backends;
mod health_file;
mod leader;
mod look;
mod node;
mod policy_file;
mod status;
mod threads;
mod usage;

pub use backends::Backends;
pub use health_file::{HealthFile, HealthStore};
pub use leader::take_the_lead;
pub use look::survey_once;
pub use node::{Node, Survey};
pub use policy_file::{PolicyFileError, load_policy};
pub use status::Status;
pub use threads::{follow_cluster, start_threads};
pub use usage::{Meter, Readings};
