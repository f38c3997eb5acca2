//! From the flags that name a machine to its backends.

use std::{
    collections::BTreeSet,
    fs,
    path::{self, Path},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, ensure};
use gpudra_drm::{Amd, Intel};
use gpudra_host::Host;
use gpudra_model::{Backend, Cluster, HealthLog, Inputs, Policy, SignalSink, Vendor};
use gpudra_nvidia::Nvidia;

use crate::cli::{DirArgs, MachineArgs};

/// In the state folder, beside the checkpoint.
pub(crate) const HEALTH_FILE: &str = "health.json";

pub(crate) struct Machine {
    pub(crate) host: Host,
    pub(crate) nvidia: Nvidia,
    amd: Amd,
    intel: Intel,
    dialects: BTreeSet<Vendor>,
}

impl Machine {
    pub(crate) fn new(host: Host, args: &MachineArgs, signals: SignalSink) -> Self {
        let nvidia = Nvidia::new(host.clone(), args.driver_root.clone(), signals);
        Self { nvidia, amd: Amd::new(host.clone()), intel: Intel::new(host.clone()), host, dialects: args.dialects() }
    }

    /// For a command that looks once, for a person, and changes nothing.
    pub(crate) fn for_a_look(args: &MachineArgs) -> Result<Self> {
        Ok(Self::for_a_person(host(args)?.untouched(), args))
    }

    /// The same, for a command that shows what containers would get.
    pub(crate) fn for_a_preview(args: &MachineArgs) -> Result<Self> {
        Ok(Self::for_a_person(host(args)?.previewed(), args))
    }

    fn for_a_person(host: Host, args: &MachineArgs) -> Self {
        let machine = Self::new(host, args, Arc::new(|_, _| ()));
        Self { nvidia: machine.nvidia.asking_without_gpus(), ..machine }
    }

    pub(crate) fn backend(&self, vendor: Vendor) -> &dyn Backend {
        match vendor {
            Vendor::Nvidia => &self.nvidia,
            Vendor::Amd => &self.amd,
            Vendor::Intel => &self.intel,
        }
    }

    /// Surveys every vendor. With `dirs`, it also takes in what a running gpudra has stored there.
    pub(crate) fn look(&self, policy: Policy, cluster: Cluster, dirs: Option<&DirArgs>) -> Inputs {
        let health = dirs.map(|dirs| stored_health(&gpudra_kubelet_plugin::state_dir(&dirs.kubelet_dir)));
        let mut inputs = Inputs::new(&self.host.boot_id(), health.unwrap_or_default(), Some(policy));
        inputs.set_cluster(cluster);
        inputs.dialects.clone_from(&self.dialects);
        let stored = dirs.map(|dirs| gpudra_kubelet_plugin::stored(&dirs.kubelet_dir, &dirs.cdi_dir));
        inputs.commitments = stored.unwrap_or_default().commitments;
        let wanted = &inputs.wants(&BTreeSet::new());
        thread::scope(|scope| {
            for survey in Vendor::ALL.map(|vendor| scope.spawn(move || (vendor, self.backend(vendor).survey(wanted)))) {
                survey.join().into_iter().for_each(|(vendor, survey)| inputs.set_survey(vendor, survey));
            }
        });
        inputs
    }
}

pub(crate) fn host(args: &MachineArgs) -> Result<Host> {
    let absolute = |dir| path::absolute(dir).context("--host-root and --host-mount cannot be empty");
    let host = Host::new(absolute(&args.host_root)?, absolute(&args.host_mount)?);
    let root = host.local("/");
    let cure = "Give --host-root as the node sees it, and --host-mount as this process sees the node's /";
    ensure!(root.is_dir(), "{} is not a folder. {cure}", root.display());
    Ok(host)
}

pub(crate) fn stored_health(state_dir: &Path) -> HealthLog {
    let Ok(bytes) = fs::read(state_dir.join(HEALTH_FILE)) else { return HealthLog::default() };
    let forgotten =
        |error: &_| tracing::warn!("{HEALTH_FILE} cannot be read, so only faults that still show count: {error}");
    serde_json::from_slice(&bytes).inspect_err(forgotten).unwrap_or_default()
}

/// What the kubelet calls its node unless told otherwise.
pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
}
