//! What instances on one node say when they cannot share it.

use std::fs;

use gpudra_tests::{Driver, Machine};

#[test]
#[ignore = "needs a cluster: make test"]
fn a_lock_folder_that_cannot_be_made_is_named_and_keeps_the_pod_from_being_ready() {
    let mut driver = Driver::new(Machine::new("gtx1070"));
    let obstacle = driver.checkpoint().with_file_name("locks/leader");
    fs::create_dir_all(obstacle.parent().unwrap()).unwrap();
    fs::write(&obstacle, "").unwrap();
    driver.start();
    driver.wait_for_readyz(503, &["LockUnusable", "locks/leader: File exists"]);

    fs::remove_file(&obstacle).unwrap();
    driver.wait_ready();
    driver.wait_for_schedulable(1);
}
