//! Keeps the inventory current. Each vendor has a thread, so one that hangs holds up no other.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{
        Arc, Condvar, Mutex, PoisonError, Weak,
        mpsc::{self, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use gpudra_host::{
    Host, replace_file,
    uevent::{Uevent, Uevents},
};
use gpudra_model::{
    Backend, Cluster, Commitment, Hardware, HealthLog, Inputs, Inventory, Obstacles, PciAddress, Policy, Problem,
    Reason, Signal, Survey, Vendor, lock,
};
use tokio::sync::watch;

use crate::{
    cli::MachineArgs,
    machine::{self, HEALTH_FILE, Machine},
    policy_file::{POLL_PERIOD, PolicyFile},
};

/// How long the first survey waits to hear from the cluster, which may want a driver left alone.
const CLUSTER_PATIENCE: Duration = Duration::from_secs(3);
/// A survey that takes longer is reported, and the other vendors go on without it.
const SURVEY_PATIENCE: Duration = Duration::from_secs(30);
/// Uevents come in bursts.
const BURST: Duration = Duration::from_millis(50);

pub(super) struct Surveyor {
    machine: Machine,
    boot_id: String,
    health_file: PathBuf,
    state: Mutex<State>,
    state_changed: Condvar,
    /// Held for the length of a survey, so that an older one never overwrites a newer one.
    turns: BTreeMap<Vendor, Mutex<()>>,
    wakers: BTreeMap<Vendor, SyncSender<()>>,
    inventory: watch::Sender<Option<Arc<Inventory>>>,
    problems: watch::Sender<Vec<Problem>>,
}

#[derive(Default)]
struct State {
    inputs: Inputs,
    saved_health: HealthLog,
    /// `None` until the checkpoint has been read.
    held: Option<BTreeSet<PciAddress>>,
    heard_from_cluster: bool,
    surveying_since: BTreeMap<Vendor, Instant>,
    policy_problem: Option<Problem>,
    save_problem: Option<Problem>,
}

impl State {
    /// Stands in for a survey that does not end, until it does.
    fn give_up_on(&mut self, vendor: Vendor) {
        if self.surveying_since.remove(&vendor).is_none() {
            return;
        }
        let Survey { present, gpus, .. } = self.inputs.survey(vendor).cloned().unwrap_or_default();
        let stuck = Problem::new(Reason::SurveyStuck, format!("reading the {vendor} GPUs does not end"));
        let mut problems: Vec<_> = gpus.iter().map(|gpu| stuck.clone().on(gpu.pci.address)).collect();
        problems.extend(gpus.is_empty().then_some(stuck));
        self.inputs.set_survey(vendor, Survey { present, problems, ..Survey::default() });
    }
}

impl Surveyor {
    pub(super) fn start(args: &MachineArgs, state_dir: PathBuf, period: Duration) -> Result<Arc<Self>> {
        let (host, policy_file) =
            (machine::host(args)?, args.config.clone().map(|path| PolicyFile::open(path, &state_dir)));
        let (policy, policy_problem) =
            policy_file.as_ref().map_or((Some(Policy::default()), None), PolicyFile::current);
        let mut inputs = Inputs::new(&host.boot_id(), machine::stored_health(&state_dir), policy);
        (inputs.dialects, inputs.obstacles) = (args.dialects(), None);
        let (wakers, alarms): (BTreeMap<_, _>, Vec<_>) = Vendor::ALL
            .into_iter()
            .map(|vendor| (vendor, mpsc::sync_channel(1)))
            .map(|(vendor, (wake, alarm))| ((vendor, wake), (vendor, alarm)))
            .unzip();

        let surveyor = Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let signals =
                Arc::new(move |gpu, signal| this.upgrade().into_iter().for_each(|this| this.signal(gpu, signal)));
            Self {
                boot_id: host.boot_id(),
                machine: Machine::new(host, args, signals),
                health_file: state_dir.join(HEALTH_FILE),
                state: Mutex::new(State {
                    saved_health: inputs.health().clone(),
                    inputs,
                    policy_problem,
                    ..State::default()
                }),
                state_changed: Condvar::new(),
                turns: Vendor::ALL.map(|vendor| (vendor, Mutex::default())).into(),
                wakers,
                inventory: watch::Sender::default(),
                problems: watch::Sender::default(),
            }
        });
        for (vendor, alarm) in alarms {
            surveyor.spawn(&format!("survey-{vendor}"), move |this| {
                this.wait_until_informed();
                loop {
                    let _ = alarm.try_recv();
                    let started = Instant::now();
                    this.resurvey(vendor);
                    if alarm.recv_timeout(period.saturating_sub(started.elapsed()).max(period / 2)).is_ok() {
                        thread::sleep(BURST);
                    }
                }
            })?;
        }
        surveyor.spawn("uevents", Self::follow_uevents)?;
        surveyor.spawn("policy", |this| this.follow_policy_and_clock(policy_file))?;
        Ok(surveyor)
    }

    /// `None` until every vendor has reported, so that a restart does not withdraw devices for a moment.
    pub(super) fn subscribe(&self) -> watch::Receiver<Option<Arc<Inventory>>> {
        self.inventory.subscribe()
    }

    pub(super) fn host(&self) -> &Host {
        &self.machine.host
    }

    pub(super) fn problems(&self) -> watch::Receiver<Vec<Problem>> {
        self.problems.subscribe()
    }

    pub(super) async fn follow(
        self: &Arc<Self>,
        mut cluster: watch::Receiver<Option<Cluster>>,
        mut failures: watch::Receiver<Vec<Problem>>,
    ) {
        while tokio::select! { changed = cluster.changed() => changed, changed = failures.changed() => changed }.is_ok()
        {
            let (this, news, has_failed) =
                (Arc::clone(self), cluster.borrow_and_update().clone(), !failures.borrow().is_empty());
            let _ = tokio::task::spawn_blocking(move || this.hear(news, has_failed)).await;
        }
    }

    fn hear(&self, cluster: Option<Cluster>, has_failed: bool) {
        let is_news = cluster.is_some() && lock(&self.state).inputs.cluster() != cluster.as_ref();
        if is_news || has_failed {
            self.update(|state| {
                state.heard_from_cluster = true;
                if let Some(cluster) = cluster {
                    state.inputs.set_cluster(cluster);
                    self.wake_all();
                }
            });
        }
    }

    fn signal(&self, gpu: PciAddress, signal: Signal) {
        if let Signal::Xid(xid) = signal {
            tracing::info!(gpu = gpu.gpu_name(), "XID {xid}");
        }
        self.update(|state| state.inputs.signal(gpu, signal));
        self.wake_all();
    }

    fn follow_uevents(&self) {
        match Uevents::subscribe() {
            Ok(events) => events.for_each(|Uevent(about)| {
                about.map_or_else(|| self.wake_all(), |(gpu, signal)| self.signal(gpu, signal))
            }),
            Err(error) => tracing::warn!("no uevents, so changes show only at each rescan: {error}"),
        }
    }

    fn follow_policy_and_clock(&self, mut file: Option<PolicyFile>) {
        loop {
            thread::sleep(if file.is_some() { POLL_PERIOD } else { SURVEY_PATIENCE / 6 });
            if let Some((policy, problem)) = file.as_mut().and_then(|file| file.poll().then(|| file.current())) {
                self.update(|state| {
                    if problem.is_none() {
                        tracing::info!("took a new policy");
                        state.inputs.policy = policy;
                    }
                    state.policy_problem = problem;
                });
                self.wake_all();
            }
            let overdue = |(&vendor, since): (&Vendor, &Instant)| (since.elapsed() > SURVEY_PATIENCE).then_some(vendor);
            let stuck = lock(&self.state).surveying_since.iter().find_map(overdue);
            stuck.into_iter().for_each(|vendor| self.update(|state| state.give_up_on(vendor)));
        }
    }

    fn wait_until_informed(&self) {
        let state = self.state_changed.wait_while(lock(&self.state), |state| state.held.is_none());
        let state = state.unwrap_or_else(PoisonError::into_inner);
        drop(self.state_changed.wait_timeout_while(state, CLUSTER_PATIENCE, |state| !state.heard_from_cluster));
    }

    /// Changes the inputs, and brings everything that follows from them up to date before it returns.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *lock(&self.state);
        change(state);
        self.state_changed.notify_all();
        if *state.inputs.health() != state.saved_health {
            let saved = serde_json::to_vec(state.inputs.health())
                .map_err(Into::into)
                .and_then(|bytes| replace_file(&self.health_file, &bytes, 0o600));
            let failure = |error| {
                Problem::new(
                    Reason::CheckpointUnusable,
                    format!("cannot write {}: {error}", self.health_file.display()),
                )
            };
            state.save_problem = saved.map(|()| state.saved_health = state.inputs.health().clone()).err().map(failure);
        }
        if Vendor::ALL.iter().all(|&vendor| state.inputs.survey(vendor).is_some()) {
            let inventory = Some(Arc::new(state.inputs.inventory()));
            if *self.inventory.borrow() != inventory {
                self.inventory.send_replace(inventory);
            }
        }
        let problems = state.policy_problem.iter().chain(&state.save_problem).cloned().collect();
        self.problems.send_if_modified(|current| std::mem::replace(current, problems) != *current);
    }

    fn wake_all(&self) {
        self.wakers.values().for_each(|waker| _ = waker.try_send(()));
    }

    fn spawn(self: &Arc<Self>, name: &str, work: impl FnOnce(&Self) + Send + 'static) -> std::io::Result<()> {
        let this = Arc::clone(self);
        thread::Builder::new().name(name.into()).spawn(move || work(&this)).map(drop)
    }
}

