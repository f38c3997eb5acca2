//! Reads a GPU's KFD nodes while the kernel may be rebuilding them.
//!
//! For each node that comes or goes, `kfd_topology_update_sysfs` removes the folders of all nodes and makes them again.
//! So one GPU's switch of mode makes its neighbours' nodes vanish and move, several times over, and no lock keeps a
//! reader out. `generation_id` alone does not tell: `kfd_topology_remove_device` raises it before the rebuild and
//! `kfd_topology_add_device` after, so a whole reading can fall between two equal values.
//!
//! Therefore no change in a GPU's nodes is believed at once:
//!
//! - While gpudra switches one GPU, another whose mode is the same keeps the nodes that it had, since a switch changes
//!   only the names of their folders. One whose mode has changed must show all of its dies.
//! - Any other change counts once the topology and its generation have stood still for a moment. That covers the
//!   rebuilds that others cause, as by binding a driver.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use dashmap::DashMap;
use gpudra_host::{
    Host,
    sysfs::{self, ReadError},
};
use gpudra_model::{PciAddress, PciFunction, Vendor, lock};

use super::{
    kfd::{self, GpuIds, KfdNode},
    modes,
};
use crate::{changes::ChangeLocks, error::QueryError};

const FOLDER: &str = "/sys/class/kfd/kfd/topology";
/// How long the topology must stand still. A rebuild makes or removes a folder every few microseconds.
const STILLNESS: Duration = Duration::from_millis(20);
/// How often one survey may wait that long, for all of its GPUs together.
const MAX_WAITS: u32 = 50;

/// What earlier readings have shown.
#[derive(Default)]
pub(super) struct Topology {
    known: DashMap<PciAddress, Known>,
    /// It is replaced as a whole, and its lock is never held across I/O.
    gpu_ids: Mutex<GpuIds>,
}

/// The nodes that a GPU was last believed to have.
#[derive(Clone)]
struct Known {
    function: PciFunction,
    mode: Option<String>,
    nodes: Vec<KfdNode>,
}

/// One reading of the whole topology.
struct Snapshot {
    generation: Option<u64>,
    nodes: BTreeMap<PciAddress, Vec<KfdNode>>,
    /// The first node that could not be read, as when a device cgroup hides its GPU.
    unreadable: Option<Arc<ReadError>>,
    overlaps_our_switch: bool,
}

/// One survey's view of the topology. It reads again only where a GPU's nodes are in doubt.
pub(super) struct Reader<'a> {
    topology: &'a Topology,
    host: &'a Host,
    changes: &'a ChangeLocks,
    snapshot: Snapshot,
    /// When a reading first showed what `snapshot` shows.
    unchanged_since: Instant,
    /// Whether a reading has shown the same at least `STILLNESS` later.
    is_still: bool,
    waits: u32,
}

impl Topology {
    pub(super) fn reader<'a>(&'a self, host: &'a Host, changes: &'a ChangeLocks) -> Reader<'a> {
        let snapshot = self.read(host, changes);
        Reader { topology: self, host, changes, snapshot, unchanged_since: Instant::now(), is_still: false, waits: 0 }
    }

    pub(super) fn gpu_ids(&self) -> GpuIds {
        lock(&self.gpu_ids).clone()
    }

    pub(super) fn forget_all_but(&self, gpus: &BTreeSet<PciAddress>) {
        self.known.retain(|address, _| gpus.contains(address));
    }

    fn known(&self, function: &PciFunction) -> Option<Known> {
        let known = self.known.get(&function.address)?.clone();
        (known.function == *function).then_some(known)
    }

    fn read(&self, host: &Host, changes: &ChangeLocks) -> Snapshot {
        let snapshot = Snapshot::read(host, changes);
        let mut gpu_ids = lock(&self.gpu_ids);
        // A node that is missing during a switch will be back.
        if !snapshot.overlaps_our_switch {
            gpu_ids.clear();
        }
        for (&address, nodes) in &snapshot.nodes {
            for id in nodes.iter().filter_map(|node| node.gpu_id) {
                gpu_ids.insert(id, address);
            }
        }
        snapshot
    }
}

