//! When an instance offers GPUs and takes calls, and what instances on one node say when they cannot share it.

use std::{fs, os::unix::fs::symlink};

use gpudra_tests::{Driver, Machine, assert_contains, wait_until};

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

#[test]
#[ignore = "needs a cluster: make test"]
fn nothing_is_offered_under_a_name_that_the_kubelet_has_not_registered() {
    let mut driver = Driver::new(Machine::new("mixed"));
    driver.arguments.push("--dialect=nvidia".into());
    driver.spawn();
    driver.wait_for_readyz(503, &["the slices wait for the kubelet"]);
    assert!(driver.schedulable().is_empty());

    driver.know_as("gpudra.dev");
    driver.wait_for_schedulable(2);
    driver.wait_for_readyz(503, &["the slices wait for the kubelet"]);
    driver.know_as("gpu.nvidia.com");
    driver.wait_ready();
    assert_eq!(driver.schedulable().len(), 7);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn slices_that_exist_are_kept_current_while_the_kubelet_is_away() {
    let mut driver = Driver::on("mixed");
    driver.kill();
    driver.spawn();
    driver.tell("cordon", crate::AMD).ok();
    driver.wait_for_schedulable(6);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_new_instance_takes_calls_only_while_it_can_serve_what_the_old_one_offers() {
    let old = Driver::on("mixed");
    let mut new = old.second_instance();
    // Its AMD and Intel GPUs work all the same.
    new.arguments.push("--driver-root=/later".into());
    new.spawn();
    new.wait_for_readyz(503, &["StandingBy", crate::NVIDIA, "LibraryMissing"]);
    let old_sockets = old.registration_sockets();
    assert_eq!(old_sockets.len(), 1);

    let driver_root = old.machine.root.join("later");
    symlink(".", &driver_root).unwrap();
    new.register(&old_sockets);
    new.wait_ready();

    fs::remove_file(driver_root).unwrap();
    new.wait_for_readyz(503, &["StandingBy"]);
    wait_until("its socket to go", || old.registration_sockets(), |sockets| *sockets == old_sockets);
    old.edits_for(crate::NVIDIA);
}
