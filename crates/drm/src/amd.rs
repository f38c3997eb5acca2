//! AMD GPUs: the PCI bus says which exist, and the KFD topology what ROCm can do with them.

mod health;
mod kfd;
mod modes;
mod switch;

use std::{collections::BTreeMap, sync::Mutex};

use gpudra_host::{Host, PciGpu, sysfs};
use gpudra_model::{
    Access, Backend, Details, Device, Gpu, Handle, Limits, Partitioning, PciAddress, PciFunction, Problem, Step,
    Survey, Usage, Vendor, Version, lock,
};

use self::{
    health::Monitor,
    kfd::KfdNode,
    switch::{Owners, Switch},
};
use crate::{
    clients::Clients,
    device_file, hwmon,
    names::ProductNames,
    nodes::{drm_nodes, missing_render_node},
    power, unknown_step,
};

pub struct Amd {
    host: Host,
    names: ProductNames,
    monitor: Monitor,
    switch: Switch,
    /// A mode switch rebuilds the KFD topology, which is not to be read halfway.
    last_survey: Mutex<LastSurvey>,
}

#[derive(Default)]
struct LastSurvey {
    gpus: Vec<Gpu>,
    owners: Owners,
}

impl Amd {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            names: ProductNames::default(),
            monitor: Monitor::default(),
            switch: Switch::default(),
            last_survey: Mutex::default(),
        }
    }

    fn add_gpu(&self, survey: &mut Survey, pci: &PciGpu, nodes: &[KfdNode], last_seen: &[Gpu]) {
        let health = self.monitor.examine(pci);
        let mut gpu = self.describe(pci.function.clone(), Some(pci), nodes);
        // During a reset the driver hides a GPU's modes and id, and it has the same ones afterwards.
        if let Some(before) = last_seen.iter().find(|before| before.pci == gpu.pci && before.handle == gpu.handle)
            && *before != gpu
            && (health.is_resetting || health::is_resetting(pci))
        {
            gpu.clone_from(before);
        }
        // A partial copy of sysfs, with no bus, proves nothing by the files that it lacks.
        if self.host.shows_pci_bus() {
            survey.problems.extend(health.blind_spot(&gpu));
        }
        survey.readings.extend(missing_render_node(&self.host, pci));
        survey.readings.extend(health.readings.into_iter().map(|reading| (pci.function.address, reading)));
        survey.gpus.push(gpu);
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
        }
        gpu.set_dies(nodes.iter().map(|node| u32::from(node.dies)).sum());
        if gpu.partitioning == Partitioning::Compute {
            modes::add_cuts(&mut gpu, &available.unwrap_or_default());
        }
        gpu
    }
}

impl Backend for Amd {
    fn survey(&self, wanted: &dyn Fn(&PciFunction) -> bool) -> Survey {
        let mut last = lock(&self.last_survey);
        let bus = self.host.bus(Vendor::Amd, &["amdgpu"], wanted);
        let (mut survey, usable) = (bus.survey, [bus.usable, bus.virtual_functions].concat());
        let mut nodes: BTreeMap<PciAddress, Vec<KfdNode>> = BTreeMap::new();
        last.owners.clear();
        for node in kfd::gpu_nodes(&self.host) {
            let owner = owner(&node, &usable);
            last.owners.extend(node.gpu_id.map(|id| (id, owner)));
            nodes.entry(owner).or_default().push(node);
        }
        nodes.retain(|address, _| {
            usable.iter().any(|pci| pci.function.address == *address)
                || survey.present.iter().all(|pci| pci.address != *address)
        });

        for pci in &usable {
            self.add_gpu(&mut survey, pci, &nodes.remove(&pci.function.address).unwrap_or_default(), &last.gpus);
        }
        // Where the bus is in view, a node without a function on it is the remains of a GPU that has gone.
        if !self.host.shows_pci_bus() {
            for (address, nodes) in nodes {
                let function = PciFunction::new(address, Vendor::Amd, nodes.first().map_or(0, |node| node.device_id));
                survey.present.push(function.clone());
                survey.gpus.extend(wanted(&function).then(|| self.describe(function, None, &nodes)));
            }
        }

        let processes = switch::processes(&self.host, &last.owners);
        for gpu in survey.gpus.iter().filter(|gpu| !gpu.cuts.is_empty()) {
            survey.problems.extend(self.switch.obstacle(&self.host, gpu.pci.address, &processes));
        }
        last.gpus.clone_from(&survey.gpus);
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
            // The driver keeps these figures itself. For the rest it asks the card, which wakes it.
            let at_rest = Usage {
                gpu: gpu.pci.address,
                utilization: Some(0.0),
                memory_used: number("mem_info_vram_used").map(|own| own.saturating_add(of_system)),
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
        };
        gpus.iter().map(usage).collect()
    }

    fn perform(&self, gpu: &Gpu, step: &Step) -> Result<(), Problem> {
        let Step::ComputeMode(mode) = step else { return Err(unknown_step(step)) };
        let last = lock(&self.last_survey);
        self.switch.set_mode(&self.host, gpu, mode, &last.owners)
    }
}

/// The kernel puts a partition's index in the function bits of its address, but virtual functions have real ones.
fn owner(node: &KfdNode, on_bus: &[PciGpu]) -> PciAddress {
    let by_render_node = on_bus.iter().find(|pci| pci.render_minor.is_some() && pci.render_minor == node.render_minor);
    by_render_node.map_or(PciAddress { function: 0, ..node.address }, |pci| pci.function.address)
}
