//! What instances on one node say when they cannot share it.

use std::fs;

use gpudra_tests::{Driver, Machine, assert_contains};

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

#[test]
#[ignore = "needs a cluster: make test"]
fn two_instances_of_one_name_say_so_and_the_older_waits_for_its_sockets() {
    let mut older = Driver::on("gtx1070");
    let mut newer = older.second_instance();
    newer.arguments.clear();
    newer.spawn();
    older.wait_for_readyz(503, &["SocketsTaken", "dra.sock", "--instance"]);
    newer.register(&[]);
    newer.wait_ready();
    assert_contains(&newer.log(), &["another gpudra", "--instance"]);

    newer.kill();
    older.register(&[]);
    older.wait_ready();
}
