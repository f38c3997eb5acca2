//! Who holds which device. Everything here blocks, and nothing here needs the API server.
//!
//! A claim enters the checkpoint, then the hardware is set up for it, then its CDI spec is written; unprepare goes the
//! other way, but for the hardware, which is put back last. So wherever a crash falls, no container can be given a
//! device that the checkpoint shows as free.

mod admission;
mod entry;
pub(crate) mod read_only;
mod setup;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Deref, DerefMut},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
};

use gpudra_model::{Commitment, Hardware, Inventory, Layout, PciAddress, Problem, Reason, Setup, Vendor, lock};

use self::entry::{Applicant, Entered};
use crate::{
    allocation::Allocation,
    cdi::{CdiDir, Usable},
    checkpoint::{Checkpoint, Lock},
    claim::{Claim, ClaimUid, Grant},
    disk::Disk,
    error::ClaimError,
};

/// A grant, with the CDI ids that give a container its device.
pub(crate) type Prepared = (Grant, Vec<String>);

pub(crate) struct Ledger {
    books: Mutex<Books>,
    /// The prepares that wait for the books.
    queue: Mutex<Vec<Arc<Applicant>>>,
    specs: CdiDir,
    hardware: Arc<dyn Hardware>,
    disk: Arc<dyn Disk>,
    state_dir: PathBuf,
}

/// Never held while the hardware is asked or changed, so a slow or hung GPU holds up no other.
struct Books {
    checkpoint: Checkpoint,
    /// Claims that are in the checkpoint and not acknowledged yet. A failure takes them out again.
    unfinished: BTreeSet<ClaimUid>,
    /// What this process has brought each GPU to. Settings cannot be read back.
    achieved: BTreeMap<PciAddress, Setup>,
    /// Another instance has written, and may have changed the hardware behind our inventory's back.
    overtaken: bool,
    has_loaded: bool,
}

/// The books, locked against other threads and other instances. Dropping it tells the inventory what they now say.
struct OpenBooks<'a> {
    books: MutexGuard<'a, Books>,
    hardware: &'a dyn Hardware,
    changed: bool,
    _lock: Lock,
}

impl Ledger {
    pub(crate) fn new(disk: Arc<dyn Disk>, state_dir: PathBuf, specs: CdiDir, hardware: Arc<dyn Hardware>) -> Self {
        let checkpoint = Checkpoint::new(Arc::clone(&disk), state_dir.clone());
        let books = Books {
            checkpoint,
            unfinished: BTreeSet::new(),
            achieved: BTreeMap::new(),
            overtaken: false,
            has_loaded: false,
        };
        Self { books: Mutex::new(books), queue: Mutex::default(), specs, hardware, disk, state_dir }
    }

    /// Reads the checkpoint, and changes nothing.
    pub(crate) fn open(&self) -> Vec<Problem> {
        let problem = self.books().err();
        if problem.is_some() && !lock(&self.books).has_loaded {
            self.hardware.commit(&BTreeMap::new(), BTreeSet::new());
        }
        problem.into_iter().collect()
    }

    pub(crate) fn claims(&self) -> Result<Vec<Claim>, Problem> {
        Ok(self.books()?.checkpoint.claims().cloned().collect())
    }

    pub(crate) fn hardware(&self) -> Arc<dyn Hardware> {
        Arc::clone(&self.hardware)
    }

    /// Prepares a claim from the checkpoint alone. `None` if it is not there.
    pub(crate) fn prepare_again(&self, uid: &ClaimUid) -> Result<Option<Vec<Prepared>>, ClaimError> {
        let claim = self.current_books()?.checkpoint.get(uid).cloned();
        claim.map(|claim| self.finish(&claim)).transpose()
    }

    pub(crate) fn prepare(&self, allocation: &Allocation) -> Result<Vec<Prepared>, ClaimError> {
        if allocation.asks.is_empty() {
            return Ok(Vec::new());
        }
        let Entered { claim, handed_out } = self.enter(allocation)?;
        handed_out.unwrap_or_else(|| self.finish(&claim)).inspect_err(|_| self.abandon(&claim))
    }

