//! The log that the daemon and its server share.

use std::{
    io::{self, Write},
    process,
    time::{SystemTime, UNIX_EPOCH},
};

/// Prints one line. The real log has a date where this has seconds.
pub(super) fn line(speaker: &str, text: &str) {
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    // The daemon goes on when nobody reads its log any more.
    let _ = writeln!(io::stdout(), "[{seconds:.3} {speaker} {:5}] {text}", process::id());
}
