//! How both backends turn what they have read into an observation.

use gpudra_host::Host;
use gpudra_model::{Answer, Findings, Observation, PciAddress, Problem, Reason, Symptom};

use crate::error::QueryError;

/// A GPU that could not be described is unknown, unless its driver has said that it is wedged.
pub(crate) fn conclude(gpu: PciAddress, answer: Result<Answer, QueryError>, symptoms: Vec<Symptom>) -> Observation {
    match answer {
        Ok(mut answer) => {
            answer.symptoms.extend(symptoms);
            answer.into()
        }
        Err(error) => match symptoms.iter().find_map(wedge) {
            Some(problem) => Observation::Failing(problem.on(gpu)),
            None => Observation::Unknown(Problem::from(error).on(gpu)),
        },
    }
}

fn wedge(symptom: &Symptom) -> Option<Problem> {
    match *symptom {
        Symptom::Fault(Reason::GpuWedged, cause) => Some(Problem::new(Reason::GpuWedged, cause)),
        _ => None,
    }
}

/// The result of a survey of the one GPU at `address`.
pub(crate) fn only_observation(host: &Host, mut findings: Findings, address: PciAddress) -> Option<Observation> {
    if let Some((_, observation)) = findings.gpus.remove(&address) {
        return Some(observation);
    }
    // If the bus is hidden, or something else is at that address, or it cannot be read, only a whole survey can tell.
    let is_absent = host.pci_dir(address).try_exists().is_ok_and(|exists| !exists);
    (is_absent && host.shows_pci_bus()).then_some(Observation::Gone)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conclusion_without_answer(symptoms: Vec<Symptom>) -> Observation {
        conclude("03:00.0".parse().unwrap(), Err(QueryError::TopologyRebuilding), symptoms)
    }

    #[test]
    fn a_failed_query_is_no_verdict_even_beside_error_counts() {
        let observation = conclusion_without_answer(vec![Symptom::ErrorTotal { block: "umc".into(), count: 3 }]);
        assert!(matches!(observation, Observation::Unknown(problem) if problem.reason == Reason::QueryFailed));
    }

    #[test]
    fn a_failed_query_does_not_hide_a_wedge() {
        let observation = conclusion_without_answer(vec![Symptom::Fault(Reason::GpuWedged, "it is wedged")]);
        assert!(matches!(observation, Observation::Failing(problem) if problem.reason == Reason::GpuWedged));
    }
}
