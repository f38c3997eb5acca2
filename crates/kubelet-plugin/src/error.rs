use gpudra_model::Problem;

use crate::claim::ClaimRef;

/// Why one claim could not be prepared or unprepared. The kubelet shows the text in the pod's Events.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ClaimError {
    #[error("claim {what} {text:?} is malformed: expected letters and digits, with dashes between them")]
    Malformed { what: &'static str, text: String },
    #[error("cannot get claim {claim} from the API server: {cause}. The kubelet will try again")]
    Unreachable { claim: ClaimRef, cause: String },
    #[error("claim {0} does not exist. Delete the pod and create it again")]
    Deleted(ClaimRef),
    #[error("claim {claim} was replaced by one with UID {uid}. Delete the pod and create it again")]
    Replaced { claim: ClaimRef, uid: String },
    #[error("claim {0} is not allocated. Let the scheduler place the pod, rather than setting spec.nodeName")]
    NotAllocated(ClaimRef),
    #[error("device {device} is from pool {pool}, and this node serves {ours}. Let the scheduler place the pod")]
    OtherPool { device: String, pool: String, ours: String },
    #[error(
        "device {device} is from pool {pool}, of the driver that gpudra has replaced. Delete the pod, and its claim if \
         that outlives it"
    )]
    FromBefore { device: String, pool: String },
    #[error(
        "the options in the {origin} are not a valid GpuConfig: {cause}. Correct them and create claim {claim} again"
    )]
    BadOptions { claim: ClaimRef, origin: &'static str, cause: String },
    #[error("the GpuConfig of request {request} does not suit device {device}: {cause}")]
    Limits { request: String, device: String, cause: String },
    #[error(
        "device {device} is shared with claim {other}: {cause}. Give both the same sharing options, or use another GPU"
    )]
    Conflict { device: String, other: Box<ClaimRef>, cause: String },
    #[error("claim {0} was unprepared while it was being prepared. The kubelet will try again")]
    Withdrawn(ClaimRef),
    #[error("unknown device {0}: this node does not have it. Delete the pod, so that its claim is allocated again")]
    UnknownDevice(String),
    #[error("device {device} is held by claim {holder}. It is free once that claim's pods have ended")]
    Held { device: String, holder: ClaimRef },
    #[error(transparent)]
    Node(#[from] Problem),
    #[error("gpudra failed on this claim: {0}. The kubelet will try again")]
    Interrupted(#[from] tokio::task::JoinError),
}

impl ClaimError {
    pub(crate) fn malformed(what: &'static str, text: &str) -> Self {
        Self::Malformed { what, text: text.chars().take(80).collect() }
    }
}
