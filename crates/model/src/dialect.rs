//! The surfaces under which a GPU can be offered: gpudra's own, or that of its vendor's DRA driver.
//!
//! A dialect is a translation at the edges. Devices keep their names and their own attributes beneath it.

mod amd;
mod intel;
mod nvidia;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{DRIVER_NAME, Device, Gpu, Value, Vendor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Option<Vendor>", into = "Option<Vendor>")]
pub enum Dialect {
    #[default]
    Native,
    Of(Vendor),
}

/// A device as selectors see it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Surface {
    pub attributes: BTreeMap<&'static str, Value>,
    pub capacity: BTreeMap<&'static str, u64>,
}

impl Dialect {
    pub const ALL: [Self; 4] = [Self::Native, Self::Of(Vendor::Nvidia), Self::Of(Vendor::Amd), Self::Of(Vendor::Intel)];

    pub fn driver_name(self) -> &'static str {
        match self {
            Self::Native => DRIVER_NAME,
            Self::Of(Vendor::Nvidia) => "gpu.nvidia.com",
            Self::Of(Vendor::Amd) => "gpu.amd.com",
            Self::Of(Vendor::Intel) => "gpu.intel.com",
        }
    }

    pub fn of_driver(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dialect| dialect.driver_name() == name)
    }

    /// The dialect of a pool that some node's gpudra publishes. `None` for another driver's, also one of the same name.
    pub fn of_pool(driver: &str, pool: &str) -> Option<Self> {
        Self::of_driver(driver).filter(|dialect| dialect.is_native() || pool.ends_with(&format!("/{}", dialect.tag())))
    }

    /// Tells this dialect's pools and slices from those of the others, and from those of the vendor's own driver.
    pub fn tag(self) -> String {
        self.vendor().map_or_else(|| "gpudra".into(), |vendor| format!("gpudra-{vendor}"))
    }

    pub fn vendor(self) -> Option<Vendor> {
        self.into()
    }

    pub fn is_native(&self) -> bool {
        *self == Self::Native
    }

    /// `device` is a part of `gpu`, with its taints.
    pub(crate) fn translate(self, device: &Device, gpu: &Gpu) -> Option<Surface> {
        let mut surface = match self.vendor()? {
            Vendor::Nvidia => nvidia::surface(device, gpu),
            Vendor::Amd => amd::surface(device, gpu),
            Vendor::Intel => intel::surface(device, gpu),
        };
        let standard = device.attributes.iter().filter(|(name, _)| name.starts_with("resource.kubernetes.io/"));
        surface.attributes.extend(standard.map(|(&name, value)| (name, value.clone())));
        surface.capacity.extend(device.capacity.iter().filter(|(name, _)| matches!(**name, "memory" | "shares")));
        Some(surface)
    }
}

impl From<Option<Vendor>> for Dialect {
    fn from(vendor: Option<Vendor>) -> Self {
        vendor.map_or(Self::Native, Self::Of)
    }
}

impl From<Dialect> for Option<Vendor> {
    fn from(dialect: Dialect) -> Self {
        match dialect {
            Dialect::Native => None,
            Dialect::Of(vendor) => Some(vendor),
        }
    }
}

impl Surface {
    /// What the machine did not tell is left out.
    fn with(attributes: impl IntoIterator<Item = (&'static str, Option<Value>)>) -> Self {
        let attributes = attributes.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        Self { attributes, capacity: BTreeMap::new() }
    }
}

fn text(text: impl std::fmt::Display) -> Option<Value> {
    Some(Value::text(text))
}

fn device_id(gpu: &Gpu) -> Option<Value> {
    text(format!("{:#06x}", gpu.pci.id.device))
}
