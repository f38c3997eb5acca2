//! The real libraries' half of the contract. `cli/nvml_contract.rs` holds the simulator to the same recordings.

use std::{env, fs};

use gpudra_tests::{Machine, contract, real_branches};

#[test]
#[ignore = "needs NVIDIA's libraries: make test"]
fn the_recordings_are_what_the_real_libraries_answer() {
    for branch in real_branches() {
        let transcript = contract::transcript(&Machine::with_real_nvml(branch), branch);
        if env::var_os("GPUDRA_TEST_RECORD").is_some() {
            fs::write(contract::recording_file(branch), &transcript).unwrap();
        }
        contract::assert_matches_recording(&transcript, branch);
    }
}
