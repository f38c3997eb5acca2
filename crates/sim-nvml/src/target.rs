//! What a handle stands for.

use std::sync::Arc;

use gpudra_sim_machine::{Card, Fault, Instance, NvidiaCard, NvidiaFault, NvidiaGpu, Simulation};

use crate::{
    ffi::{GPU_IS_LOST, INVALID_ARGUMENT, NOT_SUPPORTED, Result, UNKNOWN},
    machine::{Machine, hang, major_minor},
    session,
};

/// Any of NVML's opaque pointers to hardware: a card's index plus one, and a GPU instance's id or zero.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle(pub(crate) usize);

impl Handle {
    pub(crate) fn of_card(index: usize) -> Self {
        Self(index + 1)
    }

    pub(crate) fn with_instance(self, id: u32) -> Self {
        Self(self.0 & 0xffff | (id as usize) << 16)
    }

    pub(crate) fn serial(self) -> Result<u64> {
        session::machine()?.serials.get((self.0 & 0xffff).wrapping_sub(1)).copied().ok_or(INVALID_ARGUMENT)
    }
}

/// What a call is about.
pub(crate) struct Target {
    pub(crate) machine: &'static Machine,
    pub(crate) simulation: Arc<Simulation>,
    pub(crate) card: Card,
    pub(crate) gpu: NvidiaGpu,
    /// What the kernel driver keeps about the card.
    pub(crate) driver: NvidiaCard,
    pub(crate) instance: Option<Instance>,
}

impl Target {
    pub(crate) fn of(handle: Handle, function: &str) -> Result<Self> {
        let serial = handle.serial()?;
        let machine = session::machine()?;
        let simulation = machine.now()?;
        let card = simulation.state.cards.iter().find(|card| card.serial() == serial).cloned().ok_or(GPU_IS_LOST)?;
        if card.has(Fault::Hang) {
            hang();
        }
        // nvml.h lists GPU_IS_LOST for every query of a GPU that has fallen off the bus.
        if card.has(Fault::Lost) || card.kernel_driver() != Some("nvidia") {
            return Err(GPU_IS_LOST);
        }
        let gpu = card.spec.nvidia.clone().ok_or(GPU_IS_LOST)?;
        if gpu.unsupported.iter().any(|name| name == function) {
            return Err(NOT_SUPPORTED);
        }
        if card.failing.iter().any(|name| name == function) {
            return Err(UNKNOWN);
        }
        let instance = match (handle.0 >> 16) as u32 {
            0 => None,
            id => Some(*card.instances.iter().find(|instance| instance.id == id).ok_or(INVALID_ARGUMENT)?),
        };
        let driver = simulation.kernel.nvidia.card(card.address);
        Ok(Self { machine, simulation, card, gpu, driver, instance })
    }

    pub(crate) fn capability(&self) -> (i32, i32) {
        major_minor(&self.gpu.compute_capability)
    }

    pub(crate) fn has(&self, fault: NvidiaFault) -> bool {
        self.driver.faults.contains(&fault)
    }

    /// Changes the card for every process on the machine.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Card, &mut NvidiaCard) -> Result<T>) -> Result<T> {
        let address = self.card.address;
        self.machine.change(|simulation| {
            let card = simulation.state.card_mut(address).ok_or(GPU_IS_LOST)?;
            change(card, simulation.kernel.nvidia.card_mut(address))
        })
    }
}
