//! What a GPU's settings were before gpudra changed them, so that they can be put back.
//!
//! The notes lie below `/run`. They outlast a restart of gpudra, and a reboot ends them together with the settings.

use std::{fs, io, path::PathBuf};

use gpudra_host::{Host, replace_file};
use gpudra_model::{Interval, PciAddress};
use serde::{Deserialize, Serialize};

use crate::nvml::ComputeMode;

/// Below the host root.
const FOLDER: &str = "/run/gpudra/settings";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Settings {
    /// `None` where gpudra has left it alone.
    pub(crate) compute_mode: Option<ComputeMode>,
    pub(crate) time_slice: Interval,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Note {
    /// gpudra may have changed the settings, and this is what they were.
    Before(Settings),
    /// They have been put back. The note stays, because a missing one may be the sign of release 0.1, which kept none.
    PutBack,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NoteError {
    #[error("cannot read its earlier settings from {}", .path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot note its earlier settings in {}", .path.display())]
    Write { path: PathBuf, source: io::Error },
}

/// Where the note for one way of sharing one GPU is kept.
pub(crate) struct NoteFile(PathBuf);

impl NoteFile {
    pub(crate) fn for_time_slice(host: &Host, gpu: PciAddress) -> Self {
        Self(host.local(FOLDER).join(format!("{}.time-slice", gpu.gpu_name())))
    }

    pub(crate) fn for_mps(host: &Host, gpu: PciAddress) -> Self {
        Self(host.local(FOLDER).join(format!("{}.mps", gpu.gpu_name())))
    }

    /// A damaged note counts as none, so that it cannot keep a GPU from ever being put back.
    pub(crate) fn read(&self) -> Result<Option<Note>, NoteError> {
        let bytes = match fs::read(&self.0) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(source) => return Err(NoteError::Read { path: self.0.clone(), source }),
        };
        let warn = |error: &_| tracing::warn!("{} is damaged, so the defaults count: {error}", self.0.display());
        Ok(serde_json::from_slice(&bytes).inspect_err(warn).ok())
    }

    pub(crate) fn write(&self, note: Note) -> Result<(), NoteError> {
        let write = || replace_file(&self.0, &serde_json::to_vec(&note)?, 0o644);
        write().map_err(|source| NoteError::Write { path: self.0.clone(), source })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_note_is_read_and_a_damaged_one_counts_as_none() {
        let dir = tempfile::tempdir().unwrap();
        let file = NoteFile::for_time_slice(&Host::new(dir.path(), "/"), PciAddress::default());
        assert_eq!(file.read().unwrap(), None);
        file.write(Note::PutBack).unwrap();
        assert_eq!(file.read().unwrap(), Some(Note::PutBack));

        fs::write(&file.0, r#"{"before": {"computeMode": "Exclusive", "timeSlice": "Short"}}"#).unwrap();
        let settings = Settings { compute_mode: Some(ComputeMode::Exclusive), time_slice: Interval::Short };
        assert_eq!(file.read().unwrap(), Some(Note::Before(settings)));
        fs::write(&file.0, "{").unwrap();
        assert_eq!(file.read().unwrap(), None);
    }
}
