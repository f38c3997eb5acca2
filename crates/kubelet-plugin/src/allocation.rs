//! Reads gpudra's part out of a ResourceClaim.
//!
//! A claim can have devices in several dialects, and the kubelet then calls once for each. Each call prepares them all.

use gpudra_controller::{parameters_of, pool_name, results_of, results_on};
use gpudra_model::{ClaimConfig, Device, Dialect, Quantity, Sharing};
use k8s_openapi::api::resource::v1::{DeviceAllocationConfiguration, DeviceRequestAllocationResult, ResourceClaim};

use crate::{
    claim::{Claim, ClaimRef, Grant, is_name},
    error::ClaimError,
};

/// What the scheduler gave a claim.
#[derive(Clone, Debug)]
pub(crate) struct Allocation {
    pub(crate) id: ClaimRef,
    pub(crate) asks: Vec<Ask>,
}

/// A grant whose limits are not worked out yet.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ask {
    pub(crate) grant: Grant,
    /// The options that cover its request, the class's before the claim's.
    pub(crate) choices: Vec<Choice>,
    /// What the scheduler set aside of a device with consumable capacity.
    pub(crate) memory: Option<u64>,
}

#[derive(Clone, Debug)]
pub(crate) struct Choice {
    pub(crate) config: ClaimConfig,
    /// Whether it names the request, rather than covering all.
    pub(crate) is_by_name: bool,
    /// How many devices it covers before this one.
    pub(crate) position: usize,
}

impl Allocation {
    /// A claim can be allocated again under the same UID, after its pods have ended.
    pub(crate) fn is(&self, claim: &Claim) -> bool {
        let key = |grant: &Grant| (grant.request.clone(), grant.device.clone(), grant.admin, grant.dialect);
        self.asks.iter().map(|ask| key(&ask.grant)).eq(claim.grants.iter().map(key))
    }
}

impl Ask {
    /// The last choice for this kind of device wins whole.
    pub(crate) fn sharing(&self, device: &Device) -> Result<Option<Sharing>, String> {
        for Choice { config, is_by_name, position } in self.choices.iter().rev() {
            match config.suits(device) {
                Ok(()) => return Ok(config.sharing(device, *position)),
                Err(kind) if *is_by_name => return Err(format!("this device takes the kind {kind}")),
                Err(_) => {}
            }
        }
        Ok(None)
    }
}

/// `called` is the dialect by whose name the kubelet has asked.
pub(crate) fn read(
    id: ClaimRef,
    resource: &ResourceClaim,
    node: &str,
    called: Dialect,
) -> Result<Allocation, ClaimError> {
    let uid = resource.metadata.uid.clone().unwrap_or_default();
    if uid != id.uid.to_string() {
        return Err(ClaimError::Replaced { claim: id, uid });
    }
    let Some(allocation) = resource.status.as_ref().and_then(|status| status.allocation.as_ref()) else {
        return Err(ClaimError::NotAllocated(id));
    };
    let ours = pool_name(node, called);
    if let Some(stray) =
        results_of(resource).find(|result| result.driver == called.driver_name() && result.pool != ours)
    {
        let (device, pool) = (stray.device.clone(), stray.pool.clone());
        return Err(match Dialect::of_pool(&stray.driver, &pool) {
            Some(_) => ClaimError::OtherPool { device, pool, ours },
            None => ClaimError::FromBefore { device, pool },
        });
    }

    let mut entries: Vec<_> = allocation.devices.iter().flat_map(|devices| devices.config.iter().flatten()).collect();
    entries.sort_by_key(|entry| entry.source != "FromClass");
    let results: Vec<_> = results_on(node, resource).collect();
    let mut asks = results.iter().map(|&(dialect, result)| ask(dialect, result)).collect::<Result<Vec<_>, _>>()?;
    for entry in entries {
        let is_served = |dialect: Dialect| dialect == called || results.iter().any(|result| result.0 == dialect);
        let Some((dialect, config)) = config_in(&id, entry, is_served)? else { continue };
        let names = entry.requests.as_deref().unwrap_or_default();
        let covers =
            |request: &str| names.is_empty() || names.iter().any(|name| name == request || name == parent(request));
        let covered =
            asks.iter_mut().zip(&results).filter(|(_, result)| result.0 == dialect && covers(&result.1.request));
        for (position, (ask, _)) in covered.enumerate() {
            // The scheduler fills in the names for a class's options.
            let is_by_name = !names.is_empty() && entry.source != "FromClass";
            ask.choices.push(Choice { config: config.clone(), is_by_name, position });
        }
    }
    Ok(Allocation { id, asks })
}