    /// Gives the claim, if it was there, for [`Ledger::restore`].
    pub(crate) fn unprepare(&self, uid: &ClaimUid) -> Result<Option<Claim>, ClaimError> {
        let mut books = self.books()?;
        self.specs.remove(uid)?;
        let claim = books.checkpoint.get(uid).cloned();
        // The file may still hold a claim whose prepare failed while it was being written.
        if claim.is_some() { books.checkpoint.remove(uid.clone()) } else { books.checkpoint.flush() }?;
        books.unfinished.remove(uid);
        Ok(claim)
    }

    /// Puts back what a claim that has left no longer needs. If it cannot, [`Ledger::refresh_hardware`] goes on trying.
    pub(crate) fn restore(&self, claim: &Claim) -> bool {
        gpus_of(claim).into_iter().filter(|&gpu| self.put_back(gpu).is_err()).count() == 0
    }

    fn put_back(&self, gpu: PciAddress) -> Result<(), Problem> {
        if self.hardware.inventory().gpus.contains_key(&gpu) {
            self.set_up(gpu, false)
        } else {
            self.stop_helpers_if_unseen(gpu)
        }
    }

    /// Makes the GPUs fit the checkpoint, and says what is wrong. It may take as long as the hardware does.
    pub(crate) fn refresh_hardware(&self) -> Vec<Problem> {
        let inventory = self.hardware.inventory();
        let mut gpus: BTreeSet<_> = inventory.gpus.keys().copied().collect();
        let recorded = self.current_books().and_then(|mut books| {
            gpus.extend(books.checkpoint.gpus().keys());
            // A GPU that was away may have been reset, which undoes its settings.
            books.achieved.retain(|gpu, _| inventory.gpus.contains_key(gpu));
            books.record_plans(&inventory)
        });
        recorded.err().into_iter().chain(gpus.into_iter().filter_map(|gpu| self.put_back(gpu).err())).collect()
    }

    /// Makes every claim's spec fit the machine as it is now, and says what is wrong.
    pub(crate) fn refresh_specs(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let written = self.write_specs(&mut problems);
        problems.extend(written.err());
        problems
    }

    fn write_specs(&self, problems: &mut Vec<Problem>) -> Result<(), Problem> {
        let (mut books, inventory) = (self.current_books()?, self.hardware.inventory());
        problems.extend(books.checkpoint.flush().err());
        problems.extend(books.checkpoint.damage_reports());
        problems.extend(self.specs.hook(&inventory).and_then(Result::err));
        for claim in books.checkpoint.claims().filter(|claim| !books.unfinished.contains(&claim.id.uid)) {
            // A device that is gone leaves the spec, for its old numbers may be another GPU's by now.
            let mut grants = Vec::new();
            for grant in &claim.grants {
                match self.usable(grant, &inventory) {
                    Ok(usable) => grants.push(usable),
                    // A partition that is yet to be made again is the hardware's business.
                    Err(_)
                        if inventory.device(&grant.device).is_some_and(|device| {
                            device.handle.is_none() && inventory.gpus.contains_key(&device.gpu)
                        }) => {}
                    Err(_) => {
                        let cause =
                            format!("claim {} holds {}, which cannot be given to a container", claim.id, grant.device);
                        problems
                            .push(Problem { gpu: grant.gpu(), ..Problem::new(Reason::ClaimedDeviceUnusable, cause) });
                    }
                }
            }
            problems.extend(self.specs.put(&claim.id, &grants, &inventory).err());
        }
        Ok(())
    }

    /// Sets up the hardware and writes the spec, for a claim that is in the checkpoint.
    fn finish(&self, claim: &Claim) -> Result<Vec<Prepared>, ClaimError> {
        gpus_of(claim).into_iter().try_for_each(|gpu| self.set_up(gpu, true))?;
        let (uid, mut books, inventory) = (&claim.id.uid, self.books()?, self.hardware.inventory());
        if books.checkpoint.get(uid) != Some(claim) {
            return Err(ClaimError::Withdrawn(claim.id.clone()));
        }
        books.checkpoint.flush()?;
        let grants = claim.grants.iter().map(|grant| self.usable(grant, &inventory)).collect::<Result<Vec<_>, _>>()?;
        self.hand_out(&mut books, claim, &grants, &inventory)
    }

