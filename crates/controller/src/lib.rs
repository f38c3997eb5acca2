//! gpudra's dealings with the API server about its node: ResourceSlices, Events, labels, conditions, claims, evictions,
//! and what the cluster serves.

mod admin_pool;
mod claims;
mod cluster;
mod conditions;
mod deprecated;
mod events;
mod eviction;
mod eviction_turns;
mod features;
mod known_slices;
mod labels;
mod leftovers;
mod new_event;
mod node_users;
mod objects;
mod overlap;
mod packing;
mod pod_events;
mod problem_event;
mod problem_report;
mod prose_event;
mod publisher;
mod relisting;
mod repair_events;
mod request;
mod retry;
mod servable;
mod slices;
mod spacers;
mod troubled_pods;
mod writes;

pub use claims::{pods_of, results_in_pools, results_of, results_on, tolerates, tolerates_published};
pub use cluster::ClusterWatch;
pub use conditions::Conditions;
#[allow(deprecated)]
pub use deprecated::{node_users, probe_features, problem_in, request};
pub use events::Events;
pub use features::detect_features;
pub use labels::Labeller;
pub use leftovers::{Leftover, left_over_resources};
pub use node_users::{ClaimSearch, NodeUsers, find_node_users};
pub use objects::{get_object, list_all, list_objects, parameters_of};
pub use overlap::Overlap;
pub use pod_events::PodEvents;
pub use problem_event::ProblemEvent;
pub use problem_report::ProblemReport;
pub use publisher::Publisher;
pub use repair_events::{REPAIR_EVENT, RepairEvents, RepairStage, RepairStep};
pub use request::{RequestError, bounded_request};
pub use slices::{device_attribute, empty_slice, name_of_pool, own_devices, pool_name, resource_slices};
pub use spacers::is_spacer;
pub use troubled_pods::{GPU_SICK_EVENT, GPU_WELL_EVENT, TroubledPods};

/// The label selector that finds the chart's driver pods.
pub const DRIVER_PODS: &str = "app.kubernetes.io/name=gpudra";
