//! Asks NVML about the GPUs that the PCI bus has.

use std::{collections::BTreeMap, time::Duration};

use gpudra_host::{Host, sysfs::Fields};
use gpudra_model::{Gpu, PciAddress, PciFunction, Problem, Reason, Survey, Vendor};

use crate::{
    aside::Aside,
    describe,
    installation::{Installation, kernel_module_version},
    mps, nodes,
    nvml::{ComputeMode, NvmlError},
    serving,
    session::{Scope, Session, Sessions},
    unsupported,
    worker::{GpuFacts, Inspect, Locate, Start, SystemFacts},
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

pub(crate) struct Inquiry<'a> {
    pub(crate) host: &'a Host,
    pub(crate) sessions: &'a Sessions,
    pub(crate) wanted: &'a dyn Fn(&PciFunction) -> bool,
    pub(crate) aside: &'a Aside,
    /// No later survey will come, so this one sees a slow init through.
    pub(crate) is_the_only_one: bool,
}

impl Inquiry<'_> {
    /// Adds NVML's word on `gpus` to `survey`. An error holds for all of them.
    pub(crate) fn run(&self, driver: Installation, mut gpus: Functions, survey: &mut Survey) -> Result<(), Problem> {
        let previous = self.sessions.main();
        nodes::make_nodes_for_nvml(self.host);
        let driven = survey.present.iter().filter(|pci| pci.driver.as_deref() == Some("nvidia"));
        let machine = Scope::new(self.host, driver.clone(), driven.map(|pci| pci.address).collect());
        self.sessions.end_unless_on(&machine);
        let mut answers = self.aside.survey(self.host, self.sessions, &machine, &gpus.keys().copied().collect());

        let open = gpus.keys().copied().filter(|gpu| !answers.contains_key(gpu)).collect();
        let scope = machine.opening(self.host, &open);
        let session = self.sessions.main_for(scope).map_err(|error| self.give_up(&driver, &error))?;
        self.await_init(&session)?;
        let system = session.worker.ask(Start {}).map_err(|error| self.give_up(&driver, &error))?;
        if !self.host.shows_pci_bus() {
            gpus.extend(self.locate(&session, &system, survey));
        }

        // Such a GPU is on its way back, and the worker that will open it has not taken over yet.
        for (gpu, _) in gpus.extract_if(.., |gpu, _| session.scope.hides(*gpu) && !answers.contains_key(gpu)) {
            survey
                .problems
                .push(Problem::new(Reason::NvmlStarting, "NVML is being started again to take it in").on(gpu));
        }
        let served: Vec<_> = gpus.keys().copied().filter(|gpu| !answers.contains_key(gpu)).collect();
        let inspected = session.worker.ask_all(served.iter().map(|&gpu| Inspect { gpu }));
        if session.time_in_use() > SECOND_CHANCE && inspected.iter().any(Result::is_err) {
            session.worker.retire();
        }
        answers.extend(served.into_iter().zip(inspected));
        if let Some(previous) = previous {
            self.sessions.dismiss(previous);
        }

        let links = answers.iter().filter_map(|(&gpu, facts)| Some((gpu, &facts.as_ref().ok()?.nvlinks)));
        let mut link_groups = describe::link_groups(links);
        for (pci, (address, facts)) in gpus.into_values().zip(answers) {
            match facts {
                // What it shows is about to change, and nothing may be concluded from it.
                Ok(_) if session.worker.is_still_changing(address) => {
                    let problem = Problem::new(Reason::GpuUnresponsive, "a change to it has not finished");
                    survey.problems.push(problem.on(address));
                }
                Ok(facts) => {
                    self.sessions.remember(address, &facts);
                    survey.readings.extend(describe::readings(&facts.health).map(|reading| (address, reading)));
                    survey.problems.extend(self.restriction(address, &facts));
                    survey.gpus.push(self.describe(pci, &system, facts, link_groups.remove(&address)));
                }
                Err(error) => survey.problems.push(unresponsive(&error).on(address)),
            }
        }

        unsupported::check_count(system.gpu_count, survey);
        serving::complete(&driver, system.driver_version.as_deref(), survey);
        Ok(())
    }

    /// An error says that the init is still under way. The worker is kept, and a later survey finds it done.
    fn await_init(&self, session: &Session) -> Result<(), Problem> {
        let expected = INIT_TIME_PER_GPU * (session.scope.open_gpus() as u32 + 1);
        let patience = if self.is_the_only_one { expected } else { INIT_WAIT };
        if session.worker.wait_for_init(patience.saturating_sub(session.started.elapsed())) {
            return Ok(());
        }
        let waited = session.started.elapsed();
        if waited < expected {
            return Err(Problem::new(Reason::NvmlStarting, "NVML is still bringing up the node's GPUs, one at a time"));
        }
        if waited > INIT_LIMIT {
            self.sessions.end_all();
        }
        Err(self.library_problem(&session.scope.driver, &NvmlError::Hung(expected.as_secs())))
    }

    /// The wanted GPUs in NVML's own list, which is all there is where the PCI bus is hidden.
    fn locate(&self, session: &Session, system: &SystemFacts, survey: &mut Survey) -> Functions {
        let mut gpus = Functions::new();
        for location in session.worker.ask_all((0..system.gpu_count.min(MAX_GPUS)).map(|index| Locate { index })) {
            match location {
                Ok(location) => {
                    let function = PciFunction::new(location.address, Vendor::Nvidia, location.device_id);
                    survey.present.push(function.clone());
                    if (self.wanted)(&function) {
                        gpus.insert(function.address, function);
                    }
                }
                Err(error) => survey.problems.push(unresponsive(&error)),
            }
        }
        gpus
    }

    /// The kernel's files fill in for what NVML does not say.
    fn describe(&self, pci: PciFunction, system: &SystemFacts, mut facts: GpuFacts, link_group: Option<String>) -> Gpu {
        facts.minor = facts.minor.or_else(|| nodes::minor_of(self.host, pci.address));
        let mut gpu = describe::gpu(pci, system, &facts, link_group);
        if gpu.integrated && gpu.memory.is_none() {
            gpu.memory = system_memory(self.host);
        }
        gpu
    }

    /// gpudra did not set such a mode, and so leaves it. It must not fail a GPU's second user in silence.
    fn restriction(&self, gpu: PciAddress, facts: &GpuFacts) -> Option<Problem> {
        let cause = match facts.compute_mode? {
            ComputeMode::Shared => return None,
            ComputeMode::Exclusive if mps::is_running(self.host, &gpu.unit_name(None)) => return None,
            ComputeMode::Exclusive => {
                "its compute mode is EXCLUSIVE_PROCESS, so CUDA refuses a second process or sharer"
            }
            ComputeMode::Prohibited => "its compute mode is PROHIBITED, so CUDA refuses every process",
        };
        Some(Problem::new(Reason::ComputeModeRestricted, cause).on(gpu))
    }

    /// The next survey starts afresh.
    fn give_up(&self, driver: &Installation, error: &NvmlError) -> Problem {
        self.sessions.end_all();
        self.library_problem(driver, error)
    }

    fn library_problem(&self, driver: &Installation, error: &NvmlError) -> Problem {
        let library = driver.root.on_node(&driver.nvml);
        let cause = format!("{}: {error}", library.display());
        if *error == NvmlError::DRIVER_NOT_LOADED {
            Problem::new(Reason::KernelDriverMissing, cause)
        } else if *error == NvmlError::VERSION_MISMATCH {
            let kernel = kernel_module_version(self.host).unwrap_or_else(|| "unknown".into());
            Problem::new(Reason::DriverVersionMismatch, format!("{cause}; the kernel module is {kernel}"))
        } else {
            Problem::new(Reason::NvmlFailed, cause)
        }
    }
}

/// A GPU such as GB10 has no memory of its own, and can use all of this.
fn system_memory(host: &Host) -> Option<u64> {
    let total: String = Fields::read(host.local("/proc/meminfo")).get("MemTotal")?;
    total.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}

fn unresponsive(error: &NvmlError) -> Problem {
    if *error == NvmlError::NOT_FOUND {
        let cause = "it is on the PCI bus, but NVML does not list it, as when the kernel fails to bring a GPU up";
        return Problem::new(Reason::GpuUnresponsive, cause);
    }
    let reason = if *error == NvmlError::RESET_REQUIRED { Reason::ResetRequired } else { Reason::GpuUnresponsive };
    Problem::new(reason, format!("NVML: {error}"))
}
