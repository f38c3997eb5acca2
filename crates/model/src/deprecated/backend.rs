use super::survey::Survey;
use crate::{Access, Attention, Device, Gpu, Limits, PciAddress, PciFunction, Problem, Step, Usage, VendorBackend};

/// One vendor's GPUs on one machine.
#[deprecated(note = "use `VendorBackend`")]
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

impl<T: VendorBackend> Backend for T {
    fn survey(&self, wanted: &dyn Fn(&PciFunction) -> bool) -> Survey {
        let attention = |pci: &PciFunction| if wanted(pci) { Attention::Full } else { Attention::None };
        VendorBackend::survey(self, &attention).into()
    }

    fn access(&self, device: &Device, limits: &Limits) -> Result<Access, Problem> {
        VendorBackend::access(self, device, limits)
    }

    fn perform(&self, gpu: &Gpu, step: &Step) -> Result<(), Problem> {
        VendorBackend::perform(self, gpu, step)
    }

    fn still_holds(&self, gpu: &Gpu, step: &Step) -> bool {
        VendorBackend::still_holds(self, gpu, step)
    }

    fn stop_helpers(&self, gpu: PciAddress) -> Result<(), Problem> {
        VendorBackend::stop_helpers(self, gpu)
    }

    fn usage(&self, gpus: &[&Gpu]) -> Vec<Usage> {
        VendorBackend::usage(self, gpus)
    }
}
