//! Brings a GPU to what its plan and its claims need. Set-up, tear-down, roll-back and recovery are all this one function.

use std::sync::Arc;

use gpudra_model::{Commitment, Gpu, Layout, PciAddress, Plan, Problem, Reason, Setup, Step, Vendor};

use super::{Books, Ledger};
use crate::{claim::Grant, error::ClaimError};

/// Where a GPU stands.
struct Gap {
    gpu: Arc<Gpu>,
    made: Setup,
    needed: Setup,
}

impl Ledger {
    /// `for_claim` trusts nothing that is remembered, and puts up with a spare instance that cannot be destroyed.
    pub(super) fn set_up(&self, address: PciAddress, for_claim: bool) -> Result<(), Problem> {
        let vendor = {
            let books = self.books()?;
            let Some(Gap { gpu, made, needed }) = self.gap(&books, address) else { return Ok(()) };
            let is_reached = books.achieved.get(&address) == Some(&needed)
                && made == needed
                && made.layout_steps(&gpu, &needed).is_empty()
                && made
                    .steps(&gpu, &needed)
                    .iter()
                    .all(|step| self.hardware.backend(gpu.pci.vendor).still_holds(&gpu, step));
            let can_wait = is_reached || self.is_blocked(&gpu, &made, &needed);
            if (made.is_empty() && needed.is_empty()) || (can_wait && !for_claim) {
                return Ok(());
            }
            gpu.pci.vendor
        };
        let _turn = self.take_turn(address)?;
        self.hardware.resurvey(vendor);

        let mut books = self.books()?;
        let Some(Gap { gpu, made, needed }) = self.gap(&books, address) else { return Ok(()) };
        if !for_claim && self.is_blocked(&gpu, &made, &needed) {
            return Ok(());
        }
        // Intent goes to disk first, so that a crash leaves nothing on the GPU without an owner.
        let intent = made.union(&needed);
        books.achieved.remove(&address);
        self.record(&mut books, address, intent.clone())?;
        drop(books);

        let (steps, mut leftover) = (intent.steps(&gpu, &needed), None);
        let performed = steps.iter().try_for_each(|step| {
            self.check_fabric(address, step)?;
            tracing::info!(gpu = address.gpu_name(), "{step:?}");
            match self.hardware.backend(vendor).perform(&gpu, step).map_err(|problem| problem.on(address)) {
                Err(problem) if matches!(step, Step::DestroyInstance(_)) => leftover = Some(problem),
                outcome => outcome?,
            }
            Ok(())
        });
        if !intent.layout_steps(&gpu, &needed).is_empty() {
            self.hardware.resurvey(vendor);
        }
        match (performed, leftover) {
            (Ok(()), None) => {}
            (Ok(()), Some(_)) if for_claim => return Ok(()),
            (_, Some(problem)) | (Err(problem), None) => return Err(problem),
        }
        if self.hardware.inventory().gpus.get(&address).is_none_or(|gpu| !intent.layout_steps(gpu, &needed).is_empty())
        {
            return Err(Problem::new(Reason::SetupFailed, format!("it took {steps:?} and does not show the result"))
                .on(address));
        }

        let mut books = self.books()?;
        self.record(&mut books, address, needed.clone())?;
        books.achieved.insert(address, needed);
        Ok(())
    }

    /// A GPU that is out of view cannot be put back. Its MPS daemons can end all the same, once no claim has it, and
    /// must: they would keep a driver that has been released from being unloaded.
    pub(super) fn stop_helpers_if_unseen(&self, address: PciAddress) -> Result<(), Problem> {
        let is_abandoned = || {
            let books = self.books()?;
            let has_changes =
                books.checkpoint.gpus().get(&address).is_some_and(|commitment| !commitment.made.is_empty());
            let is_held = books.checkpoint.holders(address).next().is_some();
            Ok::<_, Problem>(has_changes && !is_held && !self.hardware.inventory().gpus.contains_key(&address))
        };
        if !is_abandoned()? {
            return Ok(());
        }
        let _turn = self.take_turn(address)?;
        // The GPU may have come back while this waited for its turn.
        if !is_abandoned()? {
            return Ok(());
        }
        Vendor::ALL.into_iter().try_for_each(|vendor| self.hardware.backend(vendor).stop_helpers(address))
    }

