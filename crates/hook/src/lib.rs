//! The one hook that gpudra puts in CDI specs, as the bytes of a static program. Its source is in `program`.

// Here only to be linted and tested.
#[cfg(test)]
#[allow(dead_code)]
mod program;

use std::io::{self, Read};

/// Packed, since what is read once at start stays in the process's memory.
static PACKED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hook.gz"));

pub fn program() -> io::Result<Vec<u8>> {
    let mut program = Vec::new();
    flate2::bufread::GzDecoder::new(PACKED).read_to_end(&mut program).map(|_| program)
}
