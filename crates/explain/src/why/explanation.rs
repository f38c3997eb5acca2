//! The answer of `gpudra why`.

use gpudra_model::plain_text;
use serde::Serialize;

/// The advice where the cluster knows more than gpudra.
pub(super) const DESCRIBE: &str = "Read `kubectl describe pod`";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Cause {
    HasGpu,
    NoGpuRequested,
    NoSuchTemplate,
    NoSuchClaim,
    NoSuchClass,
    SelectorMatchesNothing,
    MissingAttribute,
    TooFewDevices,
    AllTaken,
    Tainted,
    ConstraintNotMet,
    FeatureGateOff,
    DriverNotReady,
    PrepareFailed,
    QuotaExceeded,
    NoFreeDevice,
    NotAboutGpus,
    GpuSick,
    CannotTell,
    ChannelNotShared,
    SpansCliques,
    KubeletFault,
    SchedulerFault,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    pub cause: Cause,
    pub message: String,
    pub cure: String,
}

/// What a check passes on to the next one, or the explanation that makes the further checks needless.
pub(super) type OrExplained<T> = Result<T, Explanation>;

impl Cause {
    /// `cure` is empty where there is nothing to do, or where the message has it.
    pub(super) fn says(self, message: impl AsRef<str>, cure: impl AsRef<str>) -> Explanation {
        Explanation { cause: self, message: sentence(message.as_ref()), cure: sentence(cure.as_ref()) }
    }
}

fn sentence(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{}.", plain_text(text).trim_end_matches(['.', ' '])) }
}

pub(super) fn cannot_tell(what_is_known: impl AsRef<str>, advice: &str) -> Explanation {
    Cause::CannotTell.says(format!("gpudra cannot tell why: {}", what_is_known.as_ref()), advice)
}

pub(super) fn asks_for_none() -> Explanation {
    Cause::NoGpuRequested
        .says("The pod asks for no GPU", "Name a claim in its resourceClaims, and in a container's resources.claims")
}
