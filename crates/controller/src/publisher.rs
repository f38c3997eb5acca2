//! Keeps the API server's slices for one node equal to the inventory.

use std::{collections::BTreeSet, mem, pin::pin, sync::Arc};

use futures_util::{StreamExt, TryFutureExt};
use gpudra_model::{Cluster, Dialect, Inventory, Problem, Reason, Vendor};
use k8s_openapi::{api::resource::v1::ResourceSlice, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Api, Client, ResourceExt, api::PostParams, runtime::watcher};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

use crate::{
    ClusterWatch,
    plan::{SlicesByName, Write, in_sync, newest_generation, plan},
    relisting::relisting_watcher,
    request, resource_slices, retry_delays, watch_failure,
};

/// The vendors whose GPUs this node's slices show under another name than the one that gpudra is to give them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overlap {
    /// In slices of the vendor's own driver.
    pub by_rivals: BTreeSet<Vendor>,
    /// In gpudra's, from before a change of dialect.
    pub by_ourselves: BTreeSet<Vendor>,
}

pub struct Publisher {
    node: String,
    slices: Api<ResourceSlice>,
    cluster: watch::Receiver<Option<Cluster>>,
    doubt_features: Arc<Notify>,
    /// Makes the watches of the slices and of the Node list again.
    stale: watch::Sender<()>,
    dialects: BTreeSet<Vendor>,
    /// The API server's slices of any GPU driver for this node, from the watch and from the replies to our own writes.
    known: Option<SlicesByName>,
    relisted: SlicesByName,
    /// What we last asked for and what the server made of it. A server that rewrites a field must not cause a loop.
    settled: Option<(Vec<ResourceSlice>, SlicesByName)>,
    generation: i64,
    /// A pool whose writes were interrupted, and its generation. To begin again would burden a server that is slow.
    unfinished: Option<(Vec<ResourceSlice>, i64)>,
    /// What a dry run has shown to be acceptable, while another instance does the writing.
    rehearsed: Option<Vec<ResourceSlice>>,
    published: watch::Sender<Option<Arc<Inventory>>>,
    overlap: watch::Sender<Option<Overlap>>,
    problem: watch::Sender<Vec<Problem>>,
}

impl Publisher {
    pub fn new(client: Client, node: String, dialects: BTreeSet<Vendor>, cluster: &ClusterWatch) -> Self {
        Self {
            node,
            slices: Api::all(client),
            cluster: cluster.cluster(),
            doubt_features: Arc::clone(&cluster.doubt),
            stale: cluster.stale.clone(),
            dialects,
            overlap: watch::Sender::default(),
            known: None,
            relisted: SlicesByName::new(),
            settled: None,
            generation: 0,
            unfinished: None,
            rehearsed: None,
            published: watch::Sender::default(),
            problem: watch::Sender::new(vec![Problem::new(Reason::Starting, "the slices are not published yet")]),
        }
    }

