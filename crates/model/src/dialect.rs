//! The names under which a GPU can be offered: gpudra's own, or those of its vendor's DRA driver.
//!
//! A dialect is a translation at the edges. Devices keep their names and their own attributes beneath it.

use serde::{Deserialize, Serialize};

use crate::{DRIVER_NAME, Vendor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Option<Vendor>", into = "Option<Vendor>")]
pub enum Dialect {
    #[default]
    Native,
    Of(Vendor),
}

impl Dialect {
    pub const ALL: [Self; 4] = [Self::Native, Self::Of(Vendor::Nvidia), Self::Of(Vendor::Amd), Self::Of(Vendor::Intel)];

    pub fn driver_name(self) -> &'static str {
        match self {
            Self::Native => DRIVER_NAME,
            Self::Of(vendor) => vendor.rules().driver_name(),
        }
    }

    pub fn of_driver(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dialect| dialect.driver_name() == name)
    }

    /// The dialect of a pool that some node's gpudra publishes. `None` for another driver's, also one of the same name.
    pub fn of_pool(driver: &str, pool: &str) -> Option<Self> {
        let dialect = Self::of_driver(driver)?;
        let is_ours = dialect.is_native() || pool.ends_with(&format!("/{}", dialect.tag()));
        is_ours.then_some(dialect)
    }

    /// Tells this dialect's pools and slices from those of the others, and from those of the vendor's own driver.
    pub fn tag(self) -> String {
        match self {
            Self::Native => "gpudra".into(),
            Self::Of(vendor) => format!("gpudra-{vendor}"),
        }
    }

    pub fn vendor(self) -> Option<Vendor> {
        self.into()
    }

    pub fn is_native(&self) -> bool {
        *self == Self::Native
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
