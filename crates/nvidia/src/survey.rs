//! Asks NVML about all the GPUs that the PCI bus has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use gpudra_model::{Attention, Findings, Observation, PciAddress, PciFunction, Problem, Reason, Vendor};

use crate::{
    connection::Connection,
    installation::Installation,
    nodes,
    overview::{Links, Overview},
    serving::{self, Readiness},
    session::Session,
    unsupported,
    verdict::{self, Verdict},
    worker::{CallError, DescribeSystem, Locate, SystemFacts},
};

/// No machine has more. It bounds what a confused library can make us do.
const MAX_GPUS: u32 = 256;
/// A library that has given up on a GPU may not notice its return, so it is loaded afresh this often.
const SECOND_CHANCE: Duration = Duration::from_secs(60);
/// How long a daemon's survey waits for NVML's init, before it lets the node's other GPUs be published.
const INIT_WAIT: Duration = Duration::from_secs(15);
/// An init brings up one GPU after the other. It is called a failure once it has taken this long for each, and once more.
const INIT_TIME_PER_GPU: Duration = Duration::from_secs(20);
/// Even then its worker is kept for this long, because ending it lets the GPUs that are up shut down again.
const INIT_LIMIT: Duration = Duration::from_secs(900);

pub(crate) type Functions = BTreeMap<PciAddress, PciFunction>;

/// Whom the surveys are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    /// It surveys again and again, so a slow init can be left to a later survey.
    Daemon,
    /// A command surveys once, and sees a slow init through.
    Person,
}

pub(crate) struct Survey<'a> {
    pub(crate) connection: &'a Connection,
    pub(crate) driver: &'a Installation,
    pub(crate) attention: &'a dyn Fn(&PciFunction) -> Attention,
    pub(crate) audience: Audience,
}

