//! AMD GPUs: the PCI bus says which exist, and the KFD topology what ROCm can do with them.

mod kfd;
mod modes;

use std::{collections::BTreeMap, sync::Mutex};

use gpudra_host::{
    Host, PciGpu,
    sysfs::{self, Fields},
};
use gpudra_model::{
    Access, Backend, Details, Device, Gpu, Handle, Limits, Partitioning, PciAddress, PciFunction, Problem, Reading,
    Step, Survey, Usage, Vendor, Version, lock,
};

use self::kfd::KfdNode;
use crate::{
    clients::Clients,
    device_file, hwmon,
    names::ProductNames,
    nodes::{drm_nodes, missing_render_node},
    unknown_step,
};

pub struct Amd {
    host: Host,
    names: ProductNames,
    /// A mode switch rebuilds the KFD topology, which is not to be read halfway.
    topology: Mutex<()>,
}

impl Amd {
    pub fn new(host: Host) -> Self {
        Self { host, names: ProductNames::default(), topology: Mutex::default() }
    }

    /// Either source may be all that there is: old cards have no KFD node, and a sandbox may show only KFD.
    fn describe(&self, function: PciFunction, pci: Option<&PciGpu>, nodes: &[KfdNode]) -> Gpu {
        let file = |name: &str| sysfs::text(pci?.dir.join(name));
        let first = nodes.first();
        let mode =
            file("current_compute_partition").map(|mode| mode.to_lowercase()).filter(|mode| mode.ends_with("px"));
        let is_partitioned = nodes.len() > 1 || mode.as_ref().is_some_and(|mode| mode != "spx");
        let available = file("available_compute_partition").filter(|modes| modes != "SPX");
        let handle = Handle::Drm {
            render_minor: pci.and_then(|pci| pci.render_minor).or_else(|| first?.render_minor),
            kfd: first.is_some(),
        };
        // On an APU the bank is what ROCm can allocate, and the VRAM only the firmware's carve-out.
        let banks = nodes.iter().filter_map(|node| node.memory).reduce(u64::saturating_add);
        let serial = file("unique_id").and_then(|id| u64::from_str_radix(&id, 16).ok()).or_else(|| first?.unique_id);
        let details = Details {
            driver_version: sysfs::text(self.host.local("/sys/module/amdgpu/version")),
            simds_per_unit: first.and_then(|node| node.simds_per_unit),
            memory_mode: file("current_memory_partition").map(|mode| mode.to_lowercase()),
            ..Details::default()
        };
        let mut gpu = Gpu {
            product_name: file("product_name").or_else(|| self.names.of(&self.host, pci?)),
            arch: first.and_then(KfdNode::gfx_target),
            uuid: serial.and_then(kfd::uuid),
            driver_version: details.driver_version.as_deref().and_then(Version::from_vendor),
            integrated: first.is_some_and(KfdNode::is_apu),
            link_group: first.and_then(|node| node.hive_id).map(|hive| hive.to_string()),
            memory: banks.or_else(|| file("mem_info_vram_total")?.parse().ok()),
            compute_units: nodes.iter().filter_map(|node| node.compute_units).reduce(u32::saturating_add),
            partitions: is_partitioned.then(|| modes::partitions(nodes, mode)),
            details,
            ..Gpu::new(function, handle)
        };
        if is_partitioned || available.is_some() {
            gpu.partitioning = Partitioning::Compute;
            // The finest mode makes a partition of each compute die.
            gpu.max_partitions = nodes.iter().map(|node| u32::from(node.dies)).sum();
            modes::add_cuts(&mut gpu, &available.unwrap_or_default());
        }
        gpu
    }
}

impl Backend for Amd {
    fn survey(&self, wanted: &dyn Fn(&PciFunction) -> bool) -> Survey {
        let _topology = lock(&self.topology);
        let bus = self.host.bus(Vendor::Amd, &["amdgpu"], wanted);
        let (mut survey, usable) = (bus.survey, [bus.usable, bus.virtual_functions].concat());
        let mut nodes: BTreeMap<PciAddress, Vec<KfdNode>> = BTreeMap::new();
        for node in kfd::gpu_nodes(&self.host) {
            nodes.entry(owner(&node, &usable)).or_default().push(node);
        }
        nodes.retain(|address, _| {
            usable.iter().any(|pci| pci.function.address == *address)
                || survey.present.iter().all(|pci| pci.address != *address)
        });

        for pci in &usable {
            let address = pci.function.address;
            survey.gpus.push(self.describe(
                pci.function.clone(),
                Some(pci),
                &nodes.remove(&address).unwrap_or_default(),
            ));
            survey.readings.extend(missing_render_node(&self.host, pci));
            survey.readings.extend(error_totals(pci).map(|reading| (address, reading)));
        }
        // Where the bus is in view, a node without a function on it is the remains of a GPU that has gone.
        if !self.host.shows_pci_bus() {
            for (address, nodes) in nodes {
                let function = PciFunction::new(address, Vendor::Amd, nodes.first().map_or(0, |node| node.device_id));
                survey.present.push(function.clone());
                survey.gpus.extend(wanted(&function).then(|| self.describe(function, None, &nodes)));
            }
        }
        survey
    }

    fn access(&self, device: &Device, limits: &Limits) -> Result<Access, Problem> {
        // The 0 counts the GPUs that the container sees.
        let mask =
            limits.mask.iter().map(|mask| format!("HSA_CU_MASK=0:{}-{}", mask.start, mask.end.saturating_sub(1)));
        Ok(Access { nodes: drm_nodes(&self.host, device)?, env: mask.collect(), ..Access::default() })
    }

    fn usage(&self, gpus: &[&Gpu]) -> Vec<Usage> {
        let clients = Clients::find(&self.host);
        let usage = |gpu: &&Gpu| {
            let device = device_file(&self.host, gpu, "");
            let number = |name| sysfs::value::<u64>(device.join(name));
            let of_system = number("mem_info_gtt_used").filter(|_| gpu.integrated).unwrap_or(0);
            Usage {
                gpu: gpu.pci.address,
                utilization: number("gpu_busy_percent").map(|percent| percent as f64 / 100.0),
                memory_used: number("mem_info_vram_used").map(|own| own.saturating_add(of_system)),
                celsius: hwmon::celsius(&device),
                watts: hwmon::watts(&device),
                processes: clients.of(gpu),
            }
        };
        gpus.iter().map(usage).collect()
    }

    fn perform(&self, gpu: &Gpu, step: &Step) -> Result<(), Problem> {
        let Step::ComputeMode(mode) = step else { return Err(unknown_step(step)) };
        let _topology = lock(&self.topology);
        sysfs::write(&device_file(&self.host, gpu, "current_compute_partition"), &mode.to_uppercase())
    }
}

/// RAS counters. One that is being reset reads as text, and gives nothing.
fn error_totals(pci: &PciGpu) -> impl Iterator<Item = Reading> {
    let dir = pci.dir.join("ras");
    sysfs::names(&dir).into_iter().filter_map(move |name| {
        let block = name.strip_suffix("_err_count")?.to_owned();
        Some(Reading::ErrorTotal { block, count: Fields::read(dir.join(name)).get("ue")? })
    })
}

/// The kernel puts a partition's index in the function bits of its address, but virtual functions have real ones.
fn owner(node: &KfdNode, on_bus: &[PciGpu]) -> PciAddress {
    let by_render_node = on_bus.iter().find(|pci| pci.render_minor.is_some() && pci.render_minor == node.render_minor);
    by_render_node.map_or(PciAddress { function: 0, ..node.address }, |pci| pci.function.address)
}
