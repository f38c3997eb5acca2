//! What containers need of a host beyond a GPU that answers: the driver's libraries, and its other kernel modules.

use gpudra_model::{Findings, Problem};

use crate::{driver_files::driver_files, installation::Installation, modules};

/// Whether containers could use the driver's GPUs.
pub(crate) enum Readiness {
    Ready,
    /// A library may be away for the length of an upgrade. That withholds the GPUs, and is no fault of theirs.
    LibraryMissing(Problem),
    /// The nvidia-uvm module cannot be loaded.
    UvmMissing,
}

/// Adds the driver's files to `findings`. `nvml_version` stands in where the names of those files have no version.
pub(crate) fn find_files(driver: &Installation, nvml_version: Option<&str>, findings: &mut Findings) -> Readiness {
    match driver_files(driver, driver.version.as_deref().or(nvml_version)) {
        Ok(files) => {
            findings.driver_files = files;
            Readiness::Ready
        }
        Err(problem) => Readiness::LibraryMissing(problem),
    }
}

/// Loads the modules that are missing, and adds to `findings` why one cannot be.
pub(crate) fn load_modules(driver: &Installation, findings: &mut Findings) -> Readiness {
    let Err(problem) = modules::ensure_loaded(driver) else { return Readiness::Ready };
    let readiness = if problem.reason.is_notice() { Readiness::Ready } else { Readiness::UvmMissing };
    findings.problems.push(problem);
    readiness
}
