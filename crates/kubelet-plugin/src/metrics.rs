use std::time::Instant;

use prometheus_client::{
    metrics::{
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Registry, Unit},
};

type Labels = [(&'static str, &'static str); 2];

pub(crate) struct Metrics(Family<Labels, Histogram>);

impl Metrics {
    pub(crate) fn new(registry: &mut Registry) -> Self {
        let durations: Family<_, _> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8)));
        let help = "Time to prepare or unprepare one claim";
        registry.register_with_unit("claim_operation_duration", help, Unit::Seconds, durations.clone());
        // A series that begins with its first error shows no increase.
        for labels in
            ["prepare", "unprepare"].into_iter().flat_map(|operation| [true, false].map(|ok| labels(operation, ok)))
        {
            drop(durations.get_or_create(&labels));
        }
        Self(durations)
    }

    pub(crate) fn record(&self, operation: &'static str, started: Instant, succeeded: bool) {
        self.0.get_or_create(&labels(operation, succeeded)).observe(started.elapsed().as_secs_f64());
    }
}

fn labels(operation: &'static str, succeeded: bool) -> Labels {
    [("operation", operation), ("result", if succeeded { "success" } else { "error" })]
}
