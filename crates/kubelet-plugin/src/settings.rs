use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use gpudra_model::{DRIVER_NAME, Vendor};

pub struct Settings {
    /// The kubelet's root folder, which has the same path for the kubelet and for us.
    pub kubelet_dir: PathBuf,
    pub cdi_dir: PathBuf,
    /// Where this process sees the node's `/`.
    pub host_mount: PathBuf,
    pub node: String,
    /// The vendors whose GPUs are offered in their own dialect.
    pub dialects: BTreeSet<Vendor>,
    /// Gives this process sockets of its own, so that two can overlap during an upgrade.
    pub instance: Option<String>,
    /// How often the CDI specs are checked when nothing is known to have changed.
    pub check_period: Duration,
}

impl Settings {
    /// What the names of this process's sockets end in.
    pub(crate) fn instance_suffix(&self) -> String {
        match &self.instance {
            Some(id) => format!("-{:08x}", crc32fast::hash(id.as_bytes())),
            None => String::new(),
        }
    }
}

/// Where the checkpoint is.
pub fn state_dir(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins").join(DRIVER_NAME)
}