    fn hand_out(
        &self,
        books: &mut Books,
        claim: &Claim,
        grants: &[Usable],
        inventory: &Inventory,
    ) -> Result<Vec<Prepared>, ClaimError> {
        self.specs.put(&claim.id, grants, inventory)?;
        books.unfinished.remove(&claim.id.uid);
        Ok(grants.iter().map(|usable| (usable.grant.clone(), usable.ids(&claim.id.uid, inventory))).collect())
    }

    fn abandon(&self, claim: &Claim) {
        let withdraw = || {
            let mut books = self.books()?;
            // A spec means that another instance has finished it, and may have told the kubelet so.
            let is_unfinished = books.unfinished.remove(&claim.id.uid) && !self.specs.has(&claim.id.uid);
            if is_unfinished { books.checkpoint.remove(claim.id.uid.clone()).map(|()| true) } else { Ok(false) }
        };
        match withdraw() {
            Ok(withdrawn) => drop(withdrawn && self.restore(claim)),
            Err(problem) => tracing::warn!("claim {} keeps its devices until it is unprepared: {problem}", claim.id),
        }
    }

    fn usable<'a>(&self, grant: &'a Grant, inventory: &Inventory) -> Result<Usable<'a>, ClaimError> {
        let device = inventory.device(&grant.device).filter(|device| device.handle.is_some());
        let device = device.ok_or_else(|| admission::absence(grant, inventory))?;
        let access = self
            .hardware
            .backend(device.vendor)
            .access(device, &grant.limits)
            .map_err(|problem| problem.on(device.gpu))?;
        Ok(Usable { grant, vendor: device.vendor, access })
    }

    fn books(&self) -> Result<OpenBooks<'_>, Problem> {
        let mut books = lock(&self.books);
        let lock = books.checkpoint.lock()?;
        if lock.reloaded {
            for claim in self.specs.other_claims(|uid| books.checkpoint.get(uid).is_some()) {
                tracing::warn!("the checkpoint has lost claim {}; taking it back from its CDI spec", claim.id);
                books.checkpoint.recover(claim);
            }
            books.achieved.clear();
            books.overtaken = std::mem::replace(&mut books.has_loaded, true);
            books.report(&*self.hardware);
        }
        Ok(OpenBooks { books, hardware: &*self.hardware, changed: false, _lock: lock })
    }

    /// The books, once the inventory has caught up with what another instance may have done to the hardware.
    fn current_books(&self) -> Result<OpenBooks<'_>, Problem> {
        let mut books = self.books()?;
        let is_managed = |gpu: &Commitment| gpu.plan.layout != Layout::AsFound || !gpu.made.is_empty();
        if books.overtaken && std::mem::take(&mut books.overtaken) && books.checkpoint.gpus().values().any(is_managed) {
            drop(books);
            Vendor::ALL.into_iter().for_each(|vendor| self.hardware.resurvey(vendor));
            return self.books();
        }
        Ok(books)
    }
}

fn gpus_of(claim: &Claim) -> BTreeSet<PciAddress> {
    claim.holdings().filter_map(Grant::gpu).collect()
}

impl Books {
    /// A GPU's first plan needs no wait, but from then on claims may rely on it.
    fn record_plans(&mut self, inventory: &Inventory) -> Result<(), Problem> {
        let new = inventory.plans.iter().filter(|(gpu, _)| !self.checkpoint.gpus().contains_key(gpu));
        let new: Vec<_> =
            new.map(|(&gpu, plan)| (gpu, Commitment { plan: plan.clone(), ..Commitment::default() })).collect();
        if new.is_empty() { Ok(()) } else { self.checkpoint.set_gpus(new) }
    }

    fn report(&self, hardware: &dyn Hardware) {
        hardware.commit(self.checkpoint.gpus(), self.checkpoint.held_gpus());
    }
}

impl Deref for OpenBooks<'_> {
    type Target = Books;

    fn deref(&self) -> &Books {
        &self.books
    }
}

impl DerefMut for OpenBooks<'_> {
    fn deref_mut(&mut self) -> &mut Books {
        self.changed = true;
        &mut self.books
    }
}

impl Drop for OpenBooks<'_> {
    fn drop(&mut self) {
        if self.changed {
            self.books.report(self.hardware);
        }
    }
}
