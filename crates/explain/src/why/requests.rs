//! What a waiting pod asks the scheduler for, in one shape for claims, prioritized lists and resource limits.

use gpudra_controller::results_of;
use gpudra_model::{Dialect, Vendor, some_of};
use k8s_openapi::api::{
    core::v1::Node,
    resource::v1::{DeviceClass, DeviceConstraint, DeviceSubRequest, ExactDeviceRequest, ResourceClaim},
};

use super::{Case, Cause, DESCRIBE, Explanation, Walk, asks_for_none, cannot_tell};
use crate::market::amount;

/// The chart repeats `extendedResourceName` here, for an API server drops that field while its gate is off.
const EXTENDED_RESOURCE: &str = "gpudra.dev/extended-resource";
const CLASS_AS_RESOURCE: &str = "deviceclass.resource.kubernetes.io/";

/// One of a request's alternatives. Most requests have one.
pub(super) struct Wish<'a> {
    pub(super) class: &'a DeviceClass,
    /// Its name is `request` or `request/alternative`.
    pub(super) terms: DeviceSubRequest,
    pub(super) admin: bool,
    /// The claim's, which are all that can tie its requests together.
    pub(super) constraints: Vec<&'a DeviceConstraint>,
}

/// For each request that is not allocated yet, its alternatives.
pub(super) fn of<'a>(case: &'a Case, claims: &[&'a ResourceClaim]) -> Walk<Vec<Vec<Wish<'a>>>> {
    let (mut requests, limits) = (Vec::new(), limits(case));
    if claims.is_empty() && limits.is_empty() {
        return Err(asks_for_none());
    }
    for devices in
        claims.iter().filter(|claim| results_of(claim).next().is_none()).flat_map(|claim| &claim.spec.devices)
    {
        for request in devices.requests.iter().flatten() {
            let exactly = request
                .exactly
                .clone()
                .map(|exact| (exact.admin_access == Some(true), as_alternative(&request.name, exact)));
            let listed =
                request.first_available.iter().flatten().map(|one| {
                    (false, DeviceSubRequest { name: format!("{}/{}", request.name, one.name), ..one.clone() })
                });
            let wish = |(admin, terms): (bool, DeviceSubRequest)| {
                let covers = |constraint: &&DeviceConstraint| {
                    constraint
                        .requests
                        .as_ref()
                        .is_none_or(|names| names.contains(&request.name) || names.contains(&terms.name))
                };
                let constraints = devices.constraints.iter().flatten().filter(covers).collect();
                Ok(Wish { class: class_named(case, &terms.device_class_name)?, terms, admin, constraints })
            };
            requests.push(exactly.into_iter().chain(listed).map(wish).collect::<Walk<_>>()?);
        }
    }
    for (resource, count) in limits {
        let terms = DeviceSubRequest { name: resource.into(), count: count.try_into().ok(), ..Default::default() };
        requests.push(vec![Wish { class: class_for(case, resource)?, terms, admin: false, constraints: Vec::new() }]);
    }
    Ok(requests)
}

/// The GPUs that the pod's containers ask for the old way.
pub(super) fn limits(case: &Case) -> Vec<(&str, u64)> {
    let limits = case.containers().filter_map(|container| container.resources.as_ref()?.limits.as_ref()).flatten();
    let gpus = limits.filter(|(name, _)| Vendor::of_resource(name).is_some() || name.starts_with(CLASS_AS_RESOURCE));
    gpus.map(|(name, count)| (name.as_str(), amount(count))).filter(|&(_, count)| count > 0).collect()
}

fn as_alternative(name: &str, request: ExactDeviceRequest) -> DeviceSubRequest {
    let ExactDeviceRequest { allocation_mode, capacity, count, device_class_name, selectors, tolerations, .. } =
        request;
    DeviceSubRequest { name: name.into(), allocation_mode, capacity, count, device_class_name, selectors, tolerations }
}

fn class_named<'a>(case: &'a Case, name: &str) -> Walk<&'a DeviceClass> {
    let found = case.classes.iter().find(|class| class.metadata.name.as_deref() == Some(name));
    found.ok_or_else(|| no_such_class(case, name))
}

fn no_such_class(case: &Case, name: &str) -> Explanation {
    let dialect = Dialect::of_driver(&name.replace("mig.", "gpu.")).and_then(Dialect::vendor);
    let names: Vec<_> = case.classes.iter().filter_map(|class| class.metadata.name.as_deref()).collect();
    let cure = match dialect {
        _ if name.contains("vfio") => {
            "gpudra does not support VFIO passthrough, so run this pod under the vendor's driver".into()
        }
        _ if name.starts_with("compute-domain") => {
            "gpudra does not support ComputeDomains, so run this pod under NVIDIA's driver".into()
        }
        Some(vendor) => format!("Add {vendor} to gpudra's Helm value dialect"),
        None if names.is_empty() => "Install gpudra's chart, which brings the classes".into(),
        None => format!("Use one of {}", names.join(", ")),
    };
    Cause::NoSuchClass.says(format!("The DeviceClass {name} does not exist"), cure)
}

fn class_for<'a>(case: &'a Case, resource: &str) -> Walk<&'a DeviceClass> {
    let allocatable = |node: &Node| Some(amount(node.status.as_ref()?.allocatable.as_ref()?.get(resource)?));
    if let Some(node) = case
        .nodes
        .iter()
        .flatten()
        .find(|node| allocatable(node) > Some(0))
        .and_then(|node| node.metadata.name.as_ref())
    {
        return Err(cannot_tell(format!("a device plugin offers {resource} too, as on {node}"), DESCRIBE));
    }
    let served =
        || case.classes.iter().filter_map(|class| Some((class.spec.extended_resource_name.as_deref()?, class)));
    let meant = || case.classes.iter().filter_map(|class| class.metadata.annotations.as_ref()?.get(EXTENDED_RESOURCE));
    let is_gate_off = served().next().is_none() && meant().next().is_some();
    let implied = resource.strip_prefix(CLASS_AS_RESOURCE);
    match served().find(|(name, _)| *name == resource) {
        Some((_, class)) => Ok(class),
        None if is_gate_off && (implied.is_some() || meant().any(|name| name == resource)) => Err(Cause::FeatureGateOff.says(
            format!("The limit {resource} needs the feature gate DRAExtendedResource, which was off when the chart was applied"),
            "Turn it on in the API server, scheduler and kubelets and run `helm upgrade`, or use a ResourceClaim",
        )),
        None if implied.is_some() => class_named(case, implied.unwrap_or_default()),
        None => Err(Cause::NoSuchClass.says(
            format!("No DeviceClass serves the limit {resource}"),
            match some_of(meant()) {
                known if known.is_empty() => "Set gpudra's Helm value extendedResources, or use a ResourceClaim".into(),
                known => format!("Use a ResourceClaim, or one of {known}"),
            },
        )),
    }
}
