//! Intel's drivers count idle time and energy, so utilisation and power come from two readings.

use std::{
    collections::HashMap,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use gpudra_host::{Host, sysfs};
use gpudra_model::{Gpu, PciAddress, Usage, lock};

use crate::{clients::Clients, device_file, hwmon};

/// The least time between two readings that are compared, and the most.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(300);

/// Each GPU's counters at the last scrape.
#[derive(Default)]
pub(super) struct Activity(Mutex<HashMap<PciAddress, Counters>>);

#[derive(Clone, Copy)]
struct Counters {
    at: Instant,
    idle_seconds: Option<f64>,
    joules: Option<f64>,
}

impl Activity {
    pub(super) fn usage(&self, host: &Host, gpus: &[&Gpu]) -> Vec<Usage> {
        let mut last = lock(&self.0);
        last.retain(|_, counters| counters.at.elapsed() < LONGEST);
        let before: Vec<_> =
            gpus.iter().map(|gpu| last.remove(&gpu.pci.address).unwrap_or_else(|| Counters::read(host, gpu))).collect();
        let clients = Clients::find(host);
        thread::sleep(before.iter().map(|then| SHORTEST.saturating_sub(then.at.elapsed())).max().unwrap_or_default());

        let usage = |(gpu, then): (&&Gpu, Counters)| {
            let (now, processes) = (Counters::read(host, gpu), clients.of(gpu));
            last.insert(gpu.pci.address, now);
            let (utilization, watts) = now.rates_since(&then);
            let memory_used = Some(processes.iter().map(|&(_, bytes)| bytes).fold(0, u64::saturating_add));
            let celsius = hwmon::celsius(&device_file(host, gpu, ""));
            Usage { gpu: gpu.pci.address, utilization, memory_used, celsius, watts, processes }
        };
        gpus.iter().zip(before).map(usage).collect()
    }
}

impl Counters {
    fn read(host: &Host, gpu: &Gpu) -> Self {
        let device = device_file(host, gpu, "");
        let of_i915 = sysfs::numbered(device.join("drm"), "card")
            .into_iter()
            .map(|(_, card)| card.join("gt/gt0/rc6_residency_ms"));
        let mut files = of_i915.chain([device.join("tile0/gt0/gtidle/idle_residency_ms")]);
        let idle_seconds = files.find_map(sysfs::value::<u64>).map(|millis| millis as f64 / 1e3);
        Self { at: Instant::now(), idle_seconds, joules: hwmon::joules(&device) }
    }

    /// Utilisation and watts. A counter that has started again gives nothing.
    fn rates_since(&self, then: &Self) -> (Option<f64>, Option<f64>) {
        let seconds = (self.at - then.at).as_secs_f64();
        let rate = |now: Option<f64>, then: Option<f64>| Some((now? - then?) / seconds).filter(|&rate| rate >= 0.0);
        (rate(self.idle_seconds, then.idle_seconds).map(|idle| (1.0 - idle).max(0.0)), rate(self.joules, then.joules))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_come_from_the_difference_unless_a_counter_fell() {
        let then = Counters { at: Instant::now(), idle_seconds: Some(10.0), joules: Some(500.0) };
        let at = then.at + Duration::from_secs(4);
        assert_eq!(
            Counters { at, idle_seconds: Some(11.0), joules: Some(700.0) }.rates_since(&then),
            (Some(0.75), Some(50.0))
        );
        assert_eq!(Counters { at, idle_seconds: Some(1.0), joules: None }.rates_since(&then), (None, None));
    }
}