    /// Empty while the API server has accepted the latest inventory.
    pub fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.problem.subscribe()
    }

    /// The inventory that the API server's slices show, while they are known to show one.
    pub fn published(&self) -> watch::Receiver<Option<Arc<Inventory>>> {
        self.published.subscribe()
    }

    /// `None` until the slices have been listed.
    pub fn overlap(&self) -> watch::Receiver<Option<Overlap>> {
        self.overlap.subscribe()
    }

    /// Writes only while `leading`, and runs until the inventory's sender is dropped. The slices stay, for the next
    /// instance to take over.
    pub async fn run(
        mut self,
        mut inventory: watch::Receiver<Option<Arc<Inventory>>>,
        mut leading: watch::Receiver<bool>,
    ) {
        let on_node = watcher::Config::default().fields(&format!("spec.nodeName={}", self.node));
        let mut events = pin!(relisting_watcher(self.slices.clone(), on_node, self.stale.subscribe()));
        let (mut delays, mut retry_at) = (retry_delays(), None);
        loop {
            tokio::select! {
                changed = inventory.changed() => if changed.is_err() { return },
                Ok(()) = leading.changed() => {}
                Ok(()) = self.cluster.changed() => {}
                Some(event) = events.next() => match event {
                    Ok(event) => self.observe(event),
                    Err(error) => self.watch_failed(&error),
                },
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => retry_at = None,
            }
            let current = inventory.borrow_and_update().clone().filter(|current| current.features.is_some());
            let node_uid = self.cluster.borrow_and_update().as_ref().map(|cluster| cluster.node_uid.clone());
            let (Some(current), Some(node_uid), Some(_), None) = (current, node_uid, &self.known, retry_at) else {
                continue;
            };

            let (want, is_leading) = (self.wanted(&current, node_uid), *leading.borrow_and_update());
            let outcome = if is_leading { self.reconcile(want).await } else { self.rehearse(want).await };
            let shown = (is_leading && outcome.is_ok()).then_some(current);
            self.published.send_if_modified(|published| mem::replace(published, shown) != *published);
            match &outcome {
                Ok(()) => delays = retry_delays(),
                Err(_) => {
                    // A server of a newer version wants another layout.
                    self.doubt_features.notify_one();
                    retry_at = delays.next().map(|delay| Instant::now() + delay);
                }
            }
            self.report(outcome);
        }
    }

    fn observe(&mut self, event: watcher::Event<ResourceSlice>) {
        match (event, &mut self.known) {
            (watcher::Event::InitApply(slice) | watcher::Event::Apply(slice), _)
                if Dialect::of_driver(&slice.spec.driver).is_none() => {}
            (watcher::Event::Init, _) => self.relisted.clear(),
            (watcher::Event::InitApply(slice), _) => drop(self.relisted.insert(slice.name_any(), slice)),
            (watcher::Event::InitDone, known) => *known = Some(mem::take(&mut self.relisted)),
            (watcher::Event::Apply(slice), Some(known)) if !is_outdated(&slice, known) => {
                known.insert(slice.name_any(), slice);
            }
            (watcher::Event::Delete(slice), Some(known)) if !is_outdated(&slice, known) => {
                // A kubelet deletes them when it restarts, as it does when gates change.
                known.remove(&slice.name_any()).inspect(|_| self.doubt_features.notify_one());
            }
            _ => {}
        }
        self.tell_overlap();
    }

    fn tell_overlap(&self) {
        let Some(known) = &self.known else { return };
        let mut overlap = Overlap::default();
        for spec in known.values().map(|slice| &slice.spec) {
            let vendor = Dialect::of_driver(&spec.driver).and_then(Dialect::vendor);
            match Dialect::of_pool(&spec.driver, &spec.pool.name) {
                None => overlap.by_rivals.extend(vendor.filter(|_| spec.devices.iter().flatten().next().is_some())),
                Some(Dialect::Of(vendor)) => {
                    overlap.by_ourselves.extend((!self.dialects.contains(&vendor)).then_some(vendor))
                }
                Some(Dialect::Native) => {
                    let attributes = spec.devices.iter().flatten().filter_map(|device| device.attributes.as_ref());
                    let vendors =
                        attributes.filter_map(|all| all.get("vendor")?.string.as_ref()?.parse::<Vendor>().ok());
                    overlap.by_ourselves.extend(vendors.filter(|vendor| self.dialects.contains(vendor)));
                }
            }
        }
        self.overlap.send_if_modified(|told| told.replace(overlap) != *told);
    }

    /// Once the slices are known, a broken watch changes nothing that the scheduler sees, and the watcher retries.
    fn watch_failed(&self, error: &watcher::Error) {
        let cause = watch_failure("resourceslices", error);
        if self.known.is_none() { self.report(Err(cause)) } else { tracing::warn!("{cause}") }
    }

    fn wanted(&self, inventory: &Inventory, uid: String) -> Vec<ResourceSlice> {
        let (api_version, kind, name) = ("v1".into(), "Node".into(), self.node.clone());
        let owner = OwnerReference { api_version, kind, name, uid, controller: Some(true), block_owner_deletion: None };
        let mut slices = resource_slices(&self.node, inventory);
        slices.iter_mut().for_each(|slice| slice.owner_references_mut().push(owner.clone()));
        slices
    }

    async fn reconcile(&mut self, want: Vec<ResourceSlice>) -> Result<(), String> {
        let have = self.known.get_or_insert_default();
        self.generation = self.generation.max(newest_generation(have));
        let is_resuming =
            self.unfinished.take().is_some_and(|(begun, generation)| begun == want && generation == self.generation);
        if in_sync(have, &want) || self.settled.as_ref().is_some_and(|(asked, got)| *asked == want && got == have) {
            return Ok(());
        }
        if !is_resuming {
            self.generation = self.generation.saturating_add(1);
        }
        for write in plan(have, &want, self.generation) {
            if let Err(cause) = carry_out(write, &self.slices, have, &self.stale).await {
                self.unfinished = Some((want, self.generation));
                return Err(cause);
            }
        }
        if !in_sync(have, &want) {
            // The server has dropped something, as it does when a gate has been turned off.
            self.doubt_features.notify_one();
        }
        tracing::info!(slices = want.len(), generation = self.generation, "published slices");
        self.settled = Some((want, have.clone()));
        Ok(())
    }

    /// So that an upgrade whose slices would be refused never replaces the instance that works.
    async fn rehearse(&mut self, want: Vec<ResourceSlice>) -> Result<(), String> {
        if self.rehearsed.as_ref() != Some(&want) {
            for mut slice in want.iter().cloned() {
                slice.metadata.generate_name = slice.metadata.name.take();
                let dry_run = PostParams { dry_run: true, ..PostParams::default() };
                request("create resourceslices", self.slices.create(&dry_run, &slice)).await?;
            }
            self.rehearsed = Some(want);
        }
        Ok(())
    }

    fn report(&self, outcome: Result<(), String>) {
        let problems = outcome.err().map(|cause| Problem::new(Reason::SlicesNotAccepted, cause));
        self.problem.send_replace(problems.into_iter().collect());
    }
}

async fn carry_out(
    write: Write,
    slices: &Api<ResourceSlice>,
    have: &mut SlicesByName,
    stale: &watch::Sender<()>,
) -> Result<(), String> {
    let options = PostParams::default();
    // Not Found and Conflict mean that the server has something else than the watch has shown.
    let check_watch = |error: &kube::Error| {
        if matches!(error, kube::Error::Api(status) if [404, 409].contains(&status.code)) {
            stale.send_replace(());
        }
    };
    let written = match write {
        Write::Create(slice) => {
            request("create resourceslices", slices.create(&options, &slice).inspect_err(check_watch)).await?
        }
        Write::Replace(slice) => {
            request(
                "update resourceslices",
                slices.replace(&slice.name_any(), &options, &slice).inspect_err(check_watch),
            )
            .await?
        }
        Write::Delete(name) => {
            let deletion = async {
                match slices.delete(&name, &Default::default()).await {
                    Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                    deleted => deleted.map(drop),
                }
            };
            request("delete resourceslices", deletion).await?;
            have.remove(&name);
            return Ok(());
        }
    };
    have.insert(written.name_any(), written);
    Ok(())
}

/// The watch lags behind the replies to our own writes.
fn is_outdated(event: &ResourceSlice, known: &SlicesByName) -> bool {
    let version = |slice: &ResourceSlice| slice.resource_version()?.parse::<u128>().ok();
    version(event).zip(known.get(&event.name_any()).and_then(version)).is_some_and(|(event, known)| event < known)
}