    /// The lock that every change of a GPU holds, in this process and in another instance.
    fn take_turn(&self, address: PciAddress) -> Result<impl Sized, Problem> {
        self.disk.lock(&self.state_dir.join("locks").join(address.gpu_name())).map_err(|error| {
            let cause = format!("cannot lock a folder in {}: {error}", self.state_dir.display());
            Problem::new(Reason::CheckpointUnusable, cause)
        })
    }

    /// The kernel suspends a GPU's registration with the fabric while MIG is on, so one that has not ended by then never
    /// would. The inventory has no such problem where the policy ignores the fabric.
    fn check_fabric(&self, address: PciAddress, step: &Step) -> Result<(), Problem> {
        let is_waiting = |problem: &Problem| problem.gpu == Some(address) && problem.reason == Reason::FabricNotReady;
        if *step == Step::Mig(true) && self.hardware.inventory().problems.iter().any(is_waiting) {
            let cause = "MIG is turned on only once it has joined the NVSwitch fabric";
            return Err(Problem::new(Reason::FabricNotReady, cause).on(address));
        }
        Ok(())
    }

    /// Whether the way to `needed` is a switch that the kernel will refuse. The inventory tells why, and when that ends.
    fn is_blocked(&self, gpu: &Gpu, made: &Setup, needed: &Setup) -> bool {
        self.hardware.inventory().is_switch_blocked(gpu.pci.address) && !made.layout_steps(gpu, needed).is_empty()
    }

    /// Whether nothing has been made on a GPU, and nothing needs to be.
    pub(super) fn is_plain(&self, books: &Books, address: PciAddress) -> bool {
        self.gap(books, address).is_none_or(|gap| gap.made.is_empty() && gap.needed.is_empty())
    }

    /// Moves an idle GPU to another plan.
    pub(crate) fn adopt(&self, address: PciAddress, plan: Plan) -> Result<(), ClaimError> {
        let mut books = self.books()?;
        if let Some(holder) = books.checkpoint.holders(address).next() {
            return Err(ClaimError::Held { device: address.gpu_name(), holder: holder.id.clone() });
        }
        let commitment = books.checkpoint.gpus().get(&address).cloned().unwrap_or_default();
        Ok(books.checkpoint.set_gpu(address, Commitment { plan, ..commitment })?)
    }

    /// `None` for a GPU that does not answer, or that has no plan yet.
    fn gap(&self, books: &Books, address: PciAddress) -> Option<Gap> {
        let (inventory, commitment) = (self.hardware.inventory(), books.checkpoint.gpus().get(&address)?);
        let (gpu, made) = (inventory.gpus.get(&address)?, commitment.made_in(self.hardware.boot_id()));
        let holdings = books
            .checkpoint
            .holders(address)
            .flat_map(|claim| claim.holdings())
            .filter(|grant| grant.gpu() == Some(address));
        let matters = |grant: &&Grant| commitment.plan.layout == Layout::OnDemand || !grant.limits.is_empty();
        let claims: Vec<_> =
            holdings.filter(matters).map(|grant| Some((inventory.device(&grant.device)?, &grant.limits))).collect();
        let mut needed = made.needed(gpu, &commitment.plan, claims.iter().flatten().copied());
        // A claim whose device is not in view may be using anything that we made.
        if claims.iter().any(Option::is_none) {
            needed = made.union(&needed);
        }
        Some(Gap { gpu: Arc::clone(gpu), made, needed })
    }

    fn record(&self, books: &mut Books, address: PciAddress, made: Setup) -> Result<(), Problem> {
        let plan = books.checkpoint.gpus().get(&address).map(|commitment| commitment.plan.clone()).unwrap_or_default();
        let boot_id = if made.is_empty() { String::new() } else { self.hardware.boot_id().into() };
        books.checkpoint.set_gpu(address, Commitment { plan, made, boot_id })
    }
}
