//! A GPU's time slice. NVML has no public call for it, so it is read and set with nvidia-smi.

use gpudra_model::{Interval, PciAddress};

use crate::{
    installation::Installation,
    subprocess::{self, RunError},
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum SmiError {
    #[error("the driver has no nvidia-smi")]
    Missing,
    #[error(transparent)]
    Run(#[from] RunError),
    #[error("nvidia-smi names no time slice in {0:?}")]
    NoTimeSlice(String),
}

pub(crate) fn set(driver: &Installation, gpu: PciAddress, interval: Interval) -> Result<(), SmiError> {
    compute_policy(driver, gpu, &["--set-timeslice", &(interval as u8).to_string()]).map(drop)
}

pub(crate) fn read(driver: &Installation, gpu: PciAddress) -> Result<Interval, SmiError> {
    let table = compute_policy(driver, gpu, &["--list"])?;
    interval_in(&table).ok_or(SmiError::NoTimeSlice(table))
}

fn compute_policy(driver: &Installation, gpu: PciAddress, arguments: &[&str]) -> Result<String, SmiError> {
    let mut smi = driver.tool("nvidia-smi").ok_or(SmiError::Missing)?;
    smi.args(["compute-policy", "-i", &gpu.to_string()]).args(arguments);
    Ok(subprocess::run(&mut smi, "")?)
}

fn interval_in(table: &str) -> Option<Interval> {
    let (_, value) = table.lines().find_map(|row| row.split_once("Timeslice"))?;
    match value.trim_matches([' ', '|']) {
        "Default" => Some(Interval::Default),
        "Short" => Some(Interval::Short),
        "Medium" => Some(Interval::Medium),
        "Long" => Some(Interval::Long),
        _ => None,
    }
}
