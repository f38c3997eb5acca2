//! `gpudra run` on a cluster with device taints and partitionable devices.

mod amd_modes;
mod on_demand;
mod shares;
mod taints;
