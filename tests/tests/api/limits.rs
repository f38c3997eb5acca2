//! Callers that ask too much, or too slowly.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use gpudra_tests::{Claim, Driver, assert_contains, wait_until};

use crate::NVIDIA;

#[test]
#[ignore = "needs a cluster: make test"]
fn oversized_calls_are_refused_and_the_largest_allowed_one_is_answered() {
    let driver = Driver::on("mixed");
    let claims = |count, name: &str| -> Vec<_> {
        (0..count)
            .map(|number| Claim { namespace: "none".into(), uid: format!("u{number}"), name: name.into() })
            .collect()
    };
    assert_contains(&driver.try_prepare(&claims(1, &"x".repeat(20 << 20))).unwrap_err(), &["too large"]);
    assert_contains(&driver.try_prepare(&claims(5000, "x")).unwrap_err(), &["can have 512 claims, and this has 5000"]);
    let answers = driver.try_prepare(&claims(512, &"x".repeat(253))).unwrap();
    assert!(answers.iter().all(|answer| answer.as_ref().is_err_and(|error| error.contains("does not exist"))));
    driver.edits_for(NVIDIA);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn stalled_http_clients_are_dropped_and_lock_nobody_out() {
    let driver = Driver::on("gtx1070");
    let send = |request: &[u8]| {
        let mut stream = TcpStream::connect(driver.http_address()).unwrap();
        // It may hang up first.
        let _ = stream.write_all(request);
        stream
    };
    let stalled: Vec<_> = (0..500).map(|_| send(b"GET /metrics HTTP/1.1\r\nHost: ")).collect();
    assert_eq!(driver.http("/readyz").0, 200);
    assert!(driver.open_files() < 64 + 40, "{}", driver.open_files());

    let mut answer = [0; 12];
    let _ = send(format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(20 << 10)).as_bytes()).read(&mut answer);
    assert_ne!(&answer, b"HTTP/1.1 200");
    wait_until("the time limit", || driver.open_files(), |&files| files < 40);
    drop(stalled);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_slow_partition_on_one_gpu_delays_no_prepare_on_another() {
    let driver = Driver::on("dgx-h100");
    driver.machine.sim("fault", &["1b:00.0", "slow"]);
    driver.set_policy("gpus: [{match: {pciAddress: '1b:00.0'}, partitions: {profiles: [7g.80gb]}}]");
    wait_until("the change to begin", || driver.machine.card("0000:1b:00.0"), |card| card.contains("mig"));
    driver.edits_for("gpu-0000-43-00-0");
    let sliced =
        driver.claim_sharing("gpu-0000-52-00-0", &serde_json::json!({"strategy": "TimeSlicing", "interval": "Long"}));
    driver.prepare(&sliced).unwrap();
    assert!(!driver.machine.card("0000:1b:00.0").contains("7g.80gb"));

    driver.machine.sim("heal", &["1b:00.0"]);
    wait_until("the partition", || driver.schedulable(), |names| names.iter().any(|name| name.contains("7g-80gb")));
}
