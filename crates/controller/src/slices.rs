//! Inventory to ResourceSlices.

use std::collections::BTreeMap;

use gpudra_model::{Counters, Device, Dialect, Inventory, Pool, Quantity, Share, Surface, Taint, Value};
use k8s_openapi::{
    api::resource::v1::{
        self as api, CapacityRequestPolicy, CapacityRequestPolicyRange, ResourcePool, ResourceSlice, ResourceSliceSpec,
    },
    apimachinery::pkg::api::resource::Quantity as ApiQuantity,
};
use kube::api::ObjectMeta;

use crate::{
    admin_pool::admin_devices,
    packing::{Contents, MAX_DEVICES, pack},
    spacers::{add_spacers, is_spacer},
};

/// Leaves room for what is added to a node's name within the API's 253 characters.
const MAX_NODE_PART: usize = 230;

/// The name of the node's pool of GPUs in one dialect.
pub fn pool_name(node: &str, dialect: Dialect) -> String {
    name_of_pool(node, dialect.into())
}

/// Some schedulers cache by pool name alone, so it must differ from that of every other pool and driver.
pub fn name_of_pool(node: &str, pool: Pool) -> String {
    match pool {
        Pool::Channels => pool.tag(),
        _ => format!("{}/{}", shortened(node), pool.tag()),
    }
}

/// The slices of the GPUs of `node`, at generation 1. A node without devices has none.
///
/// Names are fixed, so two writers collide instead of publishing a device twice. They start with the index because the
/// scheduler takes slices in the order of their names.
pub fn resource_slices(node: &str, inventory: &Inventory) -> Vec<ResourceSlice> {
    let mut slices = Vec::new();
    for dialect in Dialect::ALL {
        let mut specs: Vec<_> = pack(inventory, dialect).iter().map(spec_with).collect();
        let mut device_lists: Vec<_> = specs.iter_mut().filter_map(|spec| spec.devices.as_mut()).collect();
        add_spacers(&mut device_lists, &inventory.features.unwrap_or_default());
        slices.extend(pool_of(node, dialect.into(), specs));
    }
    slices
}

pub(crate) fn admin_slices(node: &str, inventory: &Inventory) -> Vec<ResourceSlice> {
    let spec = |devices: &[api::Device]| ResourceSliceSpec { devices: Some(devices.to_vec()), ..Default::default() };
    pool_of(node, Pool::Admin, admin_devices(inventory).chunks(MAX_DEVICES).map(spec).collect())
}

/// Whether two inventories give the same slices. To compare them costs far less than to build the slices.
pub(crate) fn give_same_slices(one: &Inventory, other: &Inventory) -> bool {
    one.features == other.features
        && one.counter_sets == other.counter_sets
        && admin_devices(one) == admin_devices(other)
        && one.offered().count() == other.offered().count()
        && one.offered().zip(other.offered()).all(|(one, other)| is_published_alike(one, other))
}

/// The GPUs, partitions and shares in those of `slices` that gpudra has published, in any dialect.
pub fn own_devices<'a>(slices: impl IntoIterator<Item = &'a ResourceSlice>) -> impl Iterator<Item = &'a api::Device> {
    let of_gpus = slices.into_iter().filter(|slice| matches!(own_pool(slice), Some(Pool::Gpus(_))));
    of_gpus.flat_map(|slice| slice.spec.devices.iter().flatten()).filter(|device| !is_spacer(device))
}

/// The driver name does not tell, because a dialect has that of the vendor's own driver.
pub(crate) fn own_pool(slice: &ResourceSlice) -> Option<Pool> {
    Pool::of(&slice.spec.driver, &slice.spec.pool.name)
}

pub fn empty_slice(node: &str) -> ResourceSlice {
    slice(node, Dialect::Native.into(), 0, 1, ResourceSliceSpec::default())
}

fn spec_with(contents: &Contents) -> ResourceSliceSpec {
    let devices = contents.devices.iter().copied().map(api_device);
    let counter_sets = contents.counter_sets.iter().map(|&(name, set)| counter_set(name, set));
    ResourceSliceSpec {
        devices: unless_empty(devices),
        shared_counters: unless_empty(counter_sets),
        ..Default::default()
    }
}

/// One slice for each of `contents`, of which only the devices and counters are filled in.
fn pool_of(node: &str, pool: Pool, contents: Vec<ResourceSliceSpec>) -> Vec<ResourceSlice> {
    let count = contents.len();
    contents.into_iter().enumerate().map(|(index, contents)| slice(node, pool, index, count, contents)).collect()
}

fn slice(node: &str, pool: Pool, index: usize, count: usize, contents: ResourceSliceSpec) -> ResourceSlice {
    ResourceSlice {
        metadata: ObjectMeta { name: Some(slice_name(node, pool, index)), ..Default::default() },
        spec: ResourceSliceSpec {
            driver: pool.driver_name().into(),
            node_name: Some(node.into()),
            pool: ResourcePool { name: name_of_pool(node, pool), generation: 1, resource_slice_count: count as i64 },
            ..contents
        },
    }
}

fn slice_name(node: &str, pool: Pool, index: usize) -> String {
    // With dashes, node `a` in the dialect `gpudra-nvidia` would get the names of the native node `nvidia-a`.
    let separator = if pool == Pool::Gpus(Dialect::Native) { '-' } else { '.' };
    format!("{index:03}{separator}{}{separator}{}", pool.tag(), shortened(node))
}

/// The API server drops an empty list, which would then never compare equal.
fn unless_empty<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    let items: Vec<_> = items.collect();
    if items.is_empty() { None } else { Some(items) }
}

