//! `health.json`, by which a verdict outlasts a restart.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use gpudra_host::replace_file;
use gpudra_model::{HealthLog, Problem, Reason};

/// Where a node keeps its health log.
pub trait HealthStore: Send + Sync {
    /// A log that cannot be read counts as empty, because faults that still show are found again.
    fn load(&self) -> HealthLog;

    fn save(&self, log: &HealthLog) -> Result<(), Problem>;
}

pub struct HealthFile(PathBuf);

impl HealthFile {
    /// It lies beside the checkpoint.
    pub fn in_dir(state_dir: &Path) -> Self {
        Self(state_dir.join("health.json"))
    }

    fn read(&self) -> io::Result<HealthLog> {
        Ok(serde_json::from_slice(&fs::read(&self.0)?)?)
    }

    fn write(&self, log: &HealthLog) -> io::Result<()> {
        replace_file(&self.0, &serde_json::to_vec(log)?, 0o600)
    }
}

impl HealthStore for HealthFile {
    fn load(&self) -> HealthLog {
        self.read().unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                tracing::warn!("{} cannot be read, so only faults that still show count: {error}", self.0.display());
            }
            HealthLog::default()
        })
    }

    fn save(&self, log: &HealthLog) -> Result<(), Problem> {
        self.write(log).map_err(|error| {
            Problem::new(Reason::CheckpointUnusable, format!("cannot write {}: {error}", self.0.display()))
        })
    }
}
