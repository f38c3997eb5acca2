//! The backends on a small copy of sysfs, in which a FIFO stands for a call that the kernel does not finish.

mod amd;
mod intel;
mod tree;

use std::panic::{RefUnwindSafe, UnwindSafe};

/// The backends keep the marker traits that they were released with.
const _: () = {
    const fn has_markers<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    has_markers::<gpudra_drm::Amd>();
    has_markers::<gpudra_drm::Intel>();
};
