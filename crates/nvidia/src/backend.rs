use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use gpudra_host::Host;
use gpudra_model::{
    Access, Backend, Device, Gpu, Limits, PciAddress, PciFunction, Problem, Reason, SignalSink, Step, Survey, Usage,
    Vendor,
};

use crate::{
    aside::Aside,
    installation::Installation,
    mps, nodes,
    session::{Session, Sessions},
    steps,
    survey::{Functions, Inquiry},
    unsupported,
    worker::Measure,
};

pub struct Nvidia {
    host: Host,
    driver_root: Option<PathBuf>,
    is_for_a_person: bool,
    aside: Aside,
    sessions: Sessions,
}

impl Nvidia {
    /// Without `driver_root`, the usual places below `host` are searched.
    pub fn new(host: Host, driver_root: Option<PathBuf>, signals: SignalSink) -> Self {
        let sessions = Sessions::new(signals);
        Self { host, driver_root, is_for_a_person: false, aside: Aside::default(), sessions }
    }

    /// Loads NVML even where the PCI bus shows no GPU for it, and waits however slowly it starts. A person wants to hear
    /// its verdict; a daemon on a node without GPUs should stay quiet.
    pub fn asking_without_gpus(self) -> Self {
        Self { is_for_a_person: true, ..self }
    }

    /// From the next survey on, these GPUs are open only for the moment that it takes to look at them. A GPU that
    /// anything has open cannot be reset. It holds only for those in persistence mode.
    pub fn set_aside(&self, gpus: BTreeSet<PciAddress>) {
        self.aside.request(gpus);
    }

    /// Call it after a survey. It is no problem of a running gpudra, which keeps the GPUs up by having them open.
    pub fn check_persistence(&self) -> Option<Problem> {
        let gpus: Vec<_> = self
            .sessions
            .known()
            .iter()
            .filter(|(_, facts)| facts.is_persistent == Some(false))
            .map(|(gpu, _)| gpu.gpu_name())
            .collect();
        let cause = format!(
            "persistence mode is off on {}, so each takes seconds to open, and gpudra cannot let go of a sick one for its reset",
            gpus.join(", ")
        );
        (!gpus.is_empty()).then(|| Problem::new(Reason::PersistenceModeOff, cause))
    }

    /// The one that the last survey used.
    pub(crate) fn session(&self) -> Option<Arc<Session>> {
        self.sessions.main()
    }

    /// `None` where there is nothing to ask NVML about.
    fn find_driver(
        &self,
        survey: &Survey,
        has_gpus: bool,
        wanted: &dyn Fn(&PciFunction) -> bool,
    ) -> Result<Option<Installation>, Problem> {
        // Where no GPU is in view, a stand-in asks whether any would be wanted.
        let is_blind = survey.present.is_empty() && (self.is_for_a_person || !self.host.shows_pci_bus());
        let may_have_gpus = is_blind && wanted(&PciFunction::new(PciAddress::default(), Vendor::Nvidia, 0));
        if !has_gpus && !may_have_gpus {
            return Ok(None);
        }
        match Installation::find(&self.host, self.driver_root.as_deref()) {
            Err(_) if !has_gpus && self.driver_root.is_none() => Ok(None),
            driver => driver.map(Some),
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

        let outcome = match self.find_driver(&survey, !gpus.is_empty(), wanted) {
            Ok(Some(driver)) => {
                let inquiry = Inquiry {
                    host: &self.host,
                    sessions: &self.sessions,
                    wanted,
                    aside: &self.aside,
                    is_the_only_one: self.is_for_a_person,
                };
                inquiry.run(driver, gpus, &mut survey)
            }
            no_driver => {
                self.sessions.end_all();
                self.aside.end_all();
                no_driver.map(drop)
            }
        };
        match outcome {
            Ok(()) => {}
            Err(problem) if addresses.is_empty() => survey.problems.push(problem),
            Err(problem) => survey.problems.extend(addresses.iter().map(|&gpu| problem.clone().on(gpu))),
        }
        survey
    }

    fn access(&self, device: &Device, limits: &Limits) -> Result<Access, Problem> {
        let driver_root = self.session().map(|session| session.scope.driver.root.clone());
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
        let address = gpu.pci.address;
        let perform = |session: &Session| steps::perform(&self.host, session, gpu, step);
        let failed = |cause: String| Problem::new(Reason::SetupFailed, format!("{step:?} failed: {cause}"));
        let performed = self.sessions.change_with_main(|main| {
            if !main.scope.hides(address) {
                return perform(main);
            }
            let visited = self.aside.change(&self.host, &self.sessions, &main.scope, address, perform);
            visited.map_err(|error| failed(format!("NVML {error}")))?
        });
        performed.ok_or_else(|| failed("NVML is not loaded".into()))?
    }

    fn stop_helpers(&self, gpu: PciAddress) -> Result<(), Problem> {
        mps::stop_all(&self.host, gpu)
    }
}
