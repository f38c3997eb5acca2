//! The ways in which a question to a worker gets no answer.

use std::{io, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::nvml::NvmlError;

/// Why a call gave no answer. The last outcome for a GPU is kept and handed out again, so it can be cloned.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum CallError {
    #[error(transparent)]
    Refused(#[from] NvmlRefusal),
    #[error("gave no answer for {} s", .0.as_secs())]
    Hung(Duration),
    #[error("its worker process ended in the middle of a call")]
    WorkerEnded,
    #[error("its worker process cannot be started")]
    Spawn(#[source] Arc<io::Error>),
    #[error("no worker process is started, because earlier ones are stuck in the kernel driver")]
    TooManyStuck,
    #[error("its worker process gave an answer that cannot be read")]
    Garbled(#[source] Arc<serde_json::Error>),
}

/// What a worker replies when NVML has given it an error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub(crate) enum NvmlRefusal {
    /// NVML's init failed, or the one call that the request stands for.
    #[error(transparent)]
    Call(#[from] NvmlError),
    /// NVML has never given this worker a handle for the GPU.
    #[error(transparent)]
    NotOpened(NvmlError),
    /// One of the many queries of an inspection failed.
    #[error("the query for its {subject} failed")]
    Query { subject: String, source: NvmlError },
}

impl NvmlRefusal {
    pub(crate) fn nvml_error(&self) -> &NvmlError {
        match self {
            Self::Call(error) | Self::NotOpened(error) | Self::Query { source: error, .. } => error,
        }
    }
}

/// Why a GPU's XIDs are not being watched.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub(crate) enum WatchError {
    #[error("NVML does not register it for XIDs")]
    Register(#[source] NvmlError),
    #[error("no thread can be started to wait for its XIDs: {0}")]
    Thread(String),
    #[error("NVML's wait for its XIDs fails")]
    Wait(#[source] NvmlError),
}
