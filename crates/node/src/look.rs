//! One survey of a whole machine, for a command that looks once.

use std::{panic, thread};

use gpudra_model::{NodeState, Vendor};

use crate::backends::Backends;

/// Surveys all vendors side by side.
pub fn survey_once(backends: &dyn Backends, node: &mut NodeState) {
    let begun = node.now();
    let attention = &node.attention();
    thread::scope(|scope| {
        let surveys = Vendor::ALL.map(|vendor| (vendor, scope.spawn(move || backends.of(vendor).survey(attention))));
        for (vendor, survey) in surveys {
            let findings = survey.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            node.take_survey(vendor, findings, begun);
        }
    });
}
