use std::{
    fs::{self, File},
    io,
    ops::Range,
    thread,
};

use gpudra_drm::Amd;
use gpudra_model::{Attention, Observation, PciAddress, Reason, Step, VendorBackend};

use crate::tree::{FIRST, SECOND, Tree, answered, assert_unknown, attribute, observe, survey};

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
const MODE: &str = "current_compute_partition";
const DIES: u32 = 8;

/// The first GPU is whole and has node 1. The second is in two halves, nodes 2 and 3.
fn two_mi300x() -> Tree {
    let tree = Tree::new();
    for (address, render_minor) in [(FIRST, 128), (SECOND, 136)] {
        tree.add_function(address, "1002:74A1", "amdgpu", render_minor);
        tree.write(&attribute(address, "product_name"), "AMD Instinct MI300X");
        tree.write(&attribute(address, "available_compute_partition"), "SPX, DPX, QPX, CPX");
    }
    set_mode(&tree, FIRST, "SPX", 1..2);
    set_mode(&tree, SECOND, "DPX", 2..4);
    tree
}

/// Gives a GPU a mode, and a KFD node with each of these numbers.
fn set_mode(tree: &Tree, address: &str, mode: &str, nodes: Range<u32>) {
    tree.write(&attribute(address, MODE), mode);
    let bus = u32::from(address.parse::<PciAddress>().unwrap().bus);
    let dies = DIES / nodes.len() as u32;
    for (index, node) in (0..).zip(nodes) {
        let location = (bus << 8) | index;
        let properties = format!("simd_count {}\nsimd_per_cu 4\nlocation_id {location}\nnum_xcc {dies}", dies * 152);
        tree.write(&format!("{NODES}/{node}/properties"), properties);
    }
}

fn partition_labels(observation: Observation) -> Vec<String> {
    answered(observation).partitions.into_iter().flatten().map(|partition| partition.label).collect()
}

#[test]
fn a_change_of_mode_shows_at_the_next_look() {
    let tree = two_mi300x();
    let amd = Amd::new(tree.host());
    assert_eq!(answered(observe(&amd, FIRST)).partitions, None);
    assert_eq!(partition_labels(observe(&amd, SECOND)), ["dpx-0", "dpx-1"]);

    set_mode(&tree, SECOND, "QPX", 2..6);
    assert_eq!(partition_labels(observe(&amd, SECOND)), ["qpx-0", "qpx-1", "qpx-2", "qpx-3"]);
}

#[test]
fn a_file_that_cannot_be_read_leaves_only_its_gpu_unknown() {
    for file in
        [attribute(SECOND, MODE), attribute(SECOND, "available_compute_partition"), format!("{NODES}/3/properties")]
    {
        let tree = two_mi300x();
        let amd = Amd::new(tree.host());
        let first = answered(observe(&amd, FIRST));
        tree.make_unreadable(&file);
        assert_unknown(observe(&amd, SECOND), Reason::QueryFailed, &file);
        assert_eq!(answered(observe(&amd, FIRST)), first, "{file}");
    }
}

#[test]
fn a_switch_that_hangs_holds_up_no_other_gpu() {
    let tree = two_mi300x();
    let amd = Amd::new(tree.host());
    let first = answered(observe(&amd, FIRST));
    let second = answered(observe(&amd, SECOND));
    tree.make_blocking(&attribute(FIRST, MODE));
    // More than a FIFO holds, so the write lasts until the test reads it.
    let endless = Step::ComputeMode("x".repeat(2 << 20));

    thread::scope(|scope| {
        let switch = scope.spawn(|| amd.perform(&first, &endless));
        // This returns once the switch has opened the other end.
        let mut kernel = File::open(tree.path(&attribute(FIRST, MODE))).unwrap();
        // The kernel removes every GPU's nodes while it rebuilds the topology.
        fs::remove_dir_all(tree.path(NODES)).unwrap();

        assert_unknown(observe(&amd, FIRST), Reason::ChangeUnfinished, "not finished");
        assert_eq!(answered(observe(&amd, SECOND)), second);
        assert_eq!(amd.perform(&second, &Step::ComputeMode("qpx".into())), Ok(()));

        // Three of its four new nodes are not taken for the whole.
        set_mode(&tree, SECOND, "QPX", 2..6);
        fs::remove_dir_all(tree.path(&format!("{NODES}/5"))).unwrap();
        assert_unknown(amd.survey_one(&second.pci).unwrap(), Reason::QueryFailed, "rebuilding");
        set_mode(&tree, SECOND, "QPX", 2..6);
        assert_eq!(partition_labels(observe(&amd, SECOND)).len(), 4);

        io::copy(&mut kernel, &mut io::sink()).unwrap();
        assert_eq!(switch.join().unwrap(), Ok(()));
    });
}

#[test]
fn a_look_at_one_gpu_opens_no_file_of_another() {
    let tree = two_mi300x();
    let amd = Amd::new(tree.host());
    let second = answered(observe(&amd, SECOND));
    for name in ["uevent", MODE] {
        tree.make_blocking(&attribute(FIRST, name));
    }
    assert_eq!(amd.survey_one(&second.pci).map(answered), Some(second));
}

#[test]
fn a_gpu_that_is_not_asked_for_stays_untouched() {
    let tree = two_mi300x();
    tree.make_blocking(&attribute(FIRST, MODE));
    let findings = Amd::new(tree.host()).survey(&|_| Attention::None);
    let observations: Vec<_> = findings.gpus.into_values().map(|(_, observation)| observation).collect();
    assert_eq!(observations, [Observation::Untouched, Observation::Untouched]);
}

#[test]
fn a_gpu_that_has_left_the_bus_is_gone_though_its_nodes_remain() {
    let tree = two_mi300x();
    let amd = Amd::new(tree.host());
    let first = answered(observe(&amd, FIRST));
    fs::remove_dir_all(tree.path(&attribute(FIRST, ""))).unwrap();
    assert_eq!(amd.survey_one(&first.pci), Some(Observation::Gone));
    assert_eq!(survey(&amd).gpus.len(), 1);
}
