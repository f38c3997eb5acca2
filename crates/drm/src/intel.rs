//! Intel GPUs on the i915 and xe drivers.

mod activity;
mod family;
mod ioctl;
mod replies;

use std::{
    collections::HashMap,
    fs::{self, File},
    sync::Mutex,
};

use gpudra_host::{Host, PciGpu, sysfs};
use gpudra_model::{
    Access, Backend, Device, DeviceNode, Gpu, Handle, Limits, Partition, Partitioning, PciAddress, PciFunction,
    Problem, Reading, Reason, Step, Survey, Usage, Vendor, Version, lock,
};

use self::{
    activity::Activity,
    ioctl::{Driver, Query},
};
use crate::{
    device_file,
    names::ProductNames,
    nodes::{drm_nodes, missing_render_node},
    unknown_step,
};

const DRIVERS: [&str; 2] = ["i915", "xe"];

pub struct Intel {
    host: Host,
    names: ProductNames,
    /// Asking wakes a sleeping card, so a physical function is asked until it has answered, and no more.
    sizes: Mutex<HashMap<PciAddress, Size>>,
    activity: Activity,
}

#[derive(Clone, Copy, Default)]
struct Size {
    memory: Option<u64>,
    xe_cores: Option<u32>,
}

impl Intel {
    pub fn new(host: Host) -> Self {
        Self { host, names: ProductNames::default(), sizes: Mutex::default(), activity: Activity::default() }
    }

    fn describe(&self, pci: &PciGpu, usable: &[PciGpu]) -> Gpu {
        let virtual_functions = virtual_functions(pci);
        let Size { memory, xe_cores } = self.remembered_size(pci);
        // Once it has virtual functions, they own nearly all of the card's memory.
        let partitions = (!virtual_functions.is_empty()).then(|| {
            let partition = |&(index, address): &(u32, PciAddress)| {
                let function = usable.iter().find(|pci| pci.function.address == address)?;
                let Size { memory, xe_cores } = self.size(function);
                Some(Partition {
                    // The kernel's `virtfn0` is `vf1` everywhere else.
                    label: format!("vf-{}", index.saturating_add(1)),
                    profile: Some("vf".into()),
                    uuid: None,
                    address: Some(address),
                    memory,
                    compute_units: xe_cores,
                    handle: handle(function),
                })
            };
            virtual_functions.iter().filter_map(partition).collect()
        });
        let max_partitions = sysfs::value(pci.dir.join("sriov_totalvfs")).unwrap_or(0);
        let module = pci.function.driver.as_deref().unwrap_or_default();
        let version = sysfs::text(self.host.local(format!("/sys/module/{module}/version")));
        Gpu {
            product_name: self.names.of(&self.host, pci),
            arch: family::arch(pci.function.id.device).map(str::to_owned),
            driver_version: version.and_then(|text| Version::from_vendor(&text)),
            integrated: family::is_integrated(&pci.function),
            partitioning: if max_partitions > 0 { Partitioning::Sriov } else { Partitioning::None },
            max_partitions,
            memory,
            compute_units: xe_cores,
            partitions,
            ..Gpu::new(pci.function.clone(), handle(pci))
        }
    }

    fn remembered_size(&self, pci: &PciGpu) -> Size {
        let mut sizes = lock(&self.sizes);
        let size = sizes.entry(pci.function.address).or_default();
        if size.xe_cores.is_none() && size.memory.is_none() {
            *size = self.size(pci);
        }
        *size
    }

    fn size(&self, pci: &PciGpu) -> Size {
        let driver = if pci.function.driver.as_deref() == Some("xe") { Driver::Xe } else { Driver::I915 };
        let ask = |query| {
            let node = self.host.local(format!("/dev/dri/renderD{}", pci.render_minor?));
            File::open(&node)
                .and_then(|node| ioctl::query(&node, driver, query))
                .inspect_err(|error| tracing::debug!("{} did not answer the {query:?} query: {error}", node.display()))
                .ok()
        };
        Size {
            memory: ask(Query::Memory).and_then(|reply| replies::memory(driver, &reply)).or_else(|| sysfs_memory(pci)),
            xe_cores: ask(Query::Topology).and_then(|reply| replies::xe_cores(driver, &reply)),
        }
    }
}

impl Backend for Intel {
    fn survey(&self, wanted: &dyn Fn(&PciFunction) -> bool) -> Survey {
        let mut bus = self.host.bus(Vendor::Intel, &DRIVERS, wanted);
        for pci in &bus.usable {
            bus.survey.gpus.push(self.describe(pci, &bus.virtual_functions));
            bus.survey.readings.extend(missing_render_node(&self.host, pci));
            if pci.dir.join("survivability_mode").exists() {
                bus.survey
                    .readings
                    .push((pci.function.address, Reading::Fault(Reason::GpuWedged, "it is in survivability mode")));
            }
        }
        bus.survey
    }

    fn access(&self, device: &Device, _: &Limits) -> Result<Access, Problem> {
        let mut nodes = drm_nodes(&self.host, device)?;
        // oneCCL finds GPUs under these names. CDI cannot make links, so they are second copies of the nodes.
        let by_path = nodes.iter().zip(["render", "card"]).map(|(node, kind)| DeviceNode {
            container_path: format!("/dev/dri/by-path/pci-{}-{kind}", device.address).into(),
            ..node.clone()
        });
        nodes.extend(by_path.collect::<Vec<_>>());
        Ok(Access { nodes, ..Access::default() })
    }

    fn usage(&self, gpus: &[&Gpu]) -> Vec<Usage> {
        self.activity.usage(&self.host, gpus)
    }

    fn perform(&self, gpu: &Gpu, step: &Step) -> Result<(), Problem> {
        let &Step::VirtualFunctions(count) = step else { return Err(unknown_step(step)) };
        let file = device_file(&self.host, gpu, "sriov_numvfs");
        match sysfs::value(&file).unwrap_or(0) {
            current if current == count => Ok(()),
            // The kernel goes from one count to another only through zero.
            1.. if count > 0 => sysfs::write(&file, "0").and_then(|()| sysfs::write(&file, &count.to_string())),
            _ => sysfs::write(&file, &count.to_string()),
        }
    }
}

fn handle(pci: &PciGpu) -> Handle {
    Handle::Drm { render_minor: pci.render_minor, kfd: false }
}

fn virtual_functions(pci: &PciGpu) -> Vec<(u32, PciAddress)> {
    let address = |link| fs::read_link(link).ok()?.file_name()?.to_str()?.parse().ok();
    sysfs::numbered(&pci.dir, "virtfn").into_iter().filter_map(|(index, link)| Some((index, address(link)?))).collect()
}

/// Some xe kernels and Intel's out-of-tree i915 state the size in sysfs, which needs no right to open the card.
fn sysfs_memory(pci: &PciGpu) -> Option<u64> {
    let tiles = sysfs::numbered(&pci.dir, "tile");
    let per_tile = tiles.iter().filter_map(|(_, tile)| {
        let size = sysfs::text(tile.join("physical_vram_size_bytes"))?;
        size.strip_prefix("0x").map_or_else(|| size.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
    });
    per_tile
        .reduce(u64::saturating_add)
        .or_else(|| sysfs::value(pci.dir.join(format!("drm/card{}/lmem_total_bytes", pci.card?))))
}
