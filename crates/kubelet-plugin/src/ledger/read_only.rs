//! A look at a node's stored state that takes no lock and changes nothing, for diagnosis.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use gpudra_controller::NodeUsers;
use gpudra_model::{Commitment, Inventory, Obstacles, PciAddress, Vendor};

use crate::{
    cdi::FILE_PREFIX,
    checkpoint::{
        FILE_NAME,
        format::{self, Parsed},
    },
    claim::Claim,
    handover, hook, state_dir,
};

#[derive(Default)]
pub struct Stored {
    pub commitments: BTreeMap<PciAddress, Commitment>,
    pub held: BTreeSet<PciAddress>,
    /// The checkpoint, its neighbours, and gpudra's CDI specs.
    pub files: Vec<PathBuf>,
    claims: Vec<Claim>,
}

impl Stored {
    /// The pods and claims for whose end a running gpudra would wait.
    pub fn holders_from_before(
        &self,
        users: &NodeUsers,
        node: &str,
        dialects: &BTreeSet<Vendor>,
        inventory: &Inventory,
    ) -> Obstacles {
        handover::holders_from_before(&handover::uses(&self.claims, users, node), users, dialects, inventory)
    }
}

pub fn stored(kubelet_dir: &Path, cdi_dir: &Path) -> Stored {
    let files_in = |dir: &Path| {
        fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_file())
    };
    let is_ours = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(FILE_PREFIX));
    let dir = state_dir(kubelet_dir);
    let files = files_in(&dir)
        .filter(|path| !path.ends_with(hook::FILE_NAME))
        .chain(files_in(cdi_dir).filter(is_ours))
        .collect();
    match fs::read(dir.join(FILE_NAME)).map(|bytes| format::parse(&bytes)) {
        Ok(Parsed::Sound(contents) | Parsed::Damaged(contents, _)) => {
            let claims = contents.entries.into_values().map(|entry| entry.claim).collect();
            Stored { claims, held: contents.holders.keys().copied().collect(), commitments: contents.gpus, files }
        }
        _ => Stored { files, ..Stored::default() },
    }
}
