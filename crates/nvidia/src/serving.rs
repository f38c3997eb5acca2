//! What containers need of a host beyond a GPU that answers: the driver's libraries, and its other kernel modules.

use gpudra_model::{Problem, Reading, Reason, Survey};

use crate::{driver_files::driver_files, installation::Installation, modules};

const WITHOUT_UVM: &str = "the nvidia-uvm module is not loaded, so there is no /dev/nvidia-uvm";

/// Adds the driver's files to `survey`, or withholds its GPUs if containers could not use them.
///
/// `nvml_version` stands in where the names of the driver's files have no version.
pub(crate) fn complete(driver: &Installation, nvml_version: Option<&str>, survey: &mut Survey) {
    match driver_files(driver, driver.version.as_deref().or(nvml_version)) {
        Ok(files) => survey.driver_files = files,
        Err(problem) => return withhold(survey, problem),
    }
    if survey.gpus.is_empty() {
        return;
    }
    let Err(problem) = modules::ensure_loaded(driver) else { return };
    if !problem.reason.is_notice() {
        // As a reading it leaves the GPUs in reach, so a claim can be prepared as soon as anybody has loaded the module.
        let fault = Reading::Fault(Reason::DeviceNodeMissing, WITHOUT_UVM);
        survey.readings.extend(survey.gpus.iter().map(|gpu| (gpu.pci.address, fault.clone())));
    }
    survey.problems.push(problem);
}

/// A library may be away for the length of an upgrade. A reading of the GPUs' health could evict the pods that run.
fn withhold(survey: &mut Survey, problem: Problem) {
    if survey.gpus.is_empty() {
        survey.problems.push(problem);
        return;
    }
    for gpu in survey.gpus.drain(..) {
        survey.problems.push(problem.clone().on(gpu.pci.address));
    }
}
