//! Reads the policy file, once or for as long as gpudra runs.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use gpudra_host::replace_file;
use gpudra_model::{Policy, PolicyError, Problem, Reason, cause_chain};

/// The file is read this often, and taken when two reads agree, so that half a save is never in force.
pub(crate) const POLL_PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyFileError {
    #[error("the policy {} is refused: it cannot be read", path.display())]
    Unreadable { path: PathBuf, source: Arc<io::Error> },
    #[error("the policy {} is refused", path.display())]
    Invalid { path: PathBuf, source: PolicyError },
}

pub fn load_policy(path: &Path) -> Result<Policy, PolicyFileError> {
    Content::read(path).parse(path)
}

/// The outcome of one read.
#[derive(Clone)]
struct Content(Result<Vec<u8>, Arc<io::Error>>);

impl Content {
    fn read(path: &Path) -> Self {
        let read = || {
            let mut bytes = Vec::new();
            // One byte more than the limit is enough to have the file refused.
            File::open(path)?.take(Policy::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        Self(read().map_err(Arc::new))
    }

    fn parse(&self, path: &Path) -> Result<Policy, PolicyFileError> {
        let path = path.to_owned();
        match &self.0 {
            Ok(bytes) => Policy::from_yaml(bytes).map_err(|source| PolicyFileError::Invalid { path, source }),
            Err(error) => Err(PolicyFileError::Unreadable { path, source: Arc::clone(error) }),
        }
    }
}

impl PartialEq for Content {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Ok(ours), Ok(theirs)) => ours == theirs,
            (Err(ours), Err(theirs)) => ours.kind() == theirs.kind(),
            _ => false,
        }
    }
}

pub(crate) struct PolicyFile {
    path: PathBuf,
    /// A copy of the last good one, so that a restart does not turn a typo into an outage.
    last_good: PathBuf,
    settled: Content,
    last_read: Content,
}

impl PolicyFile {
    pub(crate) fn open(path: PathBuf, state_dir: &Path) -> Self {
        let content = Content::read(&path);
        Self { path, last_good: state_dir.join("last-good-policy.yaml"), settled: content.clone(), last_read: content }
    }

    /// Reads the file again. Gives whether it has settled on a new content.
    pub(crate) fn poll(&mut self) -> bool {
        let content = Content::read(&self.path);
        let is_new = content == self.last_read && content != self.settled;
        if is_new {
            self.settled = content.clone();
        }
        self.last_read = content;
        is_new
    }

    /// Parses the settled content, and keeps a copy if it is good.
    pub(crate) fn accept(&self) -> Result<Policy, Problem> {
        let parsed = self.settled.parse(&self.path);
        let policy = parsed.map_err(|error| Problem::new(Reason::PolicyInvalid, cause_chain(&error)))?;
        if let Ok(bytes) = &self.settled.0
            && let Err(error) = replace_file(&self.last_good, bytes, 0o600)
        {
            tracing::warn!("cannot keep a copy of the policy in {}: {error}", self.last_good.display());
        }
        Ok(policy)
    }

    pub(crate) fn last_good(&self) -> Option<Policy> {
        let loaded = load_policy(&self.last_good);
        loaded.inspect_err(|error| tracing::info!("no earlier policy can stand in: {}", cause_chain(error))).ok()
    }
}
