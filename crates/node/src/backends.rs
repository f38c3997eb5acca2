use gpudra_model::{Vendor, VendorBackend};

/// A machine's backend for each vendor.
pub trait Backends: Send + Sync {
    fn of(&self, vendor: Vendor) -> &dyn VendorBackend;
}
