//! Which of NVIDIA's modules are loaded, and with what parameters.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// By default all are loaded and have their nodes, as on a host where somebody has used CUDA since the boot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Modules {
    /// Those that wait for a program to load them.
    pub not_loaded: BTreeSet<OptionalModule>,
    /// Those that the host has no file for, so that nothing can load them.
    pub not_installed: BTreeSet<OptionalModule>,
    /// Whether nobody has made the driver's nodes in `/dev`. The kernel makes none, and nvidia-modprobe those it is told.
    pub no_nodes: bool,
    /// The nodes that nvidia-modprobe has made since then, by their names in `/dev`.
    pub nodes_made: BTreeSet<String>,
    /// Lines of `/proc/driver/nvidia/params` that differ from the driver's defaults.
    pub params: BTreeMap<String, u32>,
}

/// The modules that udev does not load when it finds a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum OptionalModule {
    NvidiaUvm,
    NvidiaModeset,
}

impl Modules {
    pub fn is_loaded(&self, module: OptionalModule) -> bool {
        !self.not_loaded.contains(&module) && !self.not_installed.contains(&module)
    }

    /// `/proc/driver/nvidia/params`, as far as it is about nodes.
    pub fn all_params(&self) -> BTreeMap<&str, u32> {
        let defaults =
            [("ModifyDeviceFiles", 1), ("DeviceFileUID", 0), ("DeviceFileGID", 0), ("DeviceFileMode", 0o666)];
        defaults.into_iter().chain(self.params.iter().map(|(name, &value)| (name.as_str(), value))).collect()
    }
}