fn ask(dialect: Dialect, result: &DeviceRequestAllocationResult) -> Result<Ask, ClaimError> {
    let request = parent(&result.request).to_owned();
    if !is_name(&request, 63, "-") {
        return Err(ClaimError::malformed("request", &request));
    }
    let memory = result.consumed_capacity.as_ref().and_then(|consumed| consumed.get("memory")?.0.parse().ok());
    let (device, admin, share_id) = (result.device.clone(), result.admin_access == Some(true), result.share_id.clone());
    let grant = Grant { request, device, dialect, admin, share_id, ..Grant::default() };
    Ok(Ask { grant, choices: Vec::new(), memory: memory.map(|Quantity(bytes)| bytes) })
}

/// `None` for another driver's options.
fn config_in(
    claim: &ClaimRef,
    entry: &DeviceAllocationConfiguration,
    is_served: impl Fn(Dialect) -> bool,
) -> Result<Option<(Dialect, ClaimConfig)>, ClaimError> {
    let Some(opaque) = &entry.opaque else { return Ok(None) };
    let Some(dialect) = Dialect::of_driver(&opaque.driver).filter(|&dialect| is_served(dialect)) else {
        return Ok(None);
    };
    let origin = if entry.source == "FromClass" { "DeviceClass" } else { "claim" };
    let refuse = |cause| ClaimError::BadOptions { claim: claim.clone(), origin, cause };
    let parameters = parameters_of(opaque).map_err(|cause| refuse(format!("their JSON cannot be read ({cause})")))?;
    let config = ClaimConfig::read(dialect, parameters).map_err(refuse)?;
    Ok(Some((dialect, config)))
}

/// A prioritized list gives results named `request/subrequest`.
fn parent(request: &str) -> &str {
    request.split_once('/').map_or(request, |(parent, _)| parent)
}

#[cfg(test)]
mod tests {
    use gpudra_model::Interval;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_claims_options_beat_the_classs_for_the_requests_they_name() {
        let entry = |source, requests: &[&str], interval| {
            let sharing = json!({"strategy": "TimeSlicing", "interval": interval});
            let parameters = json!({"apiVersion": "gpudra.dev/v1", "kind": "GpuConfig", "sharing": sharing});
            json!({"source": source, "requests": requests, "opaque": {"driver": "gpudra.dev", "parameters": parameters}})
        };
        let config = [
            entry("FromClaim", &["a"], "Long"),
            entry("FromClaim", &["b/x"], "Medium"),
            entry("FromClass", &[], "Short"),
        ];
        let results = ["a", "a/x", "b/x", "b/y"]
            .map(|request| json!({"request": request, "driver": "gpudra.dev", "pool": "n/gpudra", "device": "d"}));
        let status = json!({"allocation": {"devices": {"results": results, "config": config}}});
        let resource = serde_json::from_value(json!({"metadata": {"uid": "u"}, "spec": {}, "status": status})).unwrap();
        let id = ClaimRef { uid: "u".to_owned().try_into().unwrap(), namespace: "team".into(), name: "claim".into() };

        let asks = read(id, &resource, "n", Dialect::Native).unwrap().asks;
        let expected = [Interval::Long, Interval::Long, Interval::Medium, Interval::Short];
        assert_eq!(
            Vec::from_iter(asks.iter().map(|ask| ask.choices.last().unwrap().config.clone())),
            expected.map(|interval| Sharing::TimeSlicing { interval }.into())
        );
    }
}