impl Reader<'_> {
    /// The GPUs that have nodes, with the little that those say of their PCI function.
    pub(super) fn functions(&self) -> Vec<PciFunction> {
        let mut functions = Vec::new();
        for (&address, nodes) in &self.snapshot.nodes {
            let device_id = nodes.first().map_or(0, |node| node.device_id);
            functions.push(PciFunction::new(address, Vendor::Amd, device_id));
        }
        functions
    }

    /// The nodes of a GPU whose compute mode has just been read as `mode`.
    pub(super) fn nodes_of(&mut self, function: &PciFunction, mode: Option<&str>) -> Result<Vec<KfdNode>, QueryError> {
        let address = function.address;
        let known = self.topology.known(function);
        if let Some(known) = &known {
            if known.mode.as_deref() == mode && self.snapshot.leaves_standing(known) {
                return Ok(known.nodes.clone());
            }
            // The snapshot may be older than this GPU's switch.
            self.read_again();
        }

        let expected_dies = known.map_or(1, |known| kfd::dies(&known.nodes));
        while !self.can_believe(address, expected_dies) {
            if self.waits == MAX_WAITS {
                return Err(QueryError::TopologyRebuilding);
            }
            self.waits += 1;
            thread::sleep(STILLNESS);
            self.read_again();
        }

        let nodes = self.snapshot.nodes_of(address).to_vec();
        let may_have_more = nodes.is_empty() || modes::has_partitions(mode);
        if may_have_more && let Some(error) = &self.snapshot.unreadable {
            return Err(QueryError::UnreadableKfdNode(Arc::clone(error)));
        }
        let known = Known { function: function.clone(), mode: mode.map(str::to_owned), nodes: nodes.clone() };
        self.topology.known.insert(address, known);
        Ok(nodes)
    }

    fn can_believe(&self, gpu: PciAddress, expected_dies: u32) -> bool {
        let lacks_dies = kfd::dies(self.snapshot.nodes_of(gpu)) < expected_dies;
        // A switch that hangs can leave the topology still and half built.
        self.is_still && !(self.snapshot.overlaps_our_switch && lacks_dies)
    }

    fn read_again(&mut self) {
        let has_waited = self.unchanged_since.elapsed() >= STILLNESS;
        let next = self.topology.read(self.host, self.changes);
        if next.generation == self.snapshot.generation && next.nodes == self.snapshot.nodes {
            self.is_still = has_waited;
        } else {
            self.is_still = false;
            self.unchanged_since = Instant::now();
        }
        self.snapshot = next;
    }
}

impl Snapshot {
    fn read(host: &Host, changes: &ChangeLocks) -> Self {
        let start = changes.mark();
        let folder = host.local(FOLDER);
        let mut nodes: BTreeMap<PciAddress, Vec<KfdNode>> = BTreeMap::new();
        let mut errors = Vec::new();
        match sysfs::try_numbered(folder.join("nodes"), "") {
            Ok(dirs) => {
                for (_, dir) in dirs {
                    match KfdNode::read(&dir) {
                        Ok(Some(node)) => nodes.entry(node.gpu(host)).or_default().push(node),
                        Ok(None) => {}
                        Err(error) => errors.push(error),
                    }
                }
            }
            Err(error) => errors.push(error),
        }
        Self {
            generation: sysfs::value(folder.join("generation_id")),
            nodes,
            unreadable: errors.into_iter().next().map(Arc::new),
            overlaps_our_switch: changes.any_since(start),
        }
    }

    fn nodes_of(&self, gpu: PciAddress) -> &[KfdNode] {
        self.nodes.get(&gpu).map_or(&[], Vec::as_slice)
    }

    /// Whether this reading gives no ground to doubt the known nodes of a GPU whose mode is the same.
    fn leaves_standing(&self, known: &Known) -> bool {
        let is_same = self.nodes_of(known.function.address) == known.nodes;
        is_same || (self.overlaps_our_switch && !known.nodes.is_empty())
    }
}
