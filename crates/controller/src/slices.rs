//! Inventory to ResourceSlices.

use std::collections::BTreeMap;

use gpudra_model::{Counters, Device, Dialect, Inventory, Quantity, Share, Surface, Taint, Value};
use k8s_openapi::{
    api::resource::v1::{
        self as api, CapacityRequestPolicy, CapacityRequestPolicyRange, ResourcePool, ResourceSlice, ResourceSliceSpec,
    },
    apimachinery::pkg::api::resource::Quantity as ApiQuantity,
};
use kube::api::ObjectMeta;

use crate::packing::{Contents, pack};

/// Leaves room for what is added to a node's name within the API's 253 characters.
const MAX_NODE_PART: usize = 230;

/// The node's pool in one dialect. Some schedulers cache by pool name alone, so it must differ from other drivers' pools.
pub fn pool_name(node: &str, dialect: Dialect) -> String {
    format!("{}/{}", shortened(node), dialect.tag())
}

/// The slices of `node`, at generation 1. A node without devices has none.
///
/// Names are fixed, so two writers collide instead of publishing a device twice. They start with the index because the
/// scheduler takes slices in the order of their names.
pub fn resource_slices(node: &str, inventory: &Inventory) -> Vec<ResourceSlice> {
    let pool = |dialect| {
        let groups = pack(inventory, dialect);
        let slices = groups.iter().enumerate();
        slices.map(|(index, contents)| slice(node, dialect, index, groups.len(), contents)).collect::<Vec<_>>()
    };
    Dialect::ALL.into_iter().flat_map(pool).collect()
}

pub fn empty_slice(node: &str) -> ResourceSlice {
    slice(node, Dialect::Native, 0, 1, &Contents::default())
}

fn slice(node: &str, dialect: Dialect, index: usize, count: usize, contents: &Contents) -> ResourceSlice {
    // Dots keep node `nvidia-a` apart from node `a` in NVIDIA's dialect.
    let joint = if dialect.is_native() { format!("-{}-", dialect.tag()) } else { format!(".{}.", dialect.tag()) };
    let counter_set = |&(name, set): &(&String, _)| api::CounterSet { name: name.clone(), counters: counters(set) };
    ResourceSlice {
        metadata: ObjectMeta { name: Some(format!("{index:03}{joint}{}", shortened(node))), ..Default::default() },
        spec: ResourceSliceSpec {
            driver: dialect.driver_name().into(),
            node_name: Some(node.into()),
            pool: ResourcePool { name: pool_name(node, dialect), generation: 1, resource_slice_count: count as i64 },
            devices: unless_empty(contents.devices.iter().copied().map(api_device)),
            shared_counters: unless_empty(contents.counter_sets.iter().map(counter_set)),
            ..Default::default()
        },
    }
}

/// The API server drops an empty list, which would then never compare equal.
fn unless_empty<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(items.collect::<Vec<_>>()).filter(|items| !items.is_empty())
}

fn api_device(device: &Device) -> api::Device {
    let pooled = device.share.filter(|share| share.pooled);
    let Surface { attributes, capacity: amounts } = device.surface();
    let capacity = |(&name, &amount): (&&str, _)| {
        let request_policy = pooled.map(|share| request_policy(name, amount, share));
        (name.to_owned(), api::DeviceCapacity { value: quantity(amount), request_policy })
    };
    let consumption = |(set, uses): &(String, _)| api::DeviceCounterConsumption {
        counter_set: set.clone(),
        counters: counters(uses),
    };
    api::Device {
        name: device.name.clone(),
        attributes: Some(attributes.iter().map(|(&name, value)| (name.into(), attribute(value))).collect()),
        capacity: Some(amounts.iter().map(capacity).collect()),
        allow_multiple_allocations: pooled.map(|_| true),
        consumes_counters: unless_empty(device.consumes.iter().map(consumption)),
        taints: unless_empty(device.taints.iter().map(taint)),
        ..Default::default()
    }
}

/// Without a default, a claim that names no amount would take all of a capacity.
fn request_policy(name: &str, amount: u64, share: Share) -> CapacityRequestPolicy {
    let (default, min) = match name {
        "memory" => (share.memory, 0),
        "shares" => (1, 1),
        _ => (0, 0),
    };
    let range = CapacityRequestPolicyRange { min: quantity(min), max: Some(quantity(amount)), step: None };
    CapacityRequestPolicy { default: Some(quantity(default)), valid_range: Some(range), valid_values: None }
}

fn taint(taint: &Taint) -> api::DeviceTaint {
    let effect = if taint.evicts { "NoExecute" } else { "NoSchedule" }.into();
    api::DeviceTaint {
        key: taint.key.into(),
        value: Some(taint.problem.reason.name().into()),
        effect,
        time_added: None,
    }
}

fn counters(counters: &Counters) -> BTreeMap<String, api::Counter> {
    counters.iter().map(|(name, &amount)| (name.clone(), api::Counter { value: quantity(amount) })).collect()
}

fn quantity(amount: u64) -> ApiQuantity {
    ApiQuantity(Quantity(amount).to_string())
}

fn attribute(value: &Value) -> api::DeviceAttribute {
    let mut attribute = api::DeviceAttribute::default();
    match value {
        Value::Bool(value) => attribute.bool = Some(*value),
        Value::Int(value) => attribute.int = Some(*value),
        Value::String(value) => attribute.string = Some(value.clone()),
        Value::Version(value) => attribute.version = Some(value.to_string()),
    }
    attribute
}

fn shortened(node: &str) -> String {
    if node.len() <= MAX_NODE_PART {
        return node.to_owned();
    }
    let start = node[..node.floor_char_boundary(MAX_NODE_PART - 9)].trim_end_matches(['.', '-']);
    format!("{start}-{:08x}", crc32fast::hash(node.as_bytes()))
}

#[cfg(test)]
pub(crate) mod tests {
    use gpudra_model::{Gpu, Handle, HealthLog, Inputs, PciAddress, PciFunction, Policy, Survey, Vendor};

    use super::*;

    pub(crate) fn inventory(gpus: u8) -> Inventory {
        let gpu = |bus| {
            let pci = PciFunction::new(PciAddress { bus, ..PciAddress::default() }, Vendor::Nvidia, 1);
            Gpu::new(pci, Handle::Nvidia { minor: None })
        };
        let mut inputs = Inputs::new("", HealthLog::default(), Some(Policy::default()));
        inputs.set_survey(Vendor::Nvidia, Survey { gpus: (0..gpus).map(gpu).collect(), ..Survey::default() });
        inputs.inventory()
    }

    #[test]
    fn r17_slices_split_at_the_limit() {
        for (gpus, expected) in [(0, vec![]), (128, vec![128]), (129, vec![128, 1])] {
            let slices = resource_slices("node", &inventory(gpus));
            let sizes: Vec<_> = slices.iter().map(|slice| slice.spec.devices.as_ref().map_or(0, Vec::len)).collect();
            assert_eq!(sizes, expected);
            assert!(slices.iter().all(|slice| slice.spec.pool.resource_slice_count == expected.len() as i64));
        }
    }

    #[test]
    fn the_longest_node_names_give_valid_and_distinct_names() {
        let name =
            |last| resource_slices(&format!("{}{last}", "a.".repeat(126)), &inventory(1)).remove(0).metadata.name;
        assert_ne!(name('x'), name('y'));
        assert!(name('x').is_some_and(|name| name.len() <= 253 && !name.contains(".-")));
    }
}
