//! GPUs that no backend would notice, because they are not a PCI function of one of the three vendors.

use std::path::Path;

use gpudra_model::{PciAddress, Problem, Reason, Vendor};

use crate::{host::Host, pci::BUS, sysfs};

/// A display controller with no display. Consoles of servers and virtual machines never have this class.
const CLASS_3D: u32 = 0x0302;
const MICROSOFT: u32 = 0x1414;
/// The kernel's drivers for the GPUs of systems on a chip. Other drivers make render nodes for no GPU at all.
const SOC_DRIVERS: [&str; 12] = [
    "adreno", "asahi", "etnaviv", "gk20a", "lima", "mali", "nouveau", "nvgpu", "panfrost", "panthor", "powervr", "v3d",
];

impl Host {
    /// One problem for each kind of GPU on this machine that gpudra cannot serve.
    pub fn unsupported_gpus(&self) -> Vec<Problem> {
        let mut problems = self.foreign_pci_gpus();
        if problems.is_empty() && self.local("/dev/dxg").exists() {
            problems.push(unsupported("WSL shows its GPU only as /dev/dxg, which gpudra does not support".into()));
        }
        if let Some(problem) = self.soc_gpu() {
            problems.push(problem);
        }
        problems
    }

    fn foreign_pci_gpus(&self) -> Vec<Problem> {
        let bus = self.local(BUS);
        let mut problems = Vec::new();
        for name in sysfs::names(&bus) {
            if let Ok(address) = name.parse::<PciAddress>()
                && let Some(problem) = foreign_pci_gpu(&bus.join(name))
            {
                problems.push(problem.on(address));
            }
        }
        problems
    }

    fn soc_gpu(&self) -> Option<Problem> {
        let drivers = self.local("/sys/bus/platform/drivers");
        let driver = SOC_DRIVERS.into_iter().find(|driver| has_device(&drivers.join(driver)))?;
        let kind = if matches!(driver, "gk20a" | "nvgpu" | "nouveau") { "a Tegra (Jetson) GPU" } else { "a GPU" };
        Some(unsupported(format!("{driver} drives {kind} that is not on a PCI bus, which gpudra does not support")))
    }
}

fn foreign_pci_gpu(dir: &Path) -> Option<Problem> {
    if sysfs::hex(dir.join("class"))? >> 8 != CLASS_3D {
        return None;
    }
    let vendor = sysfs::hex(dir.join("vendor"))?;
    if Vendor::ALL.iter().any(|known| u32::from(known.pci_vendor()) == vendor) {
        return None;
    }
    let device = sysfs::hex(dir.join("device")).unwrap_or_default();
    let id = format!("{vendor:04x}:{device:04x}");
    let cause = if vendor == MICROSOFT {
        format!("{id} is the virtual GPU of WSL or Hyper-V (/dev/dxg), which gpudra does not support")
    } else {
        format!("{id} is a GPU of a vendor that gpudra does not support")
    };
    Some(unsupported(cause))
}

/// A driver's folder has a link to each of its devices, which links back to the driver.
fn has_device(driver: &Path) -> bool {
    sysfs::names(driver).iter().any(|name| driver.join(name).join("driver").exists())
}

fn unsupported(cause: String) -> Problem {
    Problem::new(Reason::UnsupportedGpu, cause)
}
