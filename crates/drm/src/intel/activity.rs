//! Intel's drivers count idle time and energy, so utilisation and power come from two readings.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use dashmap::DashMap;
use gpudra_host::{Host, sysfs};
use gpudra_model::{Gpu, PciAddress, Usage};

use crate::{clients::Clients, hwmon, power};

/// The least time between two readings that are compared, and the most.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(300);

/// Each GPU's counters at the last scrape.
#[derive(Default)]
pub(super) struct Activity(DashMap<PciAddress, Counters>);

struct Counters {
    at: Instant,
    /// How long each GT has been idle, by the file that says so.
    idle_seconds: BTreeMap<PathBuf, f64>,
    joules: Option<f64>,
}

impl Activity {
    pub(super) fn usage(&self, host: &Host, gpus: &[&Gpu]) -> Vec<Usage> {
        let mut asleep = Vec::new();
        let mut awake = Vec::new();
        for &gpu in gpus {
            let device = host.pci_dir(gpu.pci.address);
            let last = self.take_recent(gpu.pci.address);
            // Reading any of a card's counters would wake it.
            if power::is_asleep(&device) {
                asleep.push(gpu);
            } else {
                awake.push((gpu, last.unwrap_or_else(|| Counters::read(&device))));
            }
        }
        let clients = Clients::find(host);
        if let Some(newest) = awake.iter().map(|(_, then)| then.at).max() {
            thread::sleep(SHORTEST.saturating_sub(newest.elapsed()));
        }

        let mut usage = Vec::new();
        for (gpu, then) in awake {
            usage.push(self.usage_since(host, gpu, &then, &clients));
        }
        for gpu in asleep {
            usage.push(usage_at_rest(gpu, &clients));
        }
        usage
    }

    fn take_recent(&self, gpu: PciAddress) -> Option<Counters> {
        let (_, counters) = self.0.remove(&gpu)?;
        (counters.at.elapsed() < LONGEST).then_some(counters)
    }

    fn usage_since(&self, host: &Host, gpu: &Gpu, then: &Counters, clients: &Clients) -> Usage {
        let address = gpu.pci.address;
        let device = host.pci_dir(address);
        let now = Counters::read(&device);
        let (utilization, watts) = now.rates_since(then);
        self.0.insert(address, now);
        let processes = clients.of(gpu);
        let memory_used = Some(total_memory(&processes));
        Usage { gpu: address, utilization, memory_used, celsius: hwmon::celsius(&device), watts, processes }
    }
}

fn usage_at_rest(gpu: &Gpu, clients: &Clients) -> Usage {
    let processes = clients.of(gpu);
    // A sleeping xe card's clients are left unread, so their sum is not known.
    let memory_used = if gpu.pci.driver.as_deref() == Some("xe") { None } else { Some(total_memory(&processes)) };
    Usage { gpu: gpu.pci.address, utilization: Some(0.0), memory_used, processes, ..Usage::default() }
}

fn total_memory(processes: &[(u32, u64)]) -> u64 {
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
    fn read(device: &Path) -> Self {
        let mut idle_seconds = BTreeMap::new();
        for file in idle_files(device) {
            if let Some(millis) = sysfs::value::<u64>(&file) {
                idle_seconds.insert(file, millis as f64 / 1e3);
            }
        }
        Self { at: Instant::now(), idle_seconds, joules: hwmon::joules(device) }
    }

    /// The utilisation of the busiest GT, and watts.
    fn rates_since(&self, then: &Self) -> (Option<f64>, Option<f64>) {
        let seconds = (self.at - then.at).as_secs_f64();
        let mut busy_shares = Vec::new();
        for (gt, &idle_now) in &self.idle_seconds {
            if let Some(idle_share) = rate(then.idle_seconds.get(gt).copied(), Some(idle_now), seconds) {
                busy_shares.push((1.0 - idle_share).max(0.0));
            }
        }
        let utilization = busy_shares.into_iter().reduce(f64::max);
        (utilization, rate(then.joules, self.joules, seconds))
    }
}

/// How fast a counter has risen. One that has started again from zero gives nothing.
fn rate(then: Option<f64>, now: Option<f64>, seconds: f64) -> Option<f64> {
    let rise = now? - then?;
    (rise >= 0.0).then(|| rise / seconds)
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