impl Hardware for Surveyor {
    fn backend(&self, vendor: Vendor) -> &dyn Backend {
        self.machine.backend(vendor)
    }

    fn inventory(&self) -> Arc<Inventory> {
        self.inventory.borrow().clone().unwrap_or_default()
    }

    fn resurvey(&self, vendor: Vendor) {
        let _turn = self.turns.get(&vendor).map(lock);
        let wanted = {
            let state = &mut *lock(&self.state);
            state.surveying_since.insert(vendor, Instant::now());
            let held = state.held.clone().unwrap_or_default();
            if vendor == Vendor::Nvidia {
                self.machine.nvidia.set_aside(&self.inventory().awaiting_reset() - &held);
            }
            state.inputs.wants(&held)
        };
        let survey = self.backend(vendor).survey(&wanted);
        self.update(|state| {
            state.surveying_since.remove(&vendor);
            state.inputs.set_survey(vendor, survey);
        });
    }

    fn commit(&self, commitments: &BTreeMap<PciAddress, Commitment>, held: BTreeSet<PciAddress>) {
        // Most calls change no commitment, and are in the path of a pod's start.
        let mut state = lock(&self.state);
        if state.held.is_some() && state.inputs.commitments == *commitments {
            state.held = Some(held);
        } else {
            drop(state);
            self.update(|state| (state.inputs.commitments, state.held) = (commitments.clone(), Some(held)));
        }
    }

    fn obstruct(&self, obstacles: Obstacles, is_complete: bool) {
        self.update(|state| state.inputs.obstruct(obstacles, is_complete));
    }

    fn boot_id(&self) -> &str {
        &self.boot_id
    }
}
