//! Prepares and unprepares, with a rescan and a scrape every second.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError::Timeout},
    thread,
    time::Duration,
};

use gpudra_tests::{Driver, http_get};

use crate::{
    api::Api,
    figures::header,
    kubelet::Kubelet,
    nodes::{self, Plan},
    processes::memory,
};

const STAGES: usize = 5;
const GPUS: usize = 8;
/// Claims are replaced, so that anything kept for each would show. Making one takes longer than a cycle.
const ROUNDS_PER_CLAIM: usize = 20;

pub(crate) fn run(cycles: usize) {
    let api = Api::new();
    let mut driver = nodes::dgx(Plan::Whole);
    nodes::set_rescan_period(&mut driver, "1s");
    driver.start();
    let kubelet = Kubelet::new(&api, &driver);

    let address = driver.http_address();
    // The scraper ends when the sender is dropped.
    let (keep_scraping, stop) = mpsc::channel::<()>();
    let scraper = thread::spawn(move || {
        while stop.recv_timeout(Duration::from_secs(1)) == Err(Timeout) {
            let (status, _) = http_get(&address, "/metrics").unwrap();
            assert_eq!(status, 200);
        }
    });

    header(&["Cycles", "PSS", "RSS", "Descriptors", "Checkpoint, largest"]);
    let cycles_per_stage = cycles / STAGES;
    for stage in 1..=STAGES {
        let largest_kib = run_stage(&kubelet, &driver, cycles_per_stage) / 1024;
        let pss = memory(&driver, "Pss");
        let rss = memory(&driver, "Rss");
        let done = cycles_per_stage * stage;
        println!("| {done} | {pss:.1} MiB | {rss:.1} MiB | {} | {largest_kib} KiB |", driver.open_files());
    }
    drop(keep_scraping);
    scraper.join().unwrap();
    assert_eq!(fs::read_dir(nodes::cdi_dir(&driver)).unwrap().count(), 0);
}

/// Gives the largest size of the checkpoint meanwhile, in bytes.
fn run_stage(kubelet: &Kubelet, driver: &Driver, cycles: usize) -> u64 {
    let mut largest = 0;
    let mut claims = Vec::new();
    for round in 0..cycles / GPUS {
        if round % ROUNDS_PER_CLAIM == 0 {
            kubelet.release(&claims);
            claims = (0..GPUS).map(|number| kubelet.claim(number)).collect();
        }
        kubelet.prepare(&claims);
        kubelet.unprepare(&claims);
        largest = largest.max(fs::metadata(driver.checkpoint()).unwrap().len());
    }
    largest
}
