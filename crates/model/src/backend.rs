use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use crate::{
    Commitment, Device, Gpu, Inventory, Limits, Obstacles, PciAddress, PciFunction, Problem, Reading, Step, Usage,
    Vendor,
};

/// One vendor's GPUs on one machine.
pub trait Backend: Send + Sync {
    /// Looks afresh at the GPUs that are `wanted`, and leaves the others untouched. It may block for a while, and it
    /// cannot fail: what went wrong is part of the answer. With none wanted, nothing of the driver stays open.
    fn survey(&self, wanted: &dyn Fn(&PciFunction) -> bool) -> Survey;

    /// What a container needs to use `device` within `limits`. It never calls into the GPU, so it cannot hang.
    fn access(&self, device: &Device, limits: &Limits) -> Result<Access, Problem>;

    /// Changes the hardware. Doing a step twice is the same as doing it once.
    fn perform(&self, gpu: &Gpu, step: &Step) -> Result<(), Problem>;

    /// False if a step that was performed is known to have come undone. It cannot hang.
    fn still_holds(&self, _: &Gpu, _: &Step) -> bool {
        true
    }

    /// Ends the processes that were started for a GPU's claims. It needs no answer from the GPU or its driver.
    fn stop_helpers(&self, _: PciAddress) -> Result<(), Problem> {
        Ok(())
    }

    /// Asks the GPUs what they are doing. It may block for a while.
    fn usage(&self, _: &[&Gpu]) -> Vec<Usage> {
        Vec::new()
    }
}

/// A node's GPUs, as the part that hands them out sees them.
pub trait Hardware: Send + Sync {
    fn backend(&self, vendor: Vendor) -> &dyn Backend;

    fn inventory(&self) -> Arc<Inventory>;

    /// Returns once the inventory shows the vendor's GPUs as they are now.
    fn resurvey(&self, vendor: Vendor);

    /// Tells the inventory what the checkpoint says: the state of each GPU, and which are held by claims.
    fn commit(&self, commitments: &BTreeMap<PciAddress, Commitment>, held: BTreeSet<PciAddress>);

    /// Tells the inventory what keeps GPUs from being offered. Nothing is published before the first word of it.
    fn obstruct(&self, _: Obstacles, _is_complete: bool) {}

    fn boot_id(&self) -> &str;
}

/// What one backend found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// Every GPU on the bus, also those that are unusable, unwanted or kept for virtual machines.
    pub present: Vec<PciFunction>,
    pub gpus: Vec<Gpu>,
    pub readings: Vec<(PciAddress, Reading)>,
    /// The host's files that a container needs for any of these GPUs.
    pub driver_files: Arc<[Mount]>,
    /// `ModeSwitchBlocked` and `LayoutImpossible` say what a GPU's driver will not do to its layout. The inventory
    /// passes them on only where the policy asks for that.
    pub problems: Vec<Problem>,
}

/// Something that happened to a GPU, and that no later survey would show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Xid(u32),
    Wedged,
    /// Its kernel driver has taken it afresh, or has reset it with success.
    Bound,
}

pub type SignalSink = Arc<dyn Fn(PciAddress, Signal) + Send + Sync>;

/// What a container gets for one device, beside its vendor's driver files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub nodes: Vec<DeviceNode>,
    pub env: Vec<String>,
    /// Unlike driver files, these are writable.
    pub shared_dirs: Vec<Mount>,
}

/// A character device for a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceNode {
    pub container_path: PathBuf,
    pub host_path: PathBuf,
    pub major: u32,
    pub minor: u32,
}

/// A path of the host that a container sees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub container_path: PathBuf,
    pub host_path: PathBuf,
}
