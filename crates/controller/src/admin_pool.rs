//! The devices of the admin pool.

use gpudra_model::{DRIVER_NAME, Inventory};
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};

/// The scheduler pays for every attribute on each node that it looks at, so these have only what picks out a GPU.
pub(crate) fn admin_devices(inventory: &Inventory) -> Vec<Device> {
    let mut devices = Vec::new();
    for gpu in inventory.for_admin_access() {
        let name = gpu.pci.address.gpu_name();
        let attributes = [("gpu", name.clone()), ("vendor", gpu.pci.vendor.to_string())].map(|(key, text)| {
            (format!("{DRIVER_NAME}/{key}"), DeviceAttribute { string: Some(text), ..Default::default() })
        });
        devices.push(Device { name, attributes: Some(attributes.into()), ..Default::default() });
    }
    devices
}