/// Compares everything that [`api_device`] reads.
fn is_published_alike(one: &Device, other: &Device) -> bool {
    one.name == other.name
        && one.dialect == other.dialect
        && one.share == other.share
        && one.consumes == other.consumes
        && one.taints == other.taints
        && one.attributes == other.attributes
        && one.capacity == other.capacity
        && (one.dialect.is_native() || one.surface() == other.surface())
}

fn api_device(device: &Device) -> api::Device {
    let pooled_share = device.share.filter(|share| share.pooled);
    let Surface { attributes, capacity } = device.surface();
    let attributes = attributes.iter().map(|(&name, value)| (name.to_owned(), device_attribute(value)));
    let capacity = capacity.iter().map(|(&name, &amount)| {
        let request_policy = pooled_share.map(|share| request_policy(name, amount, share));
        (name.to_owned(), api::DeviceCapacity { value: quantity(amount), request_policy })
    });
    let consumed = device
        .consumes
        .iter()
        .map(|(set, amounts)| api::DeviceCounterConsumption { counter_set: set.clone(), counters: counters(amounts) });
    api::Device {
        name: device.name.clone(),
        attributes: Some(attributes.collect()),
        capacity: Some(capacity.collect()),
        allow_multiple_allocations: pooled_share.is_some().then_some(true),
        consumes_counters: unless_empty(consumed),
        taints: unless_empty(device.taints.iter().map(api_taint)),
        ..Default::default()
    }
}

/// Without a default, a claim that names no amount would take all of a capacity.
fn request_policy(name: &str, amount: u64, share: Share) -> CapacityRequestPolicy {
    let (default, min, max) = match name {
        // The node refuses too small an amount by name. The scheduler would round it up without a word.
        "memory" => (share.memory, 0, amount),
        // A quota counts devices, so one device must not take the shares of several.
        "shares" => (1, 1, 1),
        _ => (0, 0, amount),
    };
    let range = CapacityRequestPolicyRange { min: quantity(min), max: Some(quantity(max)), step: None };
    CapacityRequestPolicy { default: Some(quantity(default)), valid_range: Some(range), valid_values: None }
}

pub(crate) fn api_taint(taint: &Taint) -> api::DeviceTaint {
    let effect = if taint.evicts { "NoExecute" } else { "NoSchedule" }.into();
    api::DeviceTaint {
        key: taint.key.into(),
        value: Some(taint.problem.reason.name().into()),
        effect,
        time_added: None,
    }
}

fn counter_set(name: &str, set: &Counters) -> api::CounterSet {
    api::CounterSet { name: name.to_owned(), counters: counters(set) }
}

fn counters(counters: &Counters) -> BTreeMap<String, api::Counter> {
    counters.iter().map(|(name, &amount)| (name.clone(), api::Counter { value: quantity(amount) })).collect()
}

fn quantity(amount: u64) -> ApiQuantity {
    ApiQuantity(Quantity(amount).to_string())
}

/// The value as a ResourceSlice has it.
pub fn device_attribute(value: &Value) -> api::DeviceAttribute {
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
    let hash = format!("-{:08x}", crc32fast::hash(node.as_bytes()));
    let start = &node[..node.floor_char_boundary(MAX_NODE_PART - hash.len())];
    format!("{}{hash}", start.trim_end_matches(['.', '-']))
}

#[cfg(test)]
pub(crate) mod tests {
    use gpudra_model::{
        Answer, Findings, Gpu, Handle, HealthLog, NodeState, PciAddress, PciFunction, Policy, Problem, Reason, Vendor,
    };

    use super::*;

    pub(crate) fn inventory(gpus: u8) -> Inventory {
        let mut findings = Findings::default();
        for bus in 0..gpus {
            let pci = PciFunction::new(PciAddress { bus, ..PciAddress::default() }, Vendor::Nvidia, 1);
            findings.add(pci.clone(), Answer::new(Gpu::new(pci, Handle::Nvidia { minor: None })).into());
        }
        let mut node = NodeState::new("", HealthLog::default(), Default::default());
        node.set_policy(Policy::default());
        let begun = node.now();
        node.take_survey(Vendor::Nvidia, findings, begun);
        node.inventory()
    }

    #[test]
    fn slices_split_at_the_limit() {
        for (gpus, expected) in [(0, vec![]), (128, vec![128]), (129, vec![128, 1])] {
            let slices = resource_slices("node", &inventory(gpus));
            let sizes: Vec<_> = slices.iter().map(|slice| slice.spec.devices.as_ref().map_or(0, Vec::len)).collect();
            assert_eq!(sizes, expected);
            assert!(slices.iter().all(|slice| slice.spec.pool.resource_slice_count == expected.len() as i64));
        }
    }

    #[test]
    fn only_a_change_that_the_slices_show_counts_as_one() {
        let changes: [fn(&mut Device); 8] = [
            |device| device.handle = None,
            |device| device.offered = false,
            |device| device.name.push('x'),
            |device| device.attributes.clear(),
            |device| device.capacity.extend([("more", 1)]),
            |device| device.dialect = Dialect::Of(device.vendor),
            |device| device.share = Some(Share { count: 2, memory: 1, pooled: true }),
            |device| {
                let problem = Problem::new(Reason::Cordoned, "");
                device.taints.push(Taint { key: Taint::CORDONED, problem, evicts: false });
            },
        ];
        let before = inventory(2);
        for (index, change) in changes.into_iter().enumerate() {
            let mut after = before.clone();
            change(&mut after.devices[1]);
            let are_equal = resource_slices("node", &before) == resource_slices("node", &after);
            assert_eq!(are_equal, index == 0, "change {index}");
            assert_eq!(give_same_slices(&before, &after), are_equal, "change {index}");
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
