//! What a node's two processes hold in memory, with the simulated NVML and with NVIDIA's own.

use std::{thread, time::Duration};

use gpudra_tests::{Driver, Machine, real_branches};

use crate::{
    api::Api,
    figures::header,
    kubelet::Kubelet,
    nodes::{self, ON_DEMAND},
    processes::{memory, own_memory},
};

pub(crate) fn run(idle: Duration, prepares: usize) {
    let api = Api::new();
    header(&[
        "RSS",
        "gpudra, idle; the target is 18 MiB",
        "With its worker",
        &format!("Both, after {prepares} prepares"),
        "Of that, anonymous",
    ]);
    measure(&api, "8 simulated GPUs, whole", nodes::on(Machine::new("dgx-h100"), ""), idle, prepares);
    measure(&api, "8 simulated GPUs, on demand", nodes::on(Machine::new("dgx-h100"), ON_DEMAND), idle, prepares);
    for branch in real_branches() {
        let name = format!("2 GPUs under NVIDIA's NVML {branch}");
        measure(&api, &name, nodes::on(Machine::with_real_nvml(branch), ""), idle, prepares);
    }
}

fn measure(api: &Api, name: &str, mut driver: Driver, idle: Duration, prepares: usize) {
    driver.start();
    let kubelet = Kubelet::new(api, &driver);
    thread::sleep(idle);
    let own = own_memory(&driver, "Rss");
    let both = memory(&driver, "Rss");

    let claims: Vec<_> = (0..8).map(|number| kubelet.admin_claim(number)).collect();
    for _ in 0..prepares / claims.len() {
        kubelet.prepare(&claims);
        kubelet.unprepare(&claims);
        assert_eq!(driver.http("/metrics").0, 200);
    }
    let [busy, anonymous] = ["Rss", "Anonymous"].map(|field| memory(&driver, field));
    println!("| {name} | {own:.1} MiB | {both:.1} MiB | {busy:.1} MiB | {anonymous:.1} MiB |");
}
