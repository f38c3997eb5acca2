//! Runtime power management.

use std::path::Path;

use gpudra_host::sysfs;

/// Reading this wakes nothing. Reading a sensor, or opening a node, does.
pub(crate) fn is_asleep(device: &Path) -> bool {
    matches!(sysfs::text(device.join("power/runtime_status")).as_deref(), Some("suspended" | "suspending"))
}
