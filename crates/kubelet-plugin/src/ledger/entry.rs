//! Enters new claims in the checkpoint. Prepares that arrive together share one write and one sync.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use gpudra_model::{Inventory, lock};

use super::{Books, Ledger, Prepared, admission, gpus_of};
use crate::{
    allocation::Allocation,
    cdi::Usable,
    claim::{Claim, Grant},
    error::ClaimError,
};

pub(super) struct Applicant {
    allocation: Allocation,
    /// Filled by whichever prepare gets the books first.
    outcome: Mutex<Option<Result<Entered, ClaimError>>>,
}

/// A claim that is in the checkpoint.
pub(super) struct Entered {
    pub(super) claim: Claim,
    /// Most claims need nothing of the hardware, and get their spec without a second turn at the books.
    pub(super) handed_out: Option<Result<Vec<Prepared>, ClaimError>>,
}

impl Ledger {
    pub(super) fn enter(&self, allocation: &Allocation) -> Result<Entered, ClaimError> {
        let own = Arc::new(Applicant { allocation: allocation.clone(), outcome: Mutex::default() });
        lock(&self.queue).push(Arc::clone(&own));
        let books = self.current_books();
        lock(&self.queue).retain(|other| !Arc::ptr_eq(other, &own));
        let mut books = match (books, lock(&own.outcome).take()) {
            (_, Some(outcome)) => return outcome,
            (books, None) => books?,
        };
        self.enter_all(&mut books, &self.party_of(&own));
        lock(&own.outcome).take().unwrap_or_else(|| Err(ClaimError::Withdrawn(allocation.id.clone())))
    }

    /// Those who wait and have no GPU or claim in common, so that each can be admitted without regard to the others.
    fn party_of(&self, first: &Arc<Applicant>) -> Vec<Arc<Applicant>> {
        let stakes = |applicant: &Applicant| -> BTreeSet<_> {
            let gpus = applicant.allocation.asks.iter().filter_map(|ask| ask.grant.gpu()).map(Ok);
            gpus.chain([Err(applicant.allocation.id.uid.clone())]).collect()
        };
        let (mut taken, mut party) = (stakes(first), vec![Arc::clone(first)]);
        party.extend(lock(&self.queue).extract_if(.., |other| {
            let wanted = stakes(other);
            let joins = wanted.is_disjoint(&taken);
            taken.extend(wanted);
            joins
        }));
        party
    }

    fn enter_all(&self, books: &mut Books, party: &[Arc<Applicant>]) {
        let inventory = self.hardware.inventory();
        let tell = |applicant: &Applicant, outcome| *lock(&applicant.outcome) = Some(outcome);
        let mut admitted = Vec::new();
        for applicant in party {
            let allocation = &applicant.allocation;
            match books.checkpoint.get(&allocation.id.uid).filter(|claim| allocation.is(claim)) {
                Some(claim) => tell(applicant, Ok(Entered { claim: claim.clone(), handed_out: None })),
                None => match admission::admit(allocation, &books.checkpoint, &inventory) {
                    Ok(claim) => admitted.push((applicant, claim)),
                    Err(error) => tell(applicant, Err(error)),
                },
            }
        }
        let mut cleared = Vec::new();
        for (applicant, claim) in &admitted {
            match self.clear(claim, &inventory) {
                Ok(existing) => cleared.push((applicant, claim, existing)),
                Err(error) => tell(applicant, Err(error)),
            }
        }
        if cleared.is_empty() {
            return;
        }

        let claims = cleared.iter().map(|&(_, claim, _)| claim.clone());
        let written = books.record_plans(&inventory).and_then(|()| books.checkpoint.insert(claims));
        for (applicant, claim, existing) in cleared {
            let entered = written.clone().map_err(ClaimError::from).map(|()| {
                books.unfinished.insert(claim.id.uid.clone());
                let is_plain = existing.len() == claim.grants.len()
                    && gpus_of(claim).into_iter().all(|gpu| self.is_plain(books, gpu));
                Entered {
                    claim: claim.clone(),
                    handed_out: is_plain.then(|| self.hand_out(books, claim, &existing, &inventory)),
                }
            });
            tell(applicant, entered);
        }
    }

    /// What is sure to fail does so here, before anything is written. Gives the grants whose devices exist already.
    fn clear<'a>(&self, claim: &'a Claim, inventory: &Inventory) -> Result<Vec<Usable<'a>>, ClaimError> {
        let exists = |grant: &&Grant| inventory.device(&grant.device).is_some_and(|device| device.handle.is_some());
        let existing =
            claim.grants.iter().filter(exists).map(|grant| self.usable(grant, inventory)).collect::<Result<_, _>>()?;
        self.specs.remove(&claim.id.uid)?;
        Ok(existing)
    }
}
