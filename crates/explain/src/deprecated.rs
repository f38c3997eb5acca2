//! Released items that have successors. Each is a thin layer over its successor.
#![allow(deprecated)]

use serde::Serialize;

use crate::{
    snapshot::Snapshot,
    why::{self, Case, Inquiry},
};

#[deprecated(note = "use `why::Cause`, which has more causes")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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
    CannotTell,
}

#[deprecated(note = "use `why::Explanation`")]
#[derive(Debug, Serialize)]
pub struct Explanation {
    pub cause: Cause,
    pub message: String,
    pub cure: String,
}

/// A cause that [`Cause`] lacks comes as `CannotTell` or `HasGpu`, with its message.
#[deprecated(note = "use `why::Inquiry`")]
pub fn why(case: &Case, snapshot: &Snapshot) -> Explanation {
    let why::Explanation { cause, message, cure } = Inquiry::new(case, snapshot).explain();
    let cause = match cause {
        why::Cause::HasGpu
        | why::Cause::GpuSick
        | why::Cause::ChannelNotShared
        | why::Cause::SpansCliques
        | why::Cause::KubeletFault => Cause::HasGpu,
        why::Cause::NoGpuRequested => Cause::NoGpuRequested,
        why::Cause::NoSuchTemplate => Cause::NoSuchTemplate,
        why::Cause::NoSuchClaim => Cause::NoSuchClaim,
        why::Cause::NoSuchClass => Cause::NoSuchClass,
        why::Cause::SelectorMatchesNothing => Cause::SelectorMatchesNothing,
        why::Cause::MissingAttribute => Cause::MissingAttribute,
        why::Cause::TooFewDevices => Cause::TooFewDevices,
        why::Cause::AllTaken => Cause::AllTaken,
        why::Cause::Tainted => Cause::Tainted,
        why::Cause::ConstraintNotMet => Cause::ConstraintNotMet,
        why::Cause::FeatureGateOff => Cause::FeatureGateOff,
        why::Cause::DriverNotReady => Cause::DriverNotReady,
        why::Cause::PrepareFailed => Cause::PrepareFailed,
        why::Cause::QuotaExceeded
        | why::Cause::NoFreeDevice
        | why::Cause::NotAboutGpus
        | why::Cause::SchedulerFault
        | why::Cause::CannotTell => Cause::CannotTell,
    };
    Explanation { cause, message, cure }
}
