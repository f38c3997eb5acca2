//! The functions whose errors are text, over those whose errors are enums.

use serde::{Deserialize, Deserializer};

use crate::{ClaimConfig, Device, Dialect, Limits, Policy, Sharing, cause_chain};

impl Limits {
    #[deprecated(note = "use `Limits::for_claim`")]
    pub fn resolve(
        sharing: Option<Sharing>,
        device: &Device,
        granted_memory: Option<u64>,
        neighbours: &[&Self],
    ) -> Result<Self, String> {
        Self::for_claim(sharing, device, granted_memory, neighbours).map_err(|error| cause_chain(&error))
    }
}

impl ClaimConfig {
    #[deprecated(note = "use `ClaimConfig::parse`")]
    pub fn read<'de, D: Deserializer<'de> + Copy>(dialect: Dialect, parameters: D) -> Result<Self, String> {
        let parameters = serde_json::Value::deserialize(parameters).map_err(|error| error.to_string())?;
        Self::parse(dialect, &parameters).map_err(|error| cause_chain(&error))
    }
}

impl Policy {
    #[deprecated(note = "use `Policy::from_yaml`")]
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        Self::from_yaml(bytes).map_err(|error| cause_chain(&error))
    }
}
