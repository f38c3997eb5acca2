//! What the commands that run until they are stopped have in common.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::cli::LogFormat;

/// Listens from the moment of the call, so that a signal during the start is not lost.
pub(crate) fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

pub(crate) fn start_logging(level: LevelFilter, format: LogFormat) {
    let lines = fmt::layer().with_target(false).with_writer(io::stderr);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(targets(level)).init();
}

/// Libraries such as kube and tonic show their warnings and errors. Their lower levels can quote credentials.
fn targets(level: LevelFilter) -> Targets {
    Targets::new().with_target("gpudra", level).with_default(level.min(LevelFilter::WARN))
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn the_warnings_of_libraries_are_logged_and_their_details_are_not() {
        let targets = targets(LevelFilter::DEBUG);
        assert!(targets.would_enable("gpudra_node::threads", &Level::DEBUG));
        for library in ["kube_client::client", "tonic::transport"] {
            assert!(targets.would_enable(library, &Level::WARN));
            assert!(!targets.would_enable(library, &Level::INFO));
        }
    }
}
