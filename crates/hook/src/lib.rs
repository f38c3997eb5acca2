//! The one hook that gpudra puts in CDI specs, as the bytes of a static program. Its source is in `program`.

// Here only to be linted and tested.
#[cfg(test)]
#[allow(dead_code)]
mod program;

pub static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook"));
