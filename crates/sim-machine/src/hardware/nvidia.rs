use crate::{Card, Layout};

use super::{Kernel, major};

impl Kernel<'_> {
    /// Whether `/proc/devices` lists this one of the driver's names.
    pub(super) fn has_nvidia_major(&self, _name: &str) -> bool {
        self.state.machine.nvidia_driver.is_some()
    }

    pub(super) fn load_nvidia_module(&mut self) {
        let Some(driver) = &self.state.machine.nvidia_driver else { return };
        let version = driver.kernel_module_version.as_ref().unwrap_or(&driver.version);
        self.tree.text("sys/module/nvidia/version", version);
        self.tree.text("sys/module/nvidia_modeset/version", version);
        self.tree.text("proc/driver/nvidia/version", format!("NVRM version: NVIDIA UNIX Kernel Module  {version}"));
        self.nvidia_node("nvidiactl", "nvidia", 255);
        self.nvidia_node("nvidia-modeset", "nvidia", 254);
        self.nvidia_node("nvidia-uvm", "nvidia-uvm", 0);
        self.nvidia_node("nvidia-uvm-tools", "nvidia-uvm", 1);
    }

    pub(super) fn probe_nvidia(&mut self, card: &Card) {
        let minor = self.state.nvidia_minor(card);
        self.nvidia_node(&format!("nvidia{minor}"), "nvidia", minor);
        let information = format!("Bus Location: \t {}\nDevice Minor: \t {minor}", card.address);
        self.tree.text(format!("proc/driver/nvidia/gpus/{}/information", card.address), information);

        // The driver sets aside 135 minors for each GPU: 15 instances, each with one for itself and 8 for its parts.
        for instance in &card.instances {
            let dir = format!("proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{}", instance.id);
            let first = 3 + minor * 135 + instance.id * 9;
            for (file, capability) in [("access", first), ("ci0/access", first + 1)] {
                self.tree.text(format!("{dir}/{file}"), format!("DeviceFileMinor: {capability}\nDeviceFileMode: 292"));
                self.nvidia_node(&format!("nvidia-caps/nvidia-cap{capability}"), "nvidia-caps", capability);
            }
        }
    }

    fn nvidia_node(&mut self, name: &str, driver: &str, minor: u32) {
        let layout = self.state.machine.nvidia_driver.as_ref().map(|driver| driver.layout);
        let dev = if layout == Some(Layout::DriverContainer) { "run/nvidia/driver/dev" } else { "dev" };
        self.tree.node(format!("{dev}/{name}"), major(driver), minor, None);
        self.tree.link(format!("dev/char/{}:{minor}", major(driver)), format!("{dev}/{name}"));
    }
}
