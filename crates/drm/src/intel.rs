//! Intel GPUs on the i915 and xe drivers.

mod activity;
mod family;
mod ioctl;
mod replies;
mod sriov;

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    sync::Mutex,
};

use gpudra_host::{Host, PciGpu, sysfs};
use gpudra_model::{
    Access, Backend, Device, DeviceNode, Gpu, Handle, Limits, Partition, Partitioning, PciAddress, PciFunction,
    Problem, Reading, Reason, Step, Survey, Usage, Vendor, Version, lock,
};
use rustix::io::Errno;

use self::{
    activity::Activity,
    ioctl::{Driver, Query},
    sriov::Sriov,
};
use crate::{
    names::ProductNames,
    nodes::{drm_nodes, missing_render_node},
    power, unknown_step,
};

const DRIVERS: [&str; 2] = ["i915", "xe"];

pub struct Intel {
    host: Host,
    names: ProductNames,
    /// Asking wakes a sleeping card, so a physical function is asked until it has answered, and no more.
    sizes: Mutex<HashMap<PciAddress, Size>>,
    activity: Activity,
    sriov: Sriov,
}

#[derive(Clone, Copy, Default)]
struct Size {
    memory: Option<u64>,
    xe_cores: Option<u32>,
}

impl Intel {
    pub fn new(host: Host) -> Self {
        Self {
            host,
            names: ProductNames::default(),
            sizes: Mutex::default(),
            activity: Activity::default(),
            sriov: Sriov::default(),
        }
    }

    fn describe(&self, pci: &PciGpu, usable: &[PciGpu], most_functions: u32) -> Gpu {
        let virtual_functions = virtual_functions(pci);
        let Size { memory, xe_cores } = self.remembered_size(pci);
        // Once it has virtual functions, they own nearly all of the card's memory.
        let partitions: Option<Vec<_>> = (!virtual_functions.is_empty()).then(|| {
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
        // Somebody may have bound functions by hand that would have got no driver by themselves.
        let max_partitions = most_functions.max(partitions.as_ref().map_or(0, |usable| usable.len() as u32));
        let has_sriov = max_partitions > 0 || partitions.is_some();
        let module = pci.function.driver.as_deref().unwrap_or_default();
        let version = sysfs::text(self.host.local(format!("/sys/module/{module}/version")));
        Gpu {
            product_name: self.names.of(&self.host, pci),
            arch: family::arch(pci.function.id.device).map(str::to_owned),
            driver_version: version.and_then(|text| Version::from_vendor(&text)),
            integrated: family::is_integrated(&pci.function),
            partitioning: if has_sriov { Partitioning::Sriov } else { Partitioning::None },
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

    fn open(&self, pci: &PciGpu) -> io::Result<File> {
        let minor = pci.render_minor.ok_or(io::ErrorKind::NotFound)?;
        File::open(self.host.local(format!("/dev/dri/renderD{minor}")))
    }

    /// xe cancels every ioctl on a wedged card. Its uevent may have come while gpudra was away, and 6.12 sends none.
    ///
    /// The driver keeps a wedged card awake, so one that sleeps is sound and is left alone.
    fn is_wedged(&self, pci: &PciGpu) -> bool {
        if pci.function.driver.as_deref() != Some("xe") || power::is_asleep(&pci.dir) {
            return false;
        }
        let reply = self.open(pci).and_then(|node| ioctl::query(&node, Driver::Xe, Query::Memory));
        reply.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::CANCELED))
    }

    fn fault(&self, pci: &PciGpu) -> Option<Reading> {
        if pci.dir.join("survivability_mode").exists() {
            return Some(Reading::Fault(Reason::GpuWedged, "it is in survivability mode"));
        }
        // The words are those of the uevent's verdict, so that a wedge which is seen both ways is told once.
        self.is_wedged(pci).then_some(Reading::Fault(Reason::GpuWedged, "its kernel driver declared it wedged"))
    }

    fn size(&self, pci: &PciGpu) -> Size {
        let driver = if pci.function.driver.as_deref() == Some("xe") { Driver::Xe } else { Driver::I915 };
        let node = self.open(pci);
        let ask = |query| {
            let reply = match &node {
                Ok(node) => ioctl::query(node, driver, query).map_err(|error| error.to_string()),
                Err(error) => Err(error.to_string()),
            };
            let address = pci.function.address;
            reply.inspect_err(|error| tracing::debug!("{address} did not answer the {query:?} query: {error}")).ok()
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
        self.sriov.forget_all_but(&bus.usable);
        for pci in &bus.usable {
            let (address, limit) = (pci.function.address, self.sriov.limit(pci));
            bus.survey.gpus.push(self.describe(pci, &bus.virtual_functions, limit.most));
            bus.survey
                .problems
                .extend(limit.cause.map(|cause| Problem::new(Reason::LayoutImpossible, cause).on(address)));
            bus.survey.readings.extend(missing_render_node(&self.host, pci));
            bus.survey.readings.extend(self.fault(pci).map(|fault| (address, fault)));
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
        self.sriov.set_count(&self.host, gpu, count.try_into().map_err(|_| unknown_step(step))?)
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
