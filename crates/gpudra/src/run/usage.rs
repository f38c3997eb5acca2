//! Asks the GPUs and the kubelet who uses what. Nothing here runs unless somebody scrapes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use gpudra_host::{Host, sysfs};
use gpudra_kubelet_plugin::{Holder, holders};
use gpudra_model::{Hardware, Inventory, Usage, Vendor};
use tokio::{sync::Mutex, task::spawn_blocking, time::timeout};

/// Well inside Prometheus's usual 10 s, so that a source that hangs costs only its own series.
const PATIENCE: Duration = Duration::from_secs(3);
/// The kubelet keeps a link here for each container: `POD_NAMESPACE_CONTAINER-ID.log`.
const CONTAINER_LOGS: &str = "/var/log/containers";

/// Namespace and name, by process id.
type Pods = BTreeMap<u32, (String, String)>;

pub(super) struct Meter {
    hardware: Arc<dyn Hardware>,
    node: Host,
    kubelet_dir: PathBuf,
    /// Held while a vendor is asked, so that one that hangs keeps one thread and no more.
    turns: [(Vendor, Arc<Mutex<()>>); 3],
}

#[derive(Default)]
pub(super) struct Readings {
    pub(super) gpus: Vec<Usage>,
    pub(super) pods: Pods,
    pub(super) holders: BTreeSet<Holder>,
    pub(super) answered: Vec<(String, bool)>,
}

impl Meter {
    pub(super) fn new(hardware: Arc<dyn Hardware>, node: Host, kubelet_dir: PathBuf) -> Self {
        Self { hardware, node, kubelet_dir, turns: Vendor::ALL.map(|vendor| (vendor, Arc::default())) }
    }

    pub(super) async fn read(&self, inventory: &Arc<Inventory>) -> Readings {
        let mut readings = Readings::default();
        if inventory.devices.is_empty() {
            return readings;
        }
        let present =
            self.turns.iter().filter(|(vendor, _)| inventory.gpus.values().any(|gpu| gpu.pci.vendor == *vendor));
        let of_vendors =
            join_all(present.map(async |(vendor, turn)| (vendor, self.ask(*vendor, turn, inventory).await)));
        let (of_vendors, of_kubelet) =
            tokio::join!(of_vendors, timeout(PATIENCE, holders(&self.node, &self.kubelet_dir)));

        for (vendor, answer) in of_vendors {
            readings.answered.push((vendor.to_string(), answer.is_some()));
            let (gpus, pods) = answer.unwrap_or_default();
            readings.gpus.extend(gpus);
            readings.pods.extend(pods);
        }
        let of_kubelet = of_kubelet.ok().and_then(|answer| answer.inspect_err(|cause| tracing::debug!("{cause}")).ok());
        readings.answered.push(("kubelet".into(), of_kubelet.is_some()));
        Readings { holders: of_kubelet.unwrap_or_default(), ..readings }
    }

    async fn ask(
        &self,
        vendor: Vendor,
        turn: &Arc<Mutex<()>>,
        inventory: &Arc<Inventory>,
    ) -> Option<(Vec<Usage>, Pods)> {
        let (hardware, node, inventory) = (Arc::clone(&self.hardware), self.node.clone(), Arc::clone(inventory));
        let ask = async {
            let turn = Arc::clone(turn).lock_owned().await;
            spawn_blocking(move || {
                let gpus: Vec<_> =
                    inventory.gpus.values().filter(|gpu| gpu.pci.vendor == vendor).map(Arc::as_ref).collect();
                let usage = hardware.backend(vendor).usage(&gpus);
                let pods =
                    pods_of(&node, usage.iter().flat_map(|usage| &usage.processes).map(|&(pid, _)| pid).collect());
                drop(turn);
                (usage, pods)
            })
            .await
        };
        timeout(PATIENCE, ask).await.ok()?.ok()
    }
}

/// A process's cgroup has its container's id in its name, and no process can choose that.
fn pods_of(node: &Host, pids: Vec<u32>) -> Pods {
    let logs = node.resolve(CONTAINER_LOGS).filter(|_| !pids.is_empty()).map(|dir| sysfs::names(node.local(dir)));
    let pod_of = |pid: u32| {
        let cgroup = sysfs::text(node.local(format!("/proc/{pid}/cgroup")))?;
        logs.iter().flatten().find_map(|log| {
            let (names, container_id) = log.strip_suffix(".log")?.rsplit_once('-')?;
            let mut names = names.split('_').map(str::to_owned);
            let (pod, namespace) = (names.next()?, names.next()?);
            (container_id.len() >= 32 && cgroup.contains(container_id)).then_some((pid, (namespace, pod)))
        })
    };
    pids.into_iter().filter_map(pod_of).collect()
}
