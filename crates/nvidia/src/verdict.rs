//! Decides what a look at a GPU has shown. Only what the GPU itself is to blame for makes it `Failing`.

use gpudra_model::{Observation, PciAddress, Problem, Reason, cause_chain};

use crate::{
    changes::Interference,
    installation::{Installation, kernel_module_version},
    nvml::NvmlError,
    worker::{CallError, GpuFacts, NvmlRefusal, PATIENCE},
};

/// What has come of asking one GPU.
#[derive(Clone)]
pub(crate) enum Verdict {
    Answered(Box<GpuFacts>),
    Failing(Problem),
    Unknown(Problem),
}

impl Verdict {
    /// `last_facts` gives what was read before, which stands in for a look that a change has spoilt.
    pub(crate) fn of(
        outcome: Result<GpuFacts, CallError>,
        interference: Interference,
        last_facts: impl FnOnce() -> Option<GpuFacts>,
    ) -> Self {
        let unfinished = || Self::Unknown(Problem::new(Reason::ChangeUnfinished, "a change to it has not finished"));
        match interference {
            Interference::None => match outcome {
                Ok(facts) => Self::Answered(Box::new(facts)),
                Err(error) => Self::of_error(&error),
            },
            // Its caller has been told that it is unfinished, and would take the last facts for proof that it never
            // took effect.
            Interference::UnderWay(age) | Interference::Ended(age) if age >= PATIENCE => match outcome {
                // The GPU's loss may be the reason why the change never returns.
                Err(CallError::Refused(refusal)) if refusal.nvml_error().means_out_of_order() => {
                    Self::of_refusal(&refusal)
                }
                _ => unfinished(),
            },
            Interference::UnderWay(_) | Interference::Ended(_) => match last_facts() {
                Some(facts) => Self::Answered(Box::new(facts)),
                None => unfinished(),
            },
        }
    }

    /// A hang is blamed on the GPU, so the caller must have made sure that the library as a whole still answers.
    pub(crate) fn of_error(error: &CallError) -> Self {
        match error {
            CallError::Refused(refusal) => Self::of_refusal(refusal),
            CallError::Hung(_) => Self::Failing(from_nvml(Reason::GpuUnresponsive, error)),
            CallError::WorkerEnded | CallError::Spawn(_) | CallError::TooManyStuck | CallError::Garbled(_) => {
                Self::Unknown(from_nvml(Reason::NvmlFailed, error))
            }
        }
    }

    fn of_refusal(refusal: &NvmlRefusal) -> Self {
        let has_never_opened = matches!(refusal, NvmlRefusal::NotOpened(_));
        match *refusal.nvml_error() {
            NvmlError::GPU_IS_LOST => Self::Failing(from_nvml(Reason::GpuUnresponsive, refusal)),
            NvmlError::RESET_REQUIRED => Self::Failing(from_nvml(Reason::ResetRequired, refusal)),
            // These are the fault of the library, or of the process that it runs in.
            NvmlError::Load(_)
            | NvmlError::MissingSymbol(_)
            | NvmlError::UNINITIALIZED
            | NvmlError::NO_PERMISSION
            | NvmlError::DRIVER_NOT_LOADED
            | NvmlError::VERSION_MISMATCH
            | NvmlError::MEMORY => Self::Unknown(from_nvml(Reason::NvmlFailed, refusal)),
            NvmlError::NOT_FOUND if has_never_opened => {
                let cause =
                    "it is on the PCI bus, but NVML does not list it, as when the kernel fails to bring a GPU up";
                Self::Failing(Problem::new(Reason::GpuUnresponsive, cause))
            }
            // Drivers before 550 list such a GPU, and give no handle for it.
            _ if has_never_opened => Self::Failing(from_nvml(Reason::GpuUnresponsive, refusal)),
            _ => Self::Unknown(from_nvml(Reason::QueryFailed, refusal)),
        }
    }

    /// For a GPU that has fallen silent while a change to another is stuck. The driver may be making it wait its turn.
    pub(crate) fn held_up_by(other: PciAddress) -> Self {
        let cause = format!("NVML: gave no answer while a change to {} was under way", other.gpu_name());
        Self::Unknown(Problem::new(Reason::QueryFailed, cause))
    }

    pub(crate) fn facts(&self) -> Option<&GpuFacts> {
        match self {
            Self::Answered(facts) => Some(facts),
            Self::Failing(_) | Self::Unknown(_) => None,
        }
    }

    pub(crate) fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Answered(_) => None,
            Self::Failing(problem) | Self::Unknown(problem) => Some(problem),
        }
    }
}

/// For a GPU that cannot be asked, through no fault of its own.
pub(crate) fn unknown(problem: &Problem, gpu: PciAddress) -> Observation {
    Observation::Unknown(problem.clone().on(gpu))
}

