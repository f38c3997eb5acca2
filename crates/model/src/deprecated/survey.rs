use std::sync::Arc;

use crate::{Answer, Findings, Gpu, Mount, Observation, PciAddress, PciFunction, Problem, Reason, Symptom};

/// What one backend found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[deprecated(note = "use `Findings`")]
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
#[deprecated(note = "use `Symptom`")]
pub enum Reading {
    /// A fault that the GPU shows for as long as it lasts.
    Fault(Reason, &'static str),
    /// Uncorrected errors since the last reset, which ends them.
    ErrorsSinceReset(u64),
    /// Uncorrected errors in one block, which a recovery does not clear. Only a rise is a fault.
    ErrorTotal { block: String, count: u64 },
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

impl From<Survey> for Findings {
    fn from(survey: Survey) -> Self {
        let mut findings = Self { driver_files: survey.driver_files, ..Self::default() };
        for pci in survey.present {
            findings.add(pci, Observation::Untouched);
        }
        for gpu in survey.gpus {
            let readings = survey.readings.iter().filter(|(address, _)| *address == gpu.pci.address);
            let symptoms = readings.map(|(_, reading)| reading.clone().into()).collect();
            findings.add(gpu.pci.clone(), Answer { symptoms, ..Answer::new(gpu) }.into());
        }
        for problem in survey.problems {
            let observation = problem.gpu.and_then(|gpu| findings.gpus.get_mut(&gpu)).map(|(_, found)| found);
            match (observation, problem.reason) {
                (Some(Observation::Answered(answer)), Reason::ModeSwitchBlocked) => {
                    answer.blocked_switch = Some(problem)
                }
                (Some(Observation::Answered(answer)), Reason::LayoutImpossible) => {
                    answer.partition_limit = Some(problem.cause);
                }
                (Some(found @ Observation::Untouched), Reason::GpuUnresponsive | Reason::ResetRequired) => {
                    *found = Observation::Failing(problem);
                }
                (Some(found @ Observation::Untouched), reason) if !reason.is_notice() => {
                    *found = Observation::Unknown(problem);
                }
                _ => findings.problems.push(problem),
            }
        }
        findings
    }
}

impl From<Reading> for Symptom {
    fn from(reading: Reading) -> Self {
        match reading {
            Reading::Fault(Reason::ResetRequired, cause) => Self::RecoveryRequest(cause),
            Reading::Fault(reason, cause) => Self::Fault(reason, cause),
            Reading::ErrorsSinceReset(count) => Self::ErrorsSinceReset(count),
            Reading::ErrorTotal { block, count } => Self::ErrorTotal { block, count },
        }
    }
}
