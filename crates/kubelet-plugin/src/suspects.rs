//! The prepared claims that the kubelet does not vouch for, and how far the collector has got with each.

use std::time::Instant;

use dashmap::DashMap;

use crate::claim::ClaimUid;

#[derive(Default)]
pub(crate) struct Suspects(DashMap<ClaimUid, Suspicion>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    /// The API server is to be asked about the claim from this time on.
    AskAt(Instant),
    /// The API server has shown it gone once.
    SeenGone,
}

impl Suspects {
    /// Gives how the claim stands, which is `first` if it was not suspected before.
    pub(crate) fn suspect(&self, uid: &ClaimUid, first: Suspicion) -> Suspicion {
        *self.0.entry(uid.clone()).or_insert(first)
    }

    /// Does nothing if the claim has been acquitted since it stood at `from`.
    pub(crate) fn advance(&self, uid: &ClaimUid, from: Suspicion, to: Suspicion) {
        self.0.alter(uid, |_, current| if current == from { to } else { current });
    }

    /// For a claim that stands in another's way.
    pub(crate) fn check_soon(&self, uid: &ClaimUid) {
        let now = Suspicion::AskAt(Instant::now());
        let mut suspicion = self.0.entry(uid.clone()).or_insert(now);
        if *suspicion != Suspicion::SeenGone {
            *suspicion = now;
        }
    }

    /// For a claim that the kubelet asks for again. What the collector has found out about it no longer counts.
    pub(crate) fn acquit(&self, uid: &ClaimUid) {
        self.0.remove(uid);
    }

    pub(crate) fn acquit_all_but(&self, is_suspect: impl Fn(&ClaimUid) -> bool) {
        self.0.retain(|uid, _| is_suspect(uid));
    }

    pub(crate) fn was_seen_gone(&self, uid: &ClaimUid) -> bool {
        self.0.get(uid).is_some_and(|suspicion| *suspicion == Suspicion::SeenGone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_comes_after_a_new_prepare_does_not_count_against_the_claim() {
        let suspects = Suspects::default();
        let uid = ClaimUid::try_from("a".to_owned()).unwrap();
        let asked = suspects.suspect(&uid, Suspicion::AskAt(Instant::now()));
        suspects.acquit(&uid);
        suspects.advance(&uid, asked, Suspicion::SeenGone);
        assert!(!suspects.was_seen_gone(&uid));

        let asked = suspects.suspect(&uid, Suspicion::AskAt(Instant::now()));
        suspects.advance(&uid, asked, Suspicion::SeenGone);
        assert!(suspects.was_seen_gone(&uid));
        suspects.acquit(&uid);
        assert!(!suspects.was_seen_gone(&uid));
    }
}
