//! What a waiting pod asks the scheduler for, in one shape for claims, prioritized lists and resource limits.

use gpudra_controller::results_of;
use gpudra_model::{DRIVER_NAME, Pool, Vendor};
use k8s_openapi::api::resource::v1::{
    DeviceClaim, DeviceClass, DeviceConstraint, DeviceRequest, DeviceSubRequest, ExactDeviceRequest, ResourceClaim,
};

use super::{
    case::Case,
    classes::{CLASS_AS_RESOURCE, class_for_limit, class_named},
    explanation::{Cause, Explanation, OrExplained, asks_for_none},
};
use crate::catalog::{Amounts, amount};

/// One way to serve a request. Only a request with `firstAvailable` has several.
pub(super) struct Alternative<'a> {
    pub(super) class: &'a DeviceClass,
    /// Its name is `request` or `request/alternative`.
    pub(super) spec: DeviceSubRequest,
    pub(super) has_admin_access: bool,
    /// Those of its claim's constraints that apply to it.
    pub(super) constraints: Vec<&'a DeviceConstraint>,
}

impl Alternative<'_> {
    pub(super) fn capacity_asked(&self) -> Option<&Amounts> {
        self.spec.capacity.as_ref()?.requests.as_ref()
    }
}

/// Fails for a pod that asks for no GPU, or for one in a way that no class can serve.
pub(super) fn check_limits(case: &Case, claims: &[&ResourceClaim]) -> OrExplained<()> {
    let limits = gpu_limits(case);
    if claims.is_empty() && limits.is_empty() {
        return Err(asks_for_none());
    }
    match limits.iter().find(|(resource, _)| resource.contains("/gpumem") || resource.ends_with("/gpucores")) {
        Some((resource, _)) => {
            let message = format!("No DeviceClass serves the limit {resource}, which is HAMi's");
            let explanation =
                Cause::NoSuchClass.says(message, "Rewrite the manifest with `kubectl gpu convert -f FILE`");
            Err(beside_claims(explanation, claims))
        }
        None => Ok(()),
    }
}

/// For each request that is not allocated yet, its alternatives.
pub(super) fn unallocated<'a>(case: &'a Case, claims: &[&'a ResourceClaim]) -> OrExplained<Vec<Vec<Alternative<'a>>>> {
    let mut requests = Vec::new();
    let waiting = claims.iter().filter(|claim| results_of(claim).next().is_none());
    for claim in waiting.flat_map(|claim| &claim.spec.devices) {
        for request in claim.requests.iter().flatten() {
            requests.push(alternatives_of(case, claim, request)?);
        }
    }
    for (resource, count) in gpu_limits(case) {
        let class = class_for_limit(case, resource).map_err(|explanation| beside_claims(explanation, claims))?;
        let spec = DeviceSubRequest { name: resource.into(), count: count.try_into().ok(), ..Default::default() };
        requests.push(vec![Alternative { class, spec, has_admin_access: false, constraints: Vec::new() }]);
    }
    Ok(requests)
}

/// `explanation` says why a limit is not served. If the pod claims a GPU too, that limit is left over from a conversion.
fn beside_claims(explanation: Explanation, claims: &[&ResourceClaim]) -> Explanation {
    let requests = claims.iter().flat_map(|claim| &claim.spec.devices).flat_map(|it| it.requests.iter().flatten());
    let mut classes = requests.filter_map(|request| Some(request.exactly.as_ref()?.device_class_name.as_str()));
    if !classes.any(|class| class.ends_with(DRIVER_NAME) && class != Pool::Channels.driver_name()) {
        return explanation;
    }
    let cure = "The pod claims a GPU already, so remove its limits for GPUs. If `kubectl apply` has left them there, use \
                `kubectl replace`";
    explanation.cause.says(explanation.message, cure)
}

/// The GPUs that the pod's containers ask for in `resources.limits`, by resource and count.
pub(super) fn gpu_limits(case: &Case) -> Vec<(&str, u64)> {
    let limits = case.containers().filter_map(|container| container.resources.as_ref()?.limits.as_ref()).flatten();
    let gpus = limits.filter(|(name, _)| Vendor::of_resource(name).is_some() || name.starts_with(CLASS_AS_RESOURCE));
    gpus.map(|(name, count)| (name.as_str(), amount(count))).filter(|&(_, count)| count > 0).collect()
}

fn alternatives_of<'a>(
    case: &'a Case,
    claim: &'a DeviceClaim,
    request: &DeviceRequest,
) -> OrExplained<Vec<Alternative<'a>>> {
    let mut specs = Vec::new();
    if let Some(exact) = &request.exactly {
        specs.push(as_sub_request(&request.name, exact.clone()));
    }
    for listed in request.first_available.iter().flatten() {
        specs.push(DeviceSubRequest { name: format!("{}/{}", request.name, listed.name), ..listed.clone() });
    }

    let has_admin_access = request.exactly.as_ref().is_some_and(|exact| exact.admin_access == Some(true));
    let mut alternatives = Vec::new();
    for spec in specs {
        let class = class_named(case, &spec.device_class_name)?;
        let applies = |constraint: &&DeviceConstraint| {
            constraint.requests.as_ref().is_none_or(|names| names.contains(&request.name) || names.contains(&spec.name))
        };
        let constraints = claim.constraints.iter().flatten().filter(applies).collect();
        alternatives.push(Alternative { class, spec, has_admin_access, constraints });
    }
    Ok(alternatives)
}

fn as_sub_request(name: &str, request: ExactDeviceRequest) -> DeviceSubRequest {
    let ExactDeviceRequest { allocation_mode, capacity, count, device_class_name, selectors, tolerations, .. } =
        request;
    DeviceSubRequest { name: name.into(), allocation_mode, capacity, count, device_class_name, selectors, tolerations }
}
