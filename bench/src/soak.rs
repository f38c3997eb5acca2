//! Prepares and unprepares, with a rescan and a scrape every second.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    thread,
    time::Duration,
};

use gpudra_tests::http_get;

use crate::{
    api::{self, Api},
    figures::{header, memory},
    kubelet::Kubelet,
};

const STAGES: usize = 5;
const GPUS: usize = 8;
/// Claims are replaced, so that anything kept for each would show. Making one takes longer than a cycle.
const ROUNDS_PER_CLAIM: usize = 20;

pub(crate) fn run(cycles: usize) {
    let (api, mut driver) = (Api::new(), api::node(""));
    *driver.arguments.last_mut().unwrap() = "--rescan-period=1s".into();
    driver.start();
    let (kubelet, address, (running, stopped)) =
        (Kubelet::new(&api, &driver), driver.http_address(), mpsc::channel::<()>());
    let scraper = thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_secs(1)) == Err(Timeout) {
            assert_eq!(http_get(&address, "/metrics").unwrap().0, 200);
        }
    });

    header(&["Cycles", "PSS", "RSS", "Descriptors", "Checkpoint, largest"]);
    for stage in 1..=STAGES {
        let mut largest = 0;
        let mut claims = Vec::new();
        for round in 0..cycles / STAGES / GPUS {
            if round % ROUNDS_PER_CLAIM == 0 {
                kubelet.release(&claims);
                claims = (0..GPUS).map(|number| kubelet.claim(number, false)).collect();
            }
            kubelet.prepare(&claims);
            kubelet.unprepare(&claims);
            largest = largest.max(fs::metadata(driver.checkpoint()).unwrap().len());
        }
        let [shared, resident] = ["Pss", "Rss"].map(|field| memory(&driver, field));
        let done = cycles / STAGES * stage;
        println!("| {done} | {shared:.1} MiB | {resident:.1} MiB | {} | {} KiB |", driver.open_files(), largest >> 10);
    }
    drop(running);
    scraper.join().unwrap();
    assert_eq!(fs::read_dir(format!("/run/cdi-{}", driver.node)).unwrap().count(), 0);
}
