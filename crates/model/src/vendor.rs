//! What differs between vendors. Each has a folder that implements `VendorRules`, and the rest of the crate asks
//! `Vendor::rules` instead of matching on the vendor.

mod amd;
mod id;
mod intel;
mod nvidia;
mod refusal;
mod registry;
mod rules;
#[cfg(test)]
mod tests;

pub use id::Vendor;
pub(crate) use refusal::{impossible, no_cuts};
pub(crate) use rules::{ConfigKinds, VendorRules, XidMeaning};
