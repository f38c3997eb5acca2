//! What AMD GPUs are doing.

use gpudra_host::{Host, sysfs};
use gpudra_model::{Gpu, Usage};

use crate::{clients::Clients, hwmon, power};

pub(super) fn of(host: &Host, gpus: &[&Gpu]) -> Vec<Usage> {
    let clients = Clients::find(host);
    gpus.iter().map(|gpu| of_one(host, gpu, &clients)).collect()
}

fn of_one(host: &Host, gpu: &Gpu, clients: &Clients) -> Usage {
    let device = host.pci_dir(gpu.pci.address);
    let number = |name| sysfs::value::<u64>(device.join(name));
    let system_memory = if gpu.integrated { number("mem_info_gtt_used").unwrap_or(0) } else { 0 };
    // The driver keeps these figures itself. For the rest it asks the card, which wakes it.
    let at_rest = Usage {
        gpu: gpu.pci.address,
        utilization: Some(0.0),
        memory_used: number("mem_info_vram_used").map(|own| own.saturating_add(system_memory)),
        processes: clients.of(gpu),
        ..Usage::default()
    };
    if power::is_asleep(&device) {
        return at_rest;
    }
    Usage {
        utilization: number("gpu_busy_percent").map(|percent| percent as f64 / 100.0),
        celsius: hwmon::celsius(&device),
        watts: hwmon::watts(&device),
        ..at_rest
    }
}
