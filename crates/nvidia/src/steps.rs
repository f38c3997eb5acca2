//! Changes to an NVIDIA GPU.

use gpudra_model::{Gpu, Interval, PciAddress, Problem, Reason, Step, Version, cause_chain};

use crate::{
    changes::ChangeUnderWay,
    cuts, describe,
    installation::Installation,
    mps::{self, Users},
    notes::{Note, NoteError, NoteFile, Settings},
    nvml::ComputeMode,
    session::Session,
    subprocess::RunError,
    time_slice::{self, SmiError},
    worker::{CallError, Change, GpuChange, GpuFacts, Inspect, ReadComputeMode},
    workers::Workers,
};

/// From these on, clients of different users can share an MPS daemon's server.
const MULTI_USER_DRIVER: Version = Version::new(570, 0, 0);
const MULTI_USER_CAPABILITY: Version = Version::new(7, 0, 0);

#[derive(Debug, thiserror::Error)]
pub(crate) enum StepError {
    #[error("NVML is not loaded")]
    NotLoaded,
    #[error("NVML")]
    Nvml(#[from] CallError),
    #[error("NVML")]
    ChangeHung(#[source] CallError),
    #[error("an earlier change to it is still under way")]
    EarlierChange,
    #[error("the GPU has no such profile")]
    NoSuchProfile,
    #[error("NVML gives no UUID to start the daemon on")]
    NoUuid,
    #[error("an NVIDIA GPU has no such setting")]
    OtherVendor,
    #[error(transparent)]
    Smi(#[from] SmiError),
    #[error(transparent)]
    Note(#[from] NoteError),
    #[error(transparent)]
    Mps(Problem),
}

impl StepError {
    pub(crate) fn into_problem(self, step: &Step) -> Problem {
        match self {
            Self::Mps(problem) => problem,
            Self::ChangeHung(_) | Self::EarlierChange | Self::Smi(SmiError::Run(RunError::TimedOut { .. })) => {
                Problem::new(Reason::ChangeUnfinished, format!("{step:?} has not finished: {}", cause_chain(&self)))
            }
            _ => Problem::new(Reason::SetupFailed, format!("{step:?} failed: {}", cause_chain(&self))),
        }
    }
}

type Result<T = ()> = std::result::Result<T, StepError>;

/// One GPU, with a worker that has it open.
pub(crate) struct OpenGpu<'a> {
    pub(crate) gpu: &'a Gpu,
    pub(crate) session: &'a Session,
    pub(crate) workers: &'a Workers,
    pub(crate) driver: &'a Installation,
}

impl OpenGpu<'_> {
    pub(crate) fn perform(&self, step: &Step) -> Result {
        match step {
            Step::Mig(enabled) => self.change(GpuChange::Mig(*enabled)),
            Step::CreateInstance(label) => {
                let (profile_id, start) = self.placement(label)?;
                self.change(GpuChange::Create { profile_id, start })
            }
            Step::DestroyInstance(label) => {
                let (profile_id, start) = self.placement(label)?;
                self.change(GpuChange::Destroy { profile_id, start })
            }
            // A claim that wants the default sets nothing, so this step always means that the last claim has gone.
            Step::TimeSlice(Interval::Default) => self.end_time_slicing(),
            Step::TimeSlice(interval) => self.begin_time_slicing(*interval),
            Step::StartMps(None) => self.start_mps_on_gpu(),
            Step::StopMps(None) => self.stop_mps_on_gpu(),
            Step::StartMps(Some(label)) => self.start_mps_on_partition(label),
            Step::StopMps(Some(label)) => self.stop_daemon(Some(label)),
            Step::ComputeMode(_) | Step::VirtualFunctions(_) => Err(StepError::OtherVendor),
        }
    }

    /// The profile id and the start that a label stands for.
    fn placement(&self, label: &str) -> Result<(u32, u32)> {
        let known = self.workers.last_facts(self.address(), |facts| cuts::placement(facts, label));
        match known.flatten() {
            Some(placement) => Ok(placement),
            // Some drivers list the profiles only now that the step before has turned MIG on.
            None => cuts::placement(&self.inspect()?, label).ok_or(StepError::NoSuchProfile),
        }
    }

    fn begin_time_slicing(&self, interval: Interval) -> Result {
        // A GPU that allows only one process has nothing to slice, so its compute mode has to change too.
        let is_exclusive = self.compute_mode()? == Some(ComputeMode::Exclusive);
        let file = NoteFile::for_time_slice(&self.workers.host, self.address());
        let mut before = match file.read()? {
            Some(Note::Before(settings)) => settings,
            Some(Note::PutBack) => Settings { compute_mode: None, time_slice: self.time_slice_or_default() },
            None => {
                // If it has this very interval already, release 0.1 has set it for the same claims, and kept no note.
                let found = self.time_slice_or_default();
                let time_slice = if found == interval { Interval::Default } else { found };
                Settings { compute_mode: None, time_slice }
            }
        };
        if is_exclusive {
            before.compute_mode = Some(ComputeMode::Exclusive);
        }
        file.write(Note::Before(before))?;

        if is_exclusive {
            self.set_compute_mode(ComputeMode::Shared)?;
        }
        self.set_time_slice(interval)
    }

    fn end_time_slicing(&self) -> Result {
        let file = NoteFile::for_time_slice(&self.workers.host, self.address());
        let before = match file.read()? {
            Some(Note::Before(settings)) => settings,
            Some(Note::PutBack) => return Ok(()),
            None => Settings::default(),
        };
        // The time slice can be set only while the GPU is shared. It is exclusive here if this step was cut short once.
        let was_exclusive = self.compute_mode()? == Some(ComputeMode::Exclusive);
        if was_exclusive {
            file.write(Note::Before(Settings { compute_mode: Some(ComputeMode::Exclusive), ..before }))?;
            self.set_compute_mode(ComputeMode::Shared)?;
        }
        let time_slice_outcome = self.set_time_slice(before.time_slice);
        // The compute mode goes back even on a GPU whose time slice cannot be set.
        if was_exclusive || before.compute_mode == Some(ComputeMode::Exclusive) {
            self.set_compute_mode(ComputeMode::Exclusive)?;
        }
        time_slice_outcome?;
        Ok(file.write(Note::PutBack)?)
    }

    fn time_slice_or_default(&self) -> Interval {
        time_slice::read(self.driver, self.address()).unwrap_or_else(|error| {
            let gpu = self.address().gpu_name();
            tracing::warn!(gpu, "its time slice will go back to the default: {}", cause_chain(&error));
            Interval::Default
        })
    }

    fn start_mps_on_gpu(&self) -> Result {
        let uuid = self.gpu.uuid.as_ref().ok_or(StepError::NoUuid)?;
        let host = &self.workers.host;
        let file = NoteFile::for_mps(host, self.address());
        let compute_mode = match file.read()? {
            Some(Note::Before(settings)) => settings.compute_mode,
            // Release 0.1 has started this daemon, made the GPU exclusive for it, and kept no note.
            None if mps::is_requested(host, &self.address().unit_name(None)) => Some(ComputeMode::Shared),
            None | Some(Note::PutBack) => self.compute_mode()?,
        };
        file.write(Note::Before(Settings { compute_mode, ..Settings::default() }))?;

        self.start_daemon(None, uuid)?;
        // In this mode no process can bypass the daemon. MIG instances have no such mode.
        self.set_compute_mode(ComputeMode::Exclusive)
    }

    fn stop_mps_on_gpu(&self) -> Result {
        let file = NoteFile::for_mps(&self.workers.host, self.address());
        let put_back = || {
            let before = match file.read()? {
                Some(Note::Before(settings)) => settings.compute_mode,
                Some(Note::PutBack) => None,
                None => Some(ComputeMode::Shared),
            };
            if let Some(mode) = before {
                self.set_compute_mode(mode)?;
            }
            Ok(file.write(Note::PutBack)?)
        };
        // The mode goes back first, because a GPU that is exclusive without a daemon would be reported. The daemon ends
        // even if that fails.
        let outcome = put_back();
        self.stop_daemon(None)?;
        outcome
    }

    fn start_mps_on_partition(&self, label: &str) -> Result {
        // A partition that the step before has made is not in `self.gpu` yet.
        let partitions = describe::partitions(&self.inspect()?).unwrap_or_default();
        let partition = partitions.into_iter().find(|partition| partition.label == label);
        let uuid = partition.and_then(|partition| partition.uuid).ok_or(StepError::NoUuid)?;
        self.start_daemon(Some(label), &uuid)
    }

    fn start_daemon(&self, partition: Option<&str>, uuid: &str) -> Result {
        let is_multi_user = self.gpu.driver_version >= Some(MULTI_USER_DRIVER)
            && self.gpu.compute_capability >= Some(MULTI_USER_CAPABILITY);
        let users = if is_multi_user { Users::Many } else { Users::One };
        mps::start(&self.workers.host, &self.address().unit_name(partition), uuid, users).map_err(StepError::Mps)
    }

    fn stop_daemon(&self, partition: Option<&str>) -> Result {
        mps::stop(&self.workers.host, &self.address().unit_name(partition)).map_err(StepError::Mps)
    }

    fn inspect(&self) -> Result<GpuFacts> {
        Ok(self.session.worker.ask(Inspect { gpu: self.address() })?)
    }

    fn compute_mode(&self) -> Result<Option<ComputeMode>> {
        Ok(self.session.worker.ask(ReadComputeMode { gpu: self.address() })?)
    }

    fn set_compute_mode(&self, mode: ComputeMode) -> Result {
        self.change(GpuChange::ComputeMode(mode))?;
        self.workers.note_compute_mode(self.address(), mode);
        Ok(())
    }

    fn set_time_slice(&self, interval: Interval) -> Result {
        let _under_way = self.begin_change()?;
        Ok(time_slice::set(self.driver, self.address(), interval)?)
    }

    fn change(&self, change: GpuChange) -> Result {
        match self.session.worker.change(Change { gpu: self.address(), change }, self.begin_change()?) {
            Err(error @ CallError::Hung(_)) => Err(StepError::ChangeHung(error)),
            outcome => Ok(outcome?),
        }
    }

    fn begin_change(&self) -> Result<ChangeUnderWay> {
        self.workers.changes.begin(self.address()).ok_or(StepError::EarlierChange)
    }

    fn address(&self) -> PciAddress {
        self.gpu.pci.address
    }
}
