//! Timing, and the tables that show it.

use std::{fs, time::Instant};

use gpudra_tests::Driver;

pub(crate) fn millis(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

pub(crate) fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2]
}

pub(crate) fn header(cells: &[&str]) {
    println!("\n| {} |\n|{}", cells.join(" | "), " --- |".repeat(cells.len()));
}

/// A file in `/proc/PID`, for gpudra and for its NVML worker.
fn of_processes(driver: &Driver, file: &str) -> Vec<String> {
    let pid = driver.pid().as_raw_nonzero().to_string();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let read = |pid| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    children.split_whitespace().chain([pid.as_str()]).map(read).collect()
}

/// A field of `smaps_rollup`, in MiB.
pub(crate) fn memory(driver: &Driver, field: &str) -> f64 {
    let kib = |line: &str| line.strip_prefix(field)?.strip_prefix(':')?.trim().strip_suffix(" kB")?.parse::<f64>().ok();
    of_processes(driver, "smaps_rollup").iter().map(|rollup| rollup.lines().find_map(kib).unwrap()).sum::<f64>()
        / 1024.0
}

/// User and system time so far. The kernel counts them in hundredths of a second.
pub(crate) fn cpu_seconds(driver: &Driver) -> f64 {
    let stats = of_processes(driver, "stat");
    let ticks = stats.iter().flat_map(|stat| stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2));
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

/// SplitMix64, so that a seed gives the same claims with any version of any library.
pub(crate) fn random(mut seed: u64) -> impl Iterator<Item = usize> {
    std::iter::repeat_with(move || {
        seed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (seed ^ seed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize
    })
}
