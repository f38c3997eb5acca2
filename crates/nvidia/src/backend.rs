use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use gpudra_host::{Host, sysfs::Fields};
use gpudra_model::{
    Access, Backend, Device, Gpu, Limits, PciAddress, PciFunction, Problem, Reason, SignalSink, Step, Survey, Usage,
    Vendor, lock,
};

use crate::{
    describe,
    installation::{Installation, kernel_module_version},
    mps, nodes,
    nvml::NvmlError,
    serving, steps, unsupported,
    worker::{Inspect, Locate, Measure, Start, Worker},
};

/// No machine has more. It bounds what a confused library can make us do.
const MAX_GPUS: u32 = 256;
/// A library that has given up on a GPU may not notice its return, so it is loaded afresh this often.
const SECOND_CHANCE: Duration = Duration::from_secs(60);

type Functions = BTreeMap<PciAddress, PciFunction>;

pub struct Nvidia {
    host: Host,
    driver_root: Option<PathBuf>,
    signals: SignalSink,
    ask_without_gpus: bool,
    session: Mutex<Option<Arc<Session>>>,
}

/// A worker, and what it was started for. NVML counts GPUs once and keeps them open, so any change takes a new one.
pub(crate) struct Session {
    pub(crate) driver: Installation,
    pub(crate) worker: Worker,
    kernel_module: Option<String>,
    gpus: Vec<PciAddress>,
    started: Instant,
}

impl Nvidia {
    /// Without `driver_root`, the usual places below `host` are searched.
    pub fn new(host: Host, driver_root: Option<PathBuf>, signals: SignalSink) -> Self {
        Self { host, driver_root, signals, ask_without_gpus: false, session: Mutex::default() }
    }

    /// Loads NVML even where the PCI bus shows no GPU for it. A person wants to hear its verdict; a daemon on a node
    /// without GPUs should stay quiet.
    pub fn asking_without_gpus(self) -> Self {
        Self { ask_without_gpus: true, ..self }
    }

    /// The one that the last survey used.
    pub(crate) fn session(&self) -> Option<Arc<Session>> {
        lock(&self.session).clone()
    }

    fn session_for(&self, driver: Installation, gpus: Vec<PciAddress>) -> Result<Arc<Session>, Problem> {
        let kernel_module = kernel_module_version(&self.host);
        let still_fits = |session: &Arc<Session>| {
            (&session.driver, &session.kernel_module, &session.gpus) == (&driver, &kernel_module, &gpus)
                && !session.worker.is_spent()
        };
        if let Some(session) = self.session().filter(still_fits) {
            return Ok(session);
        }
        let worker = Worker::spawn(&driver.root.local(&driver.nvml), &Default::default(), Arc::clone(&self.signals))
            .map_err(|error| self.library_problem(&driver, &NvmlError::Worker(error.to_string())))?;
        let session = Session { driver, worker, kernel_module, gpus, started: Instant::now() };
        Ok(Arc::clone(lock(&self.session).insert(Arc::new(session))))
    }

    /// Adds NVML's word on `gpus` to `survey`.
    fn ask_nvml(
        &self,
        driver: Installation,
        mut gpus: Functions,
        wanted: &dyn Fn(&PciFunction) -> bool,
        survey: &mut Survey,
    ) -> Result<(), Problem> {
        // An old worker goes on watching for XIDs until the new one does.
        let _previous = self.session();
        nodes::make_nodes_for_nvml(&self.host);
        let session = self.session_for(driver, gpus.keys().copied().collect())?;
        let Session { driver, worker, .. } = &*session;
        let system = worker.ask(Start {}).map_err(|error| self.library_problem(driver, &error))?;
        if !self.host.shows_pci_bus() {
            for location in worker.ask_all((0..system.gpu_count.min(MAX_GPUS)).map(|index| Locate { index })) {
                match location.map(|location| PciFunction::new(location.address, Vendor::Nvidia, location.device_id)) {
                    Ok(function) => {
                        survey.present.push(function.clone());
                        gpus.extend(wanted(&function).then_some((function.address, function)));
                    }
                    Err(error) => survey.problems.push(unresponsive(&error)),
                }
            }
        }

        let answers = worker.ask_all(gpus.keys().map(|&gpu| Inspect { gpu }));
        if answers.iter().any(Result::is_err) && session.started.elapsed() > SECOND_CHANCE {
            worker.retire();
        }
        let links = gpus.keys().zip(&answers).filter_map(|(&gpu, facts)| Some((gpu, &facts.as_ref().ok()?.nvlinks)));
        let mut link_groups = describe::link_groups(links);
        for ((address, pci), facts) in gpus.into_iter().zip(answers) {
            match facts {
                // What it shows is about to change, and nothing may be concluded from it.
                Ok(_) if worker.is_still_changing(address) => {
                    survey
                        .problems
                        .push(Problem::new(Reason::GpuUnresponsive, "a change to it has not finished").on(address));
                }
                Ok(mut facts) => {
                    let information = self.host.local(format!("/proc/driver/nvidia/gpus/{address}/information"));
                    facts.minor = facts.minor.or_else(|| Fields::read(information).get("Device Minor"));
                    survey.readings.extend(describe::readings(&facts.health).map(|reading| (address, reading)));
                    survey.gpus.push(describe::gpu(pci, &system, &facts, link_groups.remove(&address)));
                }
                Err(error) => survey.problems.push(unresponsive(&error).on(address)),
            }
        }

        unsupported::check_count(system.gpu_count, survey);
        serving::complete(driver, system.driver_version.as_deref(), survey);
        Ok(())
    }

