//! What can go wrong in these backends.

use std::sync::Arc;

use gpudra_host::sysfs::ReadError;
use gpudra_model::{PciAddress, Problem, Reason, Step, cause_chain};

/// Why a fact that a decision rests on is not known.
#[derive(Debug, thiserror::Error)]
pub(crate) enum QueryError {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    /// The same error may concern several GPUs, because it is not known whose node that is.
    #[error("a node of the KFD topology may be this GPU's")]
    UnreadableKfdNode(#[source] Arc<ReadError>),
    #[error("the kernel is rebuilding the KFD topology")]
    TopologyRebuilding,
    #[error("its render node appeared while it was being read")]
    RenderNodeAppeared,
    #[error("its link virtfn{0} names no PCI function")]
    BadFunctionLink(u32),
    #[error("its virtual function {0} cannot be read")]
    UnreadableFunction(PciAddress),
}

impl From<QueryError> for Problem {
    fn from(error: QueryError) -> Self {
        Self::new(Reason::QueryFailed, cause_chain(&error))
    }
}

pub(crate) fn unknown_step(step: &Step) -> Problem {
    Problem::new(Reason::SetupFailed, format!("this kind of GPU cannot do {step:?}"))
}