/// Names a failure of NVML as a whole.
pub(crate) fn library_problem(driver: &Installation, error: &CallError) -> Problem {
    let library = driver.root.on_node(&driver.nvml);
    let cause = format!("{}: {}", library.display(), cause_chain(error));
    match error {
        CallError::Refused(NvmlRefusal::Call(NvmlError::DRIVER_NOT_LOADED)) => {
            Problem::new(Reason::KernelDriverMissing, cause)
        }
        CallError::Refused(NvmlRefusal::Call(NvmlError::VERSION_MISMATCH)) => {
            let kernel = kernel_module_version(&driver.tree.host).unwrap_or_else(|| "unknown".into());
            Problem::new(Reason::DriverVersionMismatch, format!("{cause}; the kernel module is {kernel}"))
        }
        _ => Problem::new(Reason::NvmlFailed, cause),
    }
}

fn from_nvml(reason: Reason, error: &dyn std::error::Error) -> Problem {
    Problem::new(reason, format!("NVML: {}", cause_chain(error)))
}

#[cfg(test)]
mod tests {
    use std::{io, sync::Arc, time::Duration};

    use super::*;

    const UNKNOWN: NvmlError = NvmlError::Code(999);
    const HUNG: CallError = CallError::Hung(PATIENCE);

    fn query(source: NvmlError) -> CallError {
        NvmlRefusal::Query { subject: "MIG mode".into(), source }.into()
    }

    fn named(name: &str) -> GpuFacts {
        GpuFacts { name: Some(name.into()), ..GpuFacts::default() }
    }

    fn summary(verdict: Verdict) -> String {
        match verdict {
            Verdict::Answered(facts) => facts.name.unwrap(),
            Verdict::Failing(problem) => format!("failing {}", problem.reason.name()),
            Verdict::Unknown(problem) => format!("unknown {}", problem.reason.name()),
        }
    }

    #[test]
    fn only_the_gpus_own_trouble_makes_it_failing() {
        for (error, expected) in [
            (HUNG, "failing GpuUnresponsive"),
            (NvmlRefusal::Call(NvmlError::GPU_IS_LOST).into(), "failing GpuUnresponsive"),
            (query(NvmlError::GPU_IS_LOST), "failing GpuUnresponsive"),
            (NvmlRefusal::Call(NvmlError::RESET_REQUIRED).into(), "failing ResetRequired"),
            (NvmlRefusal::NotOpened(NvmlError::NOT_FOUND).into(), "failing GpuUnresponsive"),
            (NvmlRefusal::NotOpened(UNKNOWN).into(), "failing GpuUnresponsive"),
            (NvmlRefusal::NotOpened(NvmlError::NO_PERMISSION).into(), "unknown NvmlFailed"),
            (NvmlRefusal::Call(NvmlError::Load("no such file".into())).into(), "unknown NvmlFailed"),
            (CallError::WorkerEnded, "unknown NvmlFailed"),
            (CallError::TooManyStuck, "unknown NvmlFailed"),
            (CallError::Spawn(Arc::new(io::ErrorKind::OutOfMemory.into())), "unknown NvmlFailed"),
            (query(UNKNOWN), "unknown QueryFailed"),
            (query(NvmlError::TIMEOUT), "unknown QueryFailed"),
            (query(NvmlError::NOT_FOUND), "unknown QueryFailed"),
        ] {
            assert_eq!(summary(Verdict::of_error(&error)), expected, "{error:?}");
        }
    }

    #[test]
    fn a_look_that_meets_our_own_change_blames_the_gpu_only_for_being_lost() {
        let young = Interference::UnderWay(Duration::ZERO);
        let overdue = Interference::UnderWay(PATIENCE);
        let ended_in_time = Interference::Ended(Duration::ZERO);
        let ended_late = Interference::Ended(PATIENCE);
        for (outcome, interference, expected) in [
            (Ok(named("new")), Interference::None, "new"),
            (Ok(named("half changed")), young, "last"),
            (Ok(named("half changed")), ended_in_time, "last"),
            (Err(HUNG), young, "last"),
            (Err(HUNG), ended_in_time, "last"),
            (Ok(named("half changed")), overdue, "unknown ChangeUnfinished"),
            (Ok(named("half changed")), ended_late, "unknown ChangeUnfinished"),
            (Err(HUNG), overdue, "unknown ChangeUnfinished"),
            (Err(query(NvmlError::GPU_IS_LOST)), overdue, "failing GpuUnresponsive"),
        ] {
            assert_eq!(
                summary(Verdict::of(outcome, interference, || Some(named("last")))),
                expected,
                "{interference:?}"
            );
        }
        assert_eq!(summary(Verdict::of(Err(HUNG), young, || None)), "unknown ChangeUnfinished");
    }
}
