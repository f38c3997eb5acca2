//! Keeps the API server's slices for one node equal to the inventory.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
};

use futures_util::StreamExt;
use gpudra_model::{Cluster, Inventory, Pool, Problem, Reason, Vendor, cause_chain};
use k8s_openapi::{api::resource::v1::ResourceSlice, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, PostParams},
    runtime::watcher,
};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until},
};

use crate::{
    cluster::ClusterWatch,
    known_slices::{Change, KnownSlices},
    overlap::Overlap,
    relisting::relisting_watcher,
    request::{RequestError, bounded_request},
    retry::Backoff,
    servable::{objection_to_taking_over, withhold_unregistered},
    slices::{admin_slices, give_same_slices, own_pool, resource_slices},
    writes::{SlicesByName, Write, in_sync, is_one_write_away, newest_generation, writes_for},
};

pub struct Publisher {
    node: String,
    api: Api<ResourceSlice>,
    cluster: watch::Receiver<Option<Cluster>>,
    redetect_features: Arc<Notify>,
    relist: watch::Sender<()>,
    dialects: BTreeSet<Vendor>,
    has_admin_pool: bool,
    /// The pools whose driver names the kubelet has registered.
    registered: watch::Receiver<BTreeSet<Pool>>,
    /// The last round has left out a pool for want of that.
    awaits_kubelet: bool,
    known: KnownSlices,
    /// What the last round achieved. `None` if it failed, or if the server's slices have changed since.
    achieved: Option<Goal>,
    /// What the last update asked for and what the server made of it, if the two differ. Without this record, a server
    /// that rewrites a field would cause an update in every round.
    last_update: Option<(Vec<ResourceSlice>, SlicesByName)>,
    progress: BTreeMap<Pool, Progress>,
    /// What a dry run has shown to be acceptable, while another instance does the writing.
    last_dry_run: Option<Vec<ResourceSlice>>,
    published: watch::Sender<Option<Arc<Inventory>>>,
    overlap: watch::Sender<Option<Overlap>>,
    can_take_over: watch::Sender<bool>,
    problems: watch::Sender<Vec<Problem>>,
}

/// How far the writing of one pool has come.
#[derive(Default)]
struct Progress {
    generation: i64,
    /// An update that was interrupted, and its generation. To begin it again would burden a server that is slow.
    unfinished_update: Option<(Vec<ResourceSlice>, i64)>,
}

/// Everything that decides what a round has to do, apart from the server's slices.
struct Goal {
    inventory: Arc<Inventory>,
    node_uid: String,
    is_leading: bool,
    registered: BTreeSet<Pool>,
}

impl Goal {
    fn needs_same_work_as(&self, other: &Self) -> bool {
        self.node_uid == other.node_uid
            && self.is_leading == other.is_leading
            && self.registered == other.registered
            && (Arc::ptr_eq(&self.inventory, &other.inventory) || give_same_slices(&self.inventory, &other.inventory))
    }
}

impl Publisher {
    pub fn new(client: Client, node: String, dialects: BTreeSet<Vendor>, cluster: &ClusterWatch) -> Self {
        Self {
            node,
            api: Api::all(client),
            cluster: cluster.cluster(),
            redetect_features: Arc::clone(&cluster.redetect_features),
            relist: cluster.relist.clone(),
            dialects,
            has_admin_pool: false,
            registered: watch::channel(Pool::all().collect()).1,
            awaits_kubelet: false,
            known: KnownSlices::default(),
            achieved: None,
            last_update: None,
            progress: BTreeMap::new(),
            last_dry_run: None,
            published: watch::Sender::default(),
            overlap: watch::Sender::default(),
            can_take_over: watch::Sender::default(),
            problems: watch::Sender::new(vec![Problem::new(Reason::Starting, "the slices are not published yet")]),
        }
    }

    /// Has a new pool wait until its driver name is among those that the kubelet has `registered`.
    pub fn waiting_for(self, registered: watch::Receiver<BTreeSet<Pool>>) -> Self {
        Self { registered, ..self }
    }

    pub fn with_admin_pool(self) -> Self {
        Self { has_admin_pool: true, ..self }
    }

    /// While another instance leads: whether the API server would accept this one's slices, and it reaches every GPU
    /// that the leader offers.
    pub fn can_take_over(&self) -> watch::Receiver<bool> {
        self.can_take_over.subscribe()
    }