    fn library_problem(&self, driver: &Installation, error: &NvmlError) -> Problem {
        let library = driver.root.on_node(&driver.nvml);
        let cause = format!("{}: {error}", library.display());
        if *error == NvmlError::DRIVER_NOT_LOADED {
            Problem::new(Reason::KernelDriverMissing, cause)
        } else if *error == NvmlError::VERSION_MISMATCH {
            let kernel = kernel_module_version(&self.host).unwrap_or_else(|| "unknown".into());
            Problem::new(Reason::DriverVersionMismatch, format!("{cause}; the kernel module is {kernel}"))
        } else {
            Problem::new(Reason::NvmlFailed, cause)
        }
    }
}

impl Backend for Nvidia {
    fn survey(&self, wanted: &dyn Fn(&PciFunction) -> bool) -> Survey {
        let bus = self.host.bus(Vendor::Nvidia, &["nvidia"], wanted);
        let mut survey = bus.survey;
        unsupported::check_host(&self.host, wanted, &mut survey);
        let gpus: Functions = bus.usable.into_iter().map(|pci| (pci.function.address, pci.function)).collect();
        let addresses: Vec<_> = gpus.keys().copied().collect();

        // Where no GPU is in view, a stand-in asks whether any would be wanted.
        let blind = survey.present.is_empty() && (self.ask_without_gpus || !self.host.shows_pci_bus());
        let worth_asking =
            !gpus.is_empty() || (blind && wanted(&PciFunction::new(PciAddress::default(), Vendor::Nvidia, 0)));
        let outcome = match worth_asking.then(|| Installation::find(&self.host, self.driver_root.as_deref())) {
            Some(Ok(driver)) => self.ask_nvml(driver, gpus, wanted, &mut survey).map_err(Some),
            Some(Err(problem)) if !gpus.is_empty() || self.driver_root.is_some() => Err(Some(problem)),
            _ => Err(None),
        };
        if let Err(problem) = outcome {
            lock(&self.session).take();
            match problem {
                Some(problem) if !addresses.is_empty() => {
                    survey.problems.extend(addresses.iter().map(|&gpu| problem.clone().on(gpu)))
                }
                problem => survey.problems.extend(problem),
            }
        }
        survey
    }

    fn access(&self, device: &Device, limits: &Limits) -> Result<Access, Problem> {
        let driver_root = self.session().map(|session| session.driver.root.clone());
        let with_own_nodes = driver_root.filter(|root| root.local("/dev/nvidiactl").exists());
        let nodes = nodes::device_nodes(&self.host, with_own_nodes.as_ref().unwrap_or(&self.host), device)?;
        let access = if limits.mps { mps::client_access(&self.host, &device.unit, limits) } else { Access::default() };
        Ok(Access { nodes, ..access })
    }

    fn usage(&self, gpus: &[&Gpu]) -> Vec<Usage> {
        let Some(session) = self.session() else { return Vec::new() };
        session.worker.ask_all(gpus.iter().map(|gpu| Measure { gpu: gpu.pci.address })).into_iter().flatten().collect()
    }

    fn still_holds(&self, gpu: &Gpu, step: &Step) -> bool {
        let Step::StartMps(label) = step else { return true };
        mps::is_running(&self.host, &gpu.pci.address.unit_name(label.as_deref()))
    }

    fn perform(&self, gpu: &Gpu, step: &Step) -> Result<(), Problem> {
        let session = self.session().ok_or_else(|| Problem::new(Reason::SetupFailed, "NVML is not loaded"))?;
        steps::perform(&self.host, &session, gpu, step)
    }
}

fn unresponsive(error: &NvmlError) -> Problem {
    if *error == NvmlError::NOT_FOUND {
        return Problem::new(Reason::GpuUnresponsive, "it is on the PCI bus, but NVML does not list it");
    }
    let reason = if *error == NvmlError::RESET_REQUIRED { Reason::ResetRequired } else { Reason::GpuUnresponsive };
    Problem::new(reason, format!("NVML: {error}"))
}
