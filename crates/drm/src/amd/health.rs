//! What amdgpu shows of a GPU's errors and resets. It is all in sysfs: holding `/dev/kfd` open for its events would
//! block every switch of a compute mode.

use std::{collections::BTreeSet, fs, sync::Mutex};

use gpudra_host::{
    PciGpu,
    sysfs::{self, Fields},
};
use gpudra_model::{Gpu, PciAddress, Problem, Reading, Reason, lock};
use rustix::io::Errno;

use crate::power;

/// What a counter says from the start of a reset until one has worked.
const SHUT: &str = "Query currently inaccessible";
/// The gfx targets of the Instinct cards, all of which have RAS.
const INSTINCT_TARGETS: [&str; 4] = ["gfx908", "gfx90a", "gfx94", "gfx95"];

#[derive(Default)]
pub(super) struct Monitor {
    /// The GPUs whose load sensor has answered. Some never have one that does.
    with_sensor: Mutex<BTreeSet<PciAddress>>,
}

pub(super) struct Health {
    pub(super) readings: Vec<Reading>,
    pub(super) is_resetting: bool,
    has_counters: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sensor {
    Answers,
    /// The driver turns readers away while a reset runs.
    Resetting,
    /// The card's power management is not running.
    Stopped,
    Fails,
    /// There is no sensor, or the card is asleep and is left so.
    Unknown,
}

impl Monitor {
    pub(super) fn examine(&self, pci: &PciGpu) -> Health {
        let sensor = read_sensor(pci);
        let counters = counters(pci);
        let mut readings: Vec<_> = counters.iter().flat_map(|(block, text)| error_totals(block, text)).collect();

        let had_sensor = {
            let mut with_sensor = lock(&self.with_sensor);
            if sensor == Sensor::Answers {
                with_sensor.insert(pci.function.address);
            }
            with_sensor.contains(&pci.function.address)
        };
        // A reset that fails sends no event. It ends, and leaves shut or stopped what it should have started again.
        let is_shut = counters.iter().any(|(_, text)| text == SHUT);
        let shows_failure = |sensor| match sensor {
            Sensor::Stopped => is_shut || had_sensor,
            Sensor::Answers | Sensor::Fails => is_shut,
            Sensor::Resetting | Sensor::Unknown => false,
        };
        // A reset may have begun since the first look at the sensor, and have shut the counters.
        if shows_failure(sensor) && shows_failure(read_sensor(pci)) {
            readings.push(Reading::Fault(Reason::GpuWedged, "it has not come back from a reset"));
        }
        Health { readings, is_resetting: sensor == Sensor::Resetting, has_counters: !counters.is_empty() }
    }
}

impl Health {
    /// Tells of a GPU that should have counters, and whose errors nobody will see.
    pub(super) fn blind_spot(&self, gpu: &Gpu) -> Option<Problem> {
        let arch = gpu.arch.as_deref()?;
        let is_instinct = INSTINCT_TARGETS.iter().any(|target| arch.starts_with(target));
        (is_instinct && !self.has_counters).then(|| {
            let cause = "amdgpu shows no RAS counters for it, so its memory errors go unnoticed";
            Problem::new(Reason::ErrorCountersMissing, cause).on(gpu.pci.address)
        })
    }
}

pub(super) fn is_resetting(pci: &PciGpu) -> bool {
    read_sensor(pci) == Sensor::Resetting
}

fn read_sensor(pci: &PciGpu) -> Sensor {
    if power::is_asleep(&pci.dir) {
        return Sensor::Unknown;
    }
    match fs::read_to_string(pci.dir.join("gpu_busy_percent")) {
        Ok(text) if text.starts_with(|c: char| c.is_ascii_digit()) => Sensor::Answers,
        Ok(_) => Sensor::Unknown,
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::PERM | Errno::BUSY) => Sensor::Resetting,
            Some(Errno::OPNOTSUPP) => Sensor::Stopped,
            Some(Errno::NOENT | Errno::NODEV | Errno::ACCESS) | None => Sensor::Unknown,
            Some(_) => Sensor::Fails,
        },
    }
}

/// Each block of the chip with the text of its counters. Where the driver uses ACA, the files have other names.
fn counters(pci: &PciGpu) -> Vec<(String, String)> {
    let dir = pci.dir.join("ras");
    let read = |name: String| {
        let block = name.strip_suffix("_err_count").or_else(|| name.strip_prefix("aca_"))?;
        Some((block.to_owned(), sysfs::text(dir.join(&name)).unwrap_or_default()))
    };
    sysfs::names(&dir).into_iter().filter_map(read).collect()
}

/// A deferred error is an uncorrected one that no program has read yet. The MI300 counts its memory's errors so.
fn error_totals(block: &str, text: &str) -> Vec<Reading> {
    let fields = Fields::from(text.to_owned());
    [("ue", block.to_owned()), ("de", format!("{block} (deferred)"))]
        .into_iter()
        .filter_map(|(key, block)| Some(Reading::ErrorTotal { block, count: fields.get(key)? }))
        .collect()
}