    /// Empty while the API server has accepted the latest inventory.
    pub fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.problems.subscribe()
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
        let mut events = pin!(relisting_watcher(self.api.clone(), on_node, self.relist.subscribe()));
        let mut backoff = Backoff::new();
        let mut retry_at = None;
        loop {
            tokio::select! {
                changed = inventory.changed() => if changed.is_err() { return },
                Ok(()) = leading.changed() => {}
                Ok(()) = self.cluster.changed() => {}
                Ok(()) = self.registered.changed() => {}
                Some(event) = events.next() => match event {
                    Ok(event) => self.observe(event),
                    Err(error) => self.watch_failed(error),
                },
                () = sleep_until(retry_at.unwrap_or_else(Instant::now)), if retry_at.is_some() => retry_at = None,
            }
            if retry_at.is_some() {
                continue;
            }
            let Some(goal) = self.next_goal(&mut inventory, &mut leading) else { continue };
            match self.reach(&goal).await {
                Ok(()) => {
                    backoff.reset();
                    self.report_success(&goal);
                    self.achieved = Some(goal);
                }
                Err(error) => {
                    retry_at = Some(Instant::now() + backoff.next_delay());
                    self.set_published(None);
                    self.report(&error);
                    self.achieved = None;
                    // The server may have been upgraded to a version that wants another layout of slices.
                    self.redetect_features.notify_one();
                }
            }
        }
    }

    /// `None` until the inventory, the Node and the server's slices are all known.
    fn next_goal(
        &mut self,
        inventory: &mut watch::Receiver<Option<Arc<Inventory>>>,
        leading: &mut watch::Receiver<bool>,
    ) -> Option<Goal> {
        let inventory = inventory.borrow_and_update().clone()?;
        let node_uid = self.cluster.borrow_and_update().as_ref()?.node_uid.clone();
        if inventory.features.is_none() || self.known.get().is_none() {
            return None;
        }
        let is_leading = *leading.borrow_and_update();
        let registered = self.registered.borrow_and_update().clone();
        Some(Goal { inventory, node_uid, is_leading, registered })
    }

    async fn reach(&mut self, goal: &Goal) -> Result<(), RequestError> {
        if self.achieved.as_ref().is_some_and(|achieved| achieved.needs_same_work_as(goal)) {
            return Ok(());
        }
        let mut want = self.wanted_slices(goal);
        if !goal.is_leading {
            return self.dry_run(want).await;
        }
        self.awaits_kubelet =
            self.known.get().is_some_and(|have| withhold_unregistered(&mut want, have, &goal.registered));
        let outcome = self.update(want).await;
        self.update_overlap();
        outcome
    }

    fn observe(&mut self, event: watcher::Event<ResourceSlice>) {
        let change = self.known.observe(event);
        if change == Change::Deleted {
            // A kubelet deletes its node's slices when it restarts, and a change of gates needs such a restart.
            self.redetect_features.notify_one();
        }
        if change != Change::Nothing {
            self.achieved = None;
            self.update_overlap();
        }
    }

    /// Once the slices are known, a broken watch changes nothing that the scheduler sees, and the watcher retries.
    fn watch_failed(&self, error: watcher::Error) {
        let error = RequestError::of_watch("resourceslices", error);
        if self.known.get().is_none() {
            self.report(&error);
        } else {
            tracing::warn!("{}", cause_chain(&error));
        }
    }

    /// The Node owns the slices, so that they go when it goes.
    fn wanted_slices(&self, goal: &Goal) -> Vec<ResourceSlice> {
        let owner = OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.node.clone(),
            uid: goal.node_uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        };
        let mut slices = resource_slices(&self.node, &goal.inventory);
        if self.has_admin_pool {
            slices.extend(admin_slices(&self.node, &goal.inventory));
        }
        for slice in &mut slices {
            slice.owner_references_mut().push(owner.clone());
        }
        slices
    }

    async fn update(&mut self, want: Vec<ResourceSlice>) -> Result<(), RequestError> {
        let Some(have) = self.known.get() else { return Ok(()) };
        if self.last_update.as_ref().is_some_and(|(asked, got)| *asked == want && got == have) {
            return Ok(());
        }
        self.last_update = None;
        let mut is_as_asked = true;
        for pool in Pool::all() {
            let of_pool = want.iter().filter(|slice| own_pool(slice) == Some(pool));
            is_as_asked &= self.update_pool(pool, of_pool.cloned().collect()).await?;
        }
        if !is_as_asked {
            // The server has dropped a field, as it does when a gate has been turned off.
            self.redetect_features.notify_one();
            self.last_update = Some((want, self.known.get().cloned().unwrap_or_default()));
        }
        Ok(())
    }

    /// Each pool has its own generation, so a change to one rewrites no other. Gives whether the server now has
    /// exactly what is wanted.
    async fn update_pool(&mut self, pool: Pool, want: Vec<ResourceSlice>) -> Result<bool, RequestError> {
        let have = self.known.of_driver(pool.driver_name());
        let progress = self.progress.entry(pool).or_default();
        progress.generation = progress.generation.max(newest_generation(&have));
        let unfinished = progress.unfinished_update.take();
        if in_sync(&have, &want) {
            return Ok(true);
        }
        let is_resuming = unfinished.is_some_and(|(begun, at)| begun == want && at == progress.generation);
        if is_one_write_away(&have, &want) {
            progress.generation = newest_generation(&have);
        } else if !is_resuming {
            progress.generation = progress.generation.saturating_add(1);
        }
        let generation = progress.generation;

        for write in writes_for(&have, &want, generation) {
            if let Err(error) = self.carry_out(write).await {
                if error.is_not_found() || error.is_conflict() {
                    // The server has something else than the watch has shown.
                    self.relist.send_replace(());
                }
                self.progress.insert(pool, Progress { generation, unfinished_update: Some((want, generation)) });
                return Err(error);
            }
        }

        tracing::info!(driver = pool.driver_name(), slices = want.len(), generation, "published slices");
        Ok(in_sync(&self.known.of_driver(pool.driver_name()), &want))
    }

    async fn carry_out(&mut self, write: Write) -> Result<(), RequestError> {
        let options = PostParams::default();
        match write {
            Write::Create(slice) => {
                let created = bounded_request("create resourceslices", self.api.create(&options, &slice)).await?;
                self.known.insert(created);
            }
            Write::Replace(slice) => {
                let name = slice.name_any();
                let updated =
                    bounded_request("update resourceslices", self.api.replace(&name, &options, &slice)).await?;
                self.known.insert(updated);
            }
            Write::Delete(name) => {
                let options = DeleteParams::default();
                match bounded_request("delete resourceslices", self.api.delete(&name, &options)).await {
                    Err(error) if !error.is_not_found() => return Err(error),
                    _ => self.known.remove(&name),
                }
            }
        }
        Ok(())
    }

    /// Keeps an instance whose slices would be refused from becoming Ready, so that it never replaces one that works.
    async fn dry_run(&mut self, want: Vec<ResourceSlice>) -> Result<(), RequestError> {
        if self.last_dry_run.as_ref() == Some(&want) {
            return Ok(());
        }
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        for slice in &want {
            match bounded_request("create resourceslices", self.api.create(&dry_run, slice)).await {
                Err(error) if !error.is_conflict() => return Err(error),
                // The leading instance's slices have these names. The server looks at that last, so it has no other objection.
                _ => {}
            }
        }
        self.last_dry_run = Some(want);
        Ok(())
    }

    fn update_overlap(&self) {
        let overlap = self.known.get().map(|known| Overlap::find(known.values(), &self.dialects));
        if *self.overlap.borrow() != overlap {
            self.overlap.send_replace(overlap);
        }
    }

    fn set_published(&self, inventory: Option<Arc<Inventory>>) {
        // By identity, since an inventory is replaced only when it has changed, and to compare two is slow.
        let is_same = self.published.borrow().as_ref().map(Arc::as_ptr) == inventory.as_ref().map(Arc::as_ptr);
        if !is_same {
            self.published.send_replace(inventory);
        }
    }

    fn report_success(&self, goal: &Goal) {
        let problem = if goal.is_leading {
            self.awaits_kubelet.then(|| Problem::new(Reason::Starting, "the slices wait for the kubelet's call"))
        } else {
            self.known.get().and_then(|have| objection_to_taking_over(have, &goal.inventory))
        };
        self.set_published((goal.is_leading && problem.is_none()).then(|| Arc::clone(&goal.inventory)));
        self.set_problems(Vec::from_iter(problem));
    }

    fn report(&self, error: &RequestError) {
        self.set_problems(vec![Problem::new(Reason::SlicesNotAccepted, cause_chain(error))]);
    }

    fn set_problems(&self, problems: Vec<Problem>) {
        if *self.problems.borrow() != problems {
            self.can_take_over.send_replace(problems.is_empty());
            self.problems.send_replace(problems);
        }
    }
}
