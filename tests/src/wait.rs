//! Waiting for a condition, in place of sleeping for a time.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// Far longer than anything takes. Only a failing test waits for it.
const DEADLINE: Duration = Duration::from_secs(120);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Tries until `attempt` succeeds, and panics with its last error if it never does.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed() > DEADLINE => panic!("gave up waiting for {what}: {error:#?}"),
            Err(_) => thread::sleep(pause),
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// Waits until what `look` sees is `good`, and gives it.
#[track_caller]
pub fn wait_until<T: Debug>(what: &str, mut look: impl FnMut() -> T, good: impl Fn(&T) -> bool) -> T {
    eventually(what, || {
        let seen = look();
        if good(&seen) { Ok(seen) } else { Err(seen) }
    })
}
