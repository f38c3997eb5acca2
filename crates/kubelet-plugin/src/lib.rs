//! The kubelet's side of gpudra: registration, preparing and unpreparing claims, the checkpoint and CDI specs.

mod allocation;
mod cdi;
mod checkpoint;
mod claim;
mod collector;
mod disk;
mod error;
mod handover;
mod health;
mod hook;
mod ledger;
mod listener;
mod metrics;
mod plugin;
mod pod_resources;
mod reconfigure;
mod registration;
mod service;
mod socket;

pub use cdi::example_spec;
pub use ledger::read_only::{Stored, stored};
pub use plugin::{Plugin, Settings, Wiring, state_dir};
pub use pod_resources::{Holder, holders};
