//! Starts the plugin's parts, and keeps the specs and the hardware in order.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use gpudra_controller::Overlap;
use gpudra_model::{DRIVER_NAME, Dialect, Hardware, Inventory, Problem, Reason, Vendor};
use kube::Client;
use prometheus_client::registry::Registry;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    cdi::{CdiDir, Presence},
    collector::{self, Suspects},
    disk::RealDisk,
    handover::Handover,
    hook::Hook,
    ledger::Ledger,
    listener::Listener,
    metrics::Metrics,
    reconfigure,
    service::Service,
};

/// How long calls in progress may take at shutdown. Kubernetes kills the pod after 30 s.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);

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

/// The plugin's ties to the rest of the process.
pub struct Wiring {
    pub client: Client,
    pub hardware: Arc<dyn Hardware>,
    /// `None` until the first survey.
    pub inventory: watch::Receiver<Option<Arc<Inventory>>>,
    /// The inventory that the scheduler sees.
    pub published: watch::Receiver<Option<Arc<Inventory>>>,
    pub overlap: watch::Receiver<Option<Overlap>>,
    /// Of two instances, both answer the kubelet, and only the leading one acts on its own.
    pub leading: watch::Receiver<bool>,
}

/// Where the checkpoint is.
pub fn state_dir(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins").join(DRIVER_NAME)
}

pub struct Plugin {
    settings: Settings,
    service: Arc<Service>,
    published: watch::Receiver<Option<Arc<Inventory>>>,
    leading: watch::Receiver<bool>,
    overlap: watch::Receiver<Option<Overlap>>,
    listeners: [Listener; 4],
    handover: Handover,
    presence: Arc<Presence>,
    ledger_problems: watch::Sender<Vec<Problem>>,
    hardware_problems: watch::Sender<Vec<Problem>>,
    waits: watch::Sender<Vec<Problem>>,
}

impl Plugin {
    pub fn new(settings: Settings, wiring: Wiring, registry: &mut Registry) -> Self {
        let Wiring { client, hardware, inventory, published, overlap, leading } = wiring;
        let (disk, state_dir) = (Arc::new(RealDisk), state_dir(&settings.kubelet_dir));
        let presence = Arc::new(Presence::new(&settings.host_mount));
        let specs = CdiDir::new(disk.clone(), settings.cdi_dir.clone(), Some(Hook::new(&state_dir)))
            .checked_by(Arc::clone(&presence));
        let service = Arc::new(Service {
            client,
            node: settings.node.clone(),
            inventory,
            ledger: Arc::new(Ledger::new(disk, state_dir, specs, hardware)),
            suspects: Suspects::default(),
            trouble: Notify::new(),
            work: TaskTracker::new(),
            metrics: Metrics::new(registry),
        });
        Self {
            listeners: Dialect::ALL.map(|dialect| Listener::new(&settings, dialect)),
            settings,
            service,
            published,
            overlap,
            leading,
            ledger_problems: watch::Sender::new(vec![Problem::new(Reason::Starting, "the GPUs are not surveyed yet")]),
            handover: Handover::default(),
            presence,
            hardware_problems: watch::Sender::default(),
            waits: watch::Sender::default(),
        }
    }

    pub fn problems(&self) -> Vec<watch::Receiver<Vec<Problem>>> {
        let of_listeners = self.listeners.iter().map(|listener| &listener.problems);
        of_listeners
            .chain([&self.ledger_problems, &self.hardware_problems, &self.waits, &self.handover.problems])
            .map(watch::Sender::subscribe)
            .collect()
    }

    /// Serves the kubelet until `stop`, then finishes the calls in progress.
    pub async fn run(self, stop: CancellationToken) {
        let when_leading = async {
            let _ = self.leading.clone().wait_for(|&leading| leading).await;
            let reconfigure = reconfigure::run(&self.service, self.published.clone(), &self.waits);
            let hardware = self.keep_doing(|ledger, _| ledger.refresh_hardware(), &self.hardware_problems);
            tokio::join!(collector::run(&self.service, &self.settings), reconfigure, hardware)
        };
        let listen = join_all(
            self.listeners.iter().map(|listener| listener.run(&self.service, self.handover.served.subscribe())),
        );
        let hand_over = self.handover.run(&self.service, &self.settings, self.overlap.clone());
        stop.run_until_cancelled(async { tokio::join!(listen, hand_over, self.keep_specs_current(), when_leading) })
            .await;
        self.service.work.close();
        if timeout(DRAIN_TIMEOUT, self.service.work.wait()).await.is_err() {
            tracing::warn!("stopping with calls in progress; the kubelet will repeat them");
        }
    }

    /// The kubelet does not prepare a running pod's claims again, but the runtime reads them at each container restart.
    async fn keep_specs_current(&self) {
        // The first survey waits for this, to know which GPUs are held.
        let _ = self.service.with_ledger(|ledger| Ok(ledger.open())).await;
        let work = |ledger: &Ledger, is_leading| if is_leading { ledger.refresh_specs() } else { ledger.open() };
        tokio::join!(self.keep_doing(work, &self.ledger_problems), self.presence.report_to(&self.service.trouble));
    }

    /// Does `work` whenever anything that it depends on may have changed. It is told whether this instance leads.
    async fn keep_doing(&self, work: fn(&Ledger, bool) -> Vec<Problem>, problems: &watch::Sender<Vec<Problem>>) {
        let (mut changes, mut leading) = (self.service.inventory.clone(), self.leading.clone());
        self.service.first_survey().await;
        loop {
            changes.mark_unchanged();
            let (is_leading, trouble) = (*leading.borrow_and_update(), self.service.trouble.notified());
            if let Ok(found) = self.service.with_ledger(move |ledger| Ok(work(ledger, is_leading))).await {
                problems.send_replace(found);
            }
            tokio::select! {
                Ok(()) = changes.changed() => {}
                Ok(()) = leading.changed() => {}
                () = trouble => {}
                () = sleep(self.settings.check_period) => {}
            }
        }
    }
}
