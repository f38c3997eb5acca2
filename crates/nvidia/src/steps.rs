//! Changes to an NVIDIA GPU.

use gpudra_host::Host;
use gpudra_model::{Gpu, Interval, Problem, Reason, Step, Version};

use crate::{
    cuts, describe, mps,
    nvml::{ComputeMode, NvmlError},
    session::Session,
    subprocess,
    worker::{Change, GpuChange, Inspect},
};

pub(crate) fn perform(host: &Host, session: &Session, gpu: &Gpu, step: &Step) -> Result<(), Problem> {
    let address = gpu.pci.address;
    let failed = |cause: String| Problem::new(Reason::SetupFailed, format!("{step:?} failed: {cause}"));
    let nvml_failed = |error: NvmlError| failed(error.to_string());
    let change = |change| session.worker.ask(Change { gpu: address, change }).map_err(nvml_failed);
    let inspect = || session.worker.ask(Inspect { gpu: address }).map_err(nvml_failed);
    let placement =
        |label| cuts::placement(&inspect()?, label).ok_or_else(|| failed("the GPU has no such profile".into()));
    match step {
        &Step::Mig(enabled) => change(GpuChange::Mig(enabled)),
        Step::CreateInstance(label) => {
            placement(label).and_then(|(profile_id, start)| change(GpuChange::Create { profile_id, start }))
        }
        Step::DestroyInstance(label) => {
            placement(label).and_then(|(profile_id, start)| change(GpuChange::Destroy { profile_id, start }))
        }
        &Step::TimeSlice(interval) => {
            // An earlier MPS set-up may have left it for one process, and then there would be nothing to slice.
            if inspect()?.compute_mode == Some(ComputeMode::Exclusive) {
                change(GpuChange::Exclusive(false))?;
            }
            set_time_slice(session, gpu, interval).map_err(failed)
        }
        Step::StartMps(label) => {
            // A partition that the step before made is not in `gpu` yet.
            let made = describe::partitions(&inspect()?)
                .into_iter()
                .flatten()
                .find(|made| Some(&made.label) == label.as_ref());
            let uuid = if label.is_some() { made.and_then(|made| made.uuid) } else { gpu.uuid.clone() };
            let uuid = uuid.ok_or_else(|| failed("NVML gives no UUID to start the daemon on".into()))?;
            // Only then can clients of different users share a daemon's server.
            let multi_user = gpu.driver_version >= Some(Version::new(570, 0, 0))
                && gpu.compute_capability >= Some(Version::new(7, 0, 0));
            mps::start(host, &address.unit_name(label.as_deref()), &uuid, multi_user)?;
            // So that no process can bypass the daemon. MIG instances have no such mode.
            if label.is_none() { change(GpuChange::Exclusive(true)) } else { Ok(()) }
        }
        Step::StopMps(label) => {
            // In this order, the GPU is never seen exclusive without a daemon, which would be reported.
            let reopened = if label.is_none() { change(GpuChange::Exclusive(false)) } else { Ok(()) };
            mps::stop(host, &address.unit_name(label.as_deref()))?;
            reopened
        }
        Step::ComputeMode(_) | Step::VirtualFunctions(_) => Err(failed("an NVIDIA GPU has no such setting".into())),
    }
}

/// NVML has no public call for it.
fn set_time_slice(session: &Session, gpu: &Gpu, interval: Interval) -> Result<(), String> {
    let mut smi = session.scope.driver.tool("nvidia-smi").ok_or("the driver has no nvidia-smi")?;
    smi.args(["compute-policy", "-i", &gpu.pci.address.to_string(), "--set-timeslice", &(interval as u8).to_string()]);
    subprocess::run(&mut smi, "").map(drop)
}
