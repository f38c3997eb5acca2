//! The outdated items of release 0.1, as a thin layer over those that have replaced them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    Access, Attention, Commitment, Device, Findings, Gpu, Inventory, Limits, Mount, Observation, Obstacles, PciAddress,
    PciFunction, Problem, Reason, Step, Symptom, Usage, Vendor, VendorBackend,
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

/// What a survey reads off a GPU that answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reading {
    /// A fault that the GPU shows for as long as it lasts.
    Fault(Reason, &'static str),
    /// Uncorrected errors since the last reset, which ends them.
    ErrorsSinceReset(u64),
    /// Uncorrected errors in one block, which a recovery does not clear. Only a rise is a fault.
    ErrorTotal { block: String, count: u64 },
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

impl From<Findings> for Survey {
    fn from(findings: Findings) -> Self {
        let mut survey = Self { driver_files: findings.driver_files, problems: findings.problems, ..Self::default() };
        for (address, (pci, observation)) in findings.gpus {
            survey.present.push(pci);
            match observation {
                Observation::Answered(answer) => {
                    let limit = answer.partition_limit.map(|cause| Problem::new(Reason::LayoutImpossible, cause));
                    let problems = answer.notices.into_iter().chain(answer.blocked_switch).chain(limit);
                    survey.problems.extend(problems.map(|problem| problem.on(address)));
                    survey.readings.extend(answer.symptoms.into_iter().map(|symptom| (address, symptom.into())));
                    survey.gpus.push(answer.gpu);
                }
                Observation::Failing(problem) | Observation::Unknown(problem) => {
                    survey.problems.push(problem.on(address));
                }
                Observation::Untouched | Observation::Gone | Observation::Signal(_) => {}
            }
        }
        survey
    }
}

impl From<Symptom> for Reading {
    fn from(symptom: Symptom) -> Self {
        match symptom {
            Symptom::Fault(reason, cause) => Self::Fault(reason, cause),
            Symptom::RecoveryRequest(cause) => Self::Fault(Reason::ResetRequired, cause),
            Symptom::ErrorsSinceReset(count) => Self::ErrorsSinceReset(count),
            Symptom::ErrorTotal { block, count } => Self::ErrorTotal { block, count },
        }
    }
}
