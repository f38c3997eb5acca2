//! The outdated items of release 0.1, as a thin layer over those that have replaced them.
#![allow(deprecated)]

use gpudra_model::{Attention, PciFunction, Survey, Vendor};

use crate::{
    host::Host,
    pci::PciGpu,
    uevent::{Uevent, Uevents},
};

/// One vendor's functions, sorted by what can be done with them.
#[deprecated(note = "use `Scan`")]
#[derive(Default)]
pub struct Bus {
    /// The start of a survey: what is present, and which GPUs lack their driver.
    pub survey: Survey,
    pub usable: Vec<PciGpu>,
    /// Those that have a driver. One without is waiting for a virtual machine, which is no fault.
    pub virtual_functions: Vec<PciGpu>,
}

impl Host {
    /// Usable GPUs are those that are `wanted` and bound to one of `drivers`.
    #[deprecated(note = "use `Host::scan`")]
    pub fn bus(&self, vendor: Vendor, drivers: &[&str], wanted: &dyn Fn(&PciFunction) -> bool) -> Bus {
        let attention = |pci: &PciFunction| if wanted(pci) { Attention::Full } else { Attention::None };
        let scan = self.scan(vendor, drivers, &attention);
        Bus { survey: scan.findings.into(), usable: scan.usable, virtual_functions: scan.virtual_functions }
    }
}

/// Deprecated, though Rust cannot mark it so: it ends at an error without saying which. Use [`Uevents::receive`].
impl Iterator for Uevents {
    type Item = Uevent;

    fn next(&mut self) -> Option<Uevent> {
        self.receive().ok()
    }
}
