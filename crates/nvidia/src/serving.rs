//! What containers need of a host beyond a GPU that answers: the driver's libraries, and its other kernel modules.

use gpudra_model::{Problem, Survey};

use crate::{driver_files::driver_files, installation::Installation, modules};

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
    match modules::ensure_loaded(driver) {
        Ok(()) => {}
        Err(problem) if problem.reason.is_notice() => survey.problems.push(problem),
        Err(problem) => withhold(survey, problem),
    }
}

/// It is no fault of the GPUs, so it is not a reading of their health, which could evict the pods that run.
fn withhold(survey: &mut Survey, problem: Problem) {
    if survey.gpus.is_empty() {
        survey.problems.push(problem);
        return;
    }
    for gpu in survey.gpus.drain(..) {
        survey.problems.push(problem.clone().on(gpu.pci.address));
    }
}