impl Survey<'_> {
    /// Adds an observation of each of `gpus` to `findings`. An error holds for all of them.
    ///
    /// Where the PCI bus is hidden, the GPUs that NVML lists are added to `gpus` first.
    pub(crate) fn run(&self, gpus: &mut Functions, findings: &mut Findings) -> Result<Arc<Overview>, Problem> {
        let main = self.connection.workers.main();
        let earlier_problems = findings.problems.len();
        let outcome = self.run_once(gpus, findings);
        if !main.is_some_and(|main| main.worker.has_ended()) {
            return outcome;
        }
        // Asking again at once keeps the GPUs from being out until the next survey.
        tracing::warn!("the NVML worker has ended in the middle of a survey, so a new one is asked");
        self.connection.workers.end_main();
        findings.problems.truncate(earlier_problems);
        self.run_once(gpus, findings)
    }

    fn run_once(&self, gpus: &mut Functions, findings: &mut Findings) -> Result<Arc<Overview>, Problem> {
        let workers = &self.connection.workers;
        nodes::make_nodes_for_nvml(&workers.host);
        let previous = workers.main();
        if previous.is_none() {
            self.connection.forget_settings();
        }

        let brief = gpus.values().filter(|pci| (self.attention)(pci) == Attention::Brief);
        let mut verdicts = self.connection.aside.survey(workers, &brief.map(|pci| pci.address).collect());
        let open = gpus.keys().copied().filter(|gpu| !verdicts.contains_key(gpu)).collect();
        let session = workers.main_for(&open).map_err(|error| self.give_up(&error))?;
        self.await_init(&session)?;
        let system = session.worker.ask(DescribeSystem {}).map_err(|error| self.give_up(&error))?;
        if !workers.host.shows_pci_bus() {
            gpus.extend(self.locate(&session, &system, findings));
        }

        let served = self.ask_main_worker(&session, gpus, &mut verdicts)?;
        if let Some(previous) = previous {
            workers.dismiss(previous);
        }

        // A worker that is about to be replaced may still count a GPU that has gone.
        if session.scope.has_same_gpus(&workers.gpus()) {
            unsupported::check_count(system.gpu_count, findings);
        }
        let readiness = self.check_host(&system, &verdicts, findings);
        // The last facts count, so that a GPU which does not answer for a moment renames no group.
        let ends = gpus.keys().filter_map(|&gpu| workers.last_facts(gpu, |facts| (gpu, facts.nvlinks.clone())));
        let links = Links::new(ends.collect());
        let overview = Overview { driver: self.driver.clone(), system, readiness, links, served };
        for pci in gpus.values() {
            if let Some(verdict) = verdicts.remove(&pci.address) {
                findings.add(pci.clone(), overview.observation(pci, verdict));
            }
        }
        Ok(Arc::new(overview))
    }

    /// Adds a verdict for each of `gpus` that has none yet. Gives those that the worker was asked about.
    fn ask_main_worker(
        &self,
        session: &Session,
        gpus: &Functions,
        verdicts: &mut BTreeMap<PciAddress, Verdict>,
    ) -> Result<BTreeSet<PciAddress>, Problem> {
        let undecided = gpus.keys().copied().filter(|gpu| !verdicts.contains_key(gpu));
        let (hidden, served): (Vec<_>, Vec<_>) = undecided.partition(|&gpu| session.scope.lacks(gpu));
        // Such a GPU is on its way back, and the worker that will open it has not taken over yet.
        for gpu in hidden {
            let problem = Problem::new(Reason::NvmlStarting, "NVML is being started again to take it in");
            verdicts.insert(gpu, Verdict::Unknown(problem));
        }

        let found = self.connection.workers.look(session, &served).map_err(|error| self.give_up(&error))?;
        let any_is_silent = found.values().any(|verdict| verdict.problem().is_some());
        // A slow change is left to its own time limit, which a new worker would cut short.
        let any_is_changing = self.connection.workers.changes.any_older_than(Duration::ZERO).is_some();
        if session.time_in_use() > SECOND_CHANCE && any_is_silent && !any_is_changing {
            session.worker.retire();
        }
        verdicts.extend(found);
        Ok(served.into_iter().collect())
    }

    fn check_host(
        &self,
        system: &SystemFacts,
        verdicts: &BTreeMap<PciAddress, Verdict>,
        findings: &mut Findings,
    ) -> Readiness {
        let any_answers = verdicts.values().any(|verdict| verdict.facts().is_some());
        let readiness = serving::find_files(self.driver, system.driver_version.as_deref(), findings);
        match &readiness {
            Readiness::Ready if any_answers => return serving::load_modules(self.driver, findings),
            // Each GPU that answers is withheld with this problem. Without one, it would go unreported.
            Readiness::LibraryMissing(problem) if !any_answers => findings.problems.push(problem.clone()),
            _ => {}
        }
        readiness
    }

    /// An error says that the init is still under way. The worker is kept, and a later survey finds it done.
    fn await_init(&self, session: &Session) -> Result<(), Problem> {
        let expected = INIT_TIME_PER_GPU * (session.scope.open_gpus() as u32 + 1);
        let patience = match self.audience {
            Audience::Daemon => INIT_WAIT,
            Audience::Person => expected,
        };
        if session.wait_for_init(patience) {
            return Ok(());
        }
        if session.age() < expected {
            return Err(Problem::new(Reason::NvmlStarting, "NVML is still bringing up the node's GPUs, one at a time"));
        }
        if session.age() > INIT_LIMIT {
            self.connection.workers.end_main();
        }
        Err(verdict::library_problem(self.driver, &CallError::Hung(expected)))
    }

    /// The GPUs to look at in NVML's own list, which is all there is where the PCI bus is hidden.
    fn locate(&self, session: &Session, system: &SystemFacts, findings: &mut Findings) -> Functions {
        let mut gpus = Functions::new();
        for location in session.worker.ask_all((0..system.gpu_count.min(MAX_GPUS)).map(|index| Locate { index })) {
            match location {
                Ok(location) => {
                    let function = PciFunction::new(location.address, Vendor::Nvidia, location.device_id);
                    findings.add(function.clone(), Observation::Untouched);
                    if (self.attention)(&function) != Attention::None {
                        gpus.insert(function.address, function);
                    }
                }
                // Without its address, the problem cannot be put down to one GPU.
                Err(error) => findings.problems.extend(Verdict::of_error(&error).problem().cloned()),
            }
        }
        gpus
    }

    /// Ends the main worker, so that the next survey starts a new one.
    fn give_up(&self, error: &CallError) -> Problem {
        self.connection.workers.end_main();
        verdict::library_problem(self.driver, error)
    }
}
