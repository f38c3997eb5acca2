//! GPUs that no backend would notice, because they are not a PCI function of one of the three vendors.

use std::fs;

use gpudra_model::{PciAddress, Problem, Reason, Vendor};

use crate::{Host, sysfs};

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
        problems.extend(self.soc_gpu());
        problems
    }

    fn foreign_pci_gpus(&self) -> Vec<Problem> {
        let bus = self.local("/sys/bus/pci/devices");
        let mut problems = Vec::new();
        for name in sysfs::names(&bus) {
            let number = |file: &str| sysfs::hex(bus.join(&name).join(file));
            if number("class").is_none_or(|class| class >> 8 != CLASS_3D) {
                continue;
            }
            let (Some(vendor), Ok(address)) = (number("vendor"), name.parse::<PciAddress>()) else { continue };
            if Vendor::ALL.iter().any(|known| u32::from(known.pci_vendor()) == vendor) {
                continue;
            }
            let id = format!("{vendor:04x}:{:04x}", number("device").unwrap_or_default());
            let cause = match vendor {
                MICROSOFT => {
                    format!("{id} is the virtual GPU of WSL or Hyper-V (/dev/dxg), which gpudra does not support")
                }
                _ => format!("{id} is a GPU of a vendor that gpudra does not support"),
            };
            problems.push(unsupported(cause).on(address));
        }
        problems
    }

    fn soc_gpu(&self) -> Option<Problem> {
        let drivers = self.local("/sys/bus/platform/drivers");
        let has_device = |driver: &str| {
            let mut entries = fs::read_dir(drivers.join(driver)).into_iter().flatten().flatten();
            entries.any(|entry| entry.path().join("driver").exists())
        };
        let driver = SOC_DRIVERS.into_iter().find(|driver| has_device(driver))?;
        let kind = if matches!(driver, "gk20a" | "nvgpu" | "nouveau") { "a Tegra (Jetson) GPU" } else { "a GPU" };
        Some(unsupported(format!("{driver} drives {kind} that is not on a PCI bus, which gpudra does not support")))
    }
}

fn unsupported(cause: String) -> Problem {
    Problem::new(Reason::UnsupportedGpu, cause)
}
