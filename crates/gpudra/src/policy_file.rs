//! Reads the policy file, once or for as long as gpudra runs.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow};
use gpudra_host::replace_file;
use gpudra_model::{Policy, Problem, Reason};

/// The file is read this often, and taken when two reads agree, so that half a save is never in force.
pub(crate) const POLL_PERIOD: Duration = Duration::from_millis(500);

type Content = Result<Vec<u8>, String>;

pub(crate) fn load(path: &Path) -> Result<Policy> {
    parse(path, &read(path)).map_err(|cause| anyhow!(cause))
}

fn read(path: &Path) -> Content {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(Policy::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| format!("it cannot be read: {error}"))
}

fn parse(path: &Path, content: &Content) -> Result<Policy, String> {
    let parsed = content.as_ref().map_err(Clone::clone).and_then(|bytes| Policy::parse(bytes));
    parsed.map_err(|cause| format!("the policy {} is refused: {cause}", path.display()))
}

pub(crate) struct PolicyFile {
    path: PathBuf,
    /// A copy of the last good one, so that a restart does not turn a typo into an outage.
    last_good: PathBuf,
    taken: Content,
    last_read: Content,
}

impl PolicyFile {
    pub(crate) fn open(path: PathBuf, state_dir: &Path) -> Self {
        let content = read(&path);
        Self { path, last_good: state_dir.join("last-good-policy.yaml"), taken: content.clone(), last_read: content }
    }

    /// Whether [`PolicyFile::current`] may have changed.
    pub(crate) fn poll(&mut self) -> bool {
        let content = read(&self.path);
        let is_new = content == self.last_read && content != self.taken;
        if is_new {
            self.taken = content.clone();
        }
        self.last_read = content;
        is_new
    }

    pub(crate) fn current(&self) -> (Option<Policy>, Option<Problem>) {
        match parse(&self.path, &self.taken) {
            Ok(policy) => {
                if let Ok(bytes) = &self.taken
                    && let Err(error) = replace_file(&self.last_good, bytes, 0o600)
                {
                    tracing::warn!("cannot keep a copy of the policy in {}: {error}", self.last_good.display());
                }
                (Some(policy), None)
            }
            Err(cause) => (load(&self.last_good).ok(), Some(Problem::new(Reason::PolicyInvalid, cause))),
        }
    }
}
