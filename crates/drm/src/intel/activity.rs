//! Intel's drivers count idle time and energy, so utilisation and power come from two readings.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use gpudra_host::{Host, sysfs};
use gpudra_model::{Gpu, PciAddress, Usage, lock};

use crate::{clients::Clients, device_file, hwmon, power};

/// The least time between two readings that are compared, and the most.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(300);

/// Each GPU's counters at the last scrape.
#[derive(Default)]
pub(super) struct Activity(Mutex<HashMap<PciAddress, Counters>>);

#[derive(Clone)]
struct Counters {
    at: Instant,
    /// Of each GT, by its file.
    idle_seconds: BTreeMap<PathBuf, f64>,
    joules: Option<f64>,
}

impl Activity {
    pub(super) fn usage(&self, host: &Host, gpus: &[&Gpu]) -> Vec<Usage> {
        // Reading any of a card's counters would wake it.
        let (asleep, gpus): (Vec<&Gpu>, Vec<&Gpu>) =
            gpus.iter().copied().partition(|gpu| power::is_asleep(&device_file(host, gpu, "")));
        let mut last = lock(&self.0);
        last.retain(|address, counters| {
            counters.at.elapsed() < LONGEST && gpus.iter().any(|gpu| gpu.pci.address == *address)
        });
        let before: Vec<_> =
            gpus.iter().map(|gpu| last.remove(&gpu.pci.address).unwrap_or_else(|| Counters::read(host, gpu))).collect();
        let clients = Clients::find(host);
        thread::sleep(before.iter().map(|then| SHORTEST.saturating_sub(then.at.elapsed())).max().unwrap_or_default());

        let usage = |(gpu, then): (&&Gpu, Counters)| {
            let (now, processes) = (Counters::read(host, gpu), clients.of(gpu));
            let (utilization, watts) = now.rates_since(&then);
            last.insert(gpu.pci.address, now);
            let memory_used = Some(total(&processes));
            let celsius = hwmon::celsius(&device_file(host, gpu, ""));
            Usage { gpu: gpu.pci.address, utilization, memory_used, celsius, watts, processes }
        };
        let at_rest = |gpu: &&Gpu| {
            let processes = clients.of(gpu);
            // A sleeping xe card's clients are left unread, so their sum is not known.
            let memory_used = (gpu.pci.driver.as_deref() != Some("xe")).then(|| total(&processes));
            Usage { gpu: gpu.pci.address, utilization: Some(0.0), memory_used, processes, ..Usage::default() }
        };
        gpus.iter().zip(before).map(usage).chain(asleep.iter().map(at_rest)).collect()
    }
}

fn total(processes: &[(u32, u64)]) -> u64 {
    processes.iter().map(|&(_, bytes)| bytes).fold(0, u64::saturating_add)
}

/// A card has a GT on each tile. From Meteor Lake and Battlemage on, its media engines are another.
fn idle_files(device: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (_, card) in sysfs::numbered(device.join("drm"), "card") {
        files.extend(sysfs::numbered(card.join("gt"), "gt").iter().map(|(_, gt)| gt.join("rc6_residency_ms")));
    }
    for (_, tile) in sysfs::numbered(device, "tile") {
        files.extend(sysfs::numbered(tile, "gt").iter().map(|(_, gt)| gt.join("gtidle/idle_residency_ms")));
    }
    files
}

impl Counters {
    fn read(host: &Host, gpu: &Gpu) -> Self {
        let device = device_file(host, gpu, "");
        let read = |file: PathBuf| {
            let millis: u64 = sysfs::value(&file)?;
            Some((file, millis as f64 / 1e3))
        };
        let idle_seconds = idle_files(&device).into_iter().filter_map(read).collect();
        Self { at: Instant::now(), idle_seconds, joules: hwmon::joules(&device) }
    }

    /// The utilisation of the busiest GT, and watts. A counter that has started again gives nothing.
    fn rates_since(&self, then: &Self) -> (Option<f64>, Option<f64>) {
        let seconds = (self.at - then.at).as_secs_f64();
        let rate = |now: Option<f64>, then: Option<f64>| Some((now? - then?) / seconds).filter(|&rate| rate >= 0.0);
        let idle =
            self.idle_seconds.iter().filter_map(|(gt, &now)| rate(Some(now), then.idle_seconds.get(gt).copied()));
        let utilization = idle.map(|idle| (1.0 - idle).max(0.0)).reduce(f64::max);
        (utilization, rate(self.joules, then.joules))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn idle(seconds: &[f64]) -> BTreeMap<PathBuf, f64> {
        seconds.iter().enumerate().map(|(gt, &seconds)| (format!("gt{gt}").into(), seconds)).collect()
    }

    #[test]
    fn the_busiest_gt_gives_the_utilisation() {
        let then = Counters { at: Instant::now(), idle_seconds: idle(&[10.0, 10.0]), joules: None };
        let now = Counters { at: then.at + Duration::from_secs(4), idle_seconds: idle(&[14.0, 12.0]), joules: None };
        assert_eq!(now.rates_since(&then).0, Some(0.5));
    }

    #[test]
    fn rates_come_from_the_difference_unless_a_counter_fell() {
        let then = Counters { at: Instant::now(), idle_seconds: idle(&[10.0]), joules: Some(500.0) };
        let at = then.at + Duration::from_secs(4);
        assert_eq!(
            Counters { at, idle_seconds: idle(&[11.0]), joules: Some(700.0) }.rates_since(&then),
            (Some(0.75), Some(50.0))
        );
        assert_eq!(Counters { at, idle_seconds: idle(&[1.0]), joules: None }.rates_since(&then), (None, None));
    }
}
