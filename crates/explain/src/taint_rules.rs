//! Taints that an administrator sets on devices from outside their slices.

use k8s_openapi::api::resource::v1::{DeviceTaint, ResourceSlice};
use serde::Deserialize;

/// The spec of a DeviceTaintRule, which has this shape in each of its API versions.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaintRule {
    device_selector: Option<Selector>,
    taint: DeviceTaint,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selector {
    driver: Option<String>,
    pool: Option<String>,
    device: Option<String>,
    /// 1.34 also selects by class and by CEL. Such rules are left out.
    #[serde(flatten)]
    others: std::collections::BTreeMap<String, serde::de::IgnoredAny>,
}

impl TaintRule {
    pub fn apply(&self, slices: &mut [ResourceSlice]) {
        let Some(selector) = self.device_selector.as_ref().filter(|selector| selector.others.is_empty()) else {
            return;
        };
        let fits = |wanted: &Option<String>, name: &String| wanted.as_ref().is_none_or(|wanted| wanted == name);
        for spec in slices.iter_mut().map(|slice| &mut slice.spec) {
            if !fits(&selector.driver, &spec.driver) || !fits(&selector.pool, &spec.pool.name) {
                continue;
            }
            for device in spec.devices.iter_mut().flatten().filter(|device| fits(&selector.device, &device.name)) {
                device.taints.get_or_insert_default().push(self.taint.clone());
            }
        }
    }
}
