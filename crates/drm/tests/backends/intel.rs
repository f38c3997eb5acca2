use std::{
    fs::{self, File},
    thread,
};

use gpudra_drm::Intel;
use gpudra_model::{Observation, Reason, Step, Symptom, VendorBackend};

use crate::tree::{FIRST, SECOND, Tree, answered, assert_unknown, attribute, observe};

const FUNCTION: &str = "0000:27:00.1";

/// The first GPU is whole, and the second has one virtual function.
fn two_cards() -> Tree {
    let tree = Tree::new();
    for (address, render_minor) in [(FIRST, 128), (SECOND, 129), (FUNCTION, 130)] {
        tree.add_function(address, "8086:E211", "xe", render_minor);
    }
    for (address, count) in [(FIRST, 0), (SECOND, 1)] {
        tree.write(&attribute(address, "sriov_totalvfs"), 7);
        tree.write(&attribute(address, "sriov_numvfs"), count);
    }
    tree.link(&attribute(SECOND, "virtfn0"), &format!("../{FUNCTION}"));
    tree.link(&attribute(FUNCTION, "physfn"), &format!("../{SECOND}"));
    tree
}

#[test]
fn virtual_functions_are_partitions_of_their_card() {
    let tree = two_cards();
    let gpu = answered(observe(&Intel::new(tree.host()), SECOND));
    let addresses: Vec<_> = gpu.partitions.iter().flatten().map(|partition| partition.address).collect();
    assert_eq!(addresses, [FUNCTION.parse().ok()]);
    assert_eq!(gpu.max_partitions, 7);
}

#[test]
fn a_file_that_cannot_be_read_leaves_only_its_gpu_unknown() {
    for (file, words) in
        [(attribute(SECOND, "sriov_totalvfs"), "sriov_totalvfs"), (attribute(FUNCTION, "uevent"), FUNCTION)]
    {
        let tree = two_cards();
        let intel = Intel::new(tree.host());
        let first = answered(observe(&intel, FIRST));
        tree.make_unreadable(&file);
        assert_unknown(observe(&intel, SECOND), Reason::QueryFailed, words);
        assert_eq!(answered(observe(&intel, FIRST)), first, "{file}");
    }
}

#[test]
fn a_missing_render_node_is_a_fault_and_a_folder_that_cannot_be_listed_is_not() {
    let tree = two_cards();
    let intel = Intel::new(tree.host());
    let folder = attribute(FIRST, "drm");
    fs::remove_dir_all(tree.path(&folder)).unwrap();
    let Observation::Answered(answer) = observe(&intel, FIRST) else { panic!("no answer") };
    assert!(matches!(answer.symptoms[..], [Symptom::Fault(Reason::DeviceNodeMissing, _)]), "{answer:?}");

    tree.write(&folder, "not a folder");
    assert_unknown(observe(&intel, FIRST), Reason::QueryFailed, &folder);
}

#[test]
fn a_change_that_hangs_holds_up_no_other_gpu() {
    let tree = two_cards();
    let intel = Intel::new(tree.host());
    let first = answered(observe(&intel, FIRST));
    let second = answered(observe(&intel, SECOND));
    let count = attribute(FIRST, "sriov_numvfs");
    tree.make_blocking(&count);

    thread::scope(|scope| {
        let change = scope.spawn(|| intel.perform(&first, &Step::VirtualFunctions(0)));
        // This returns once the change is reading the other end, where it waits until this end is closed.
        let kernel = File::options().write(true).open(tree.path(&count)).unwrap();

        assert_unknown(observe(&intel, FIRST), Reason::ChangeUnfinished, "not finished");
        assert_eq!(answered(observe(&intel, SECOND)), second);
        assert_eq!(intel.perform(&second, &Step::VirtualFunctions(0)), Ok(()));

        drop(kernel);
        assert_eq!(change.join().unwrap(), Ok(()));
    });
    assert_eq!(answered(observe(&intel, FIRST)), first);
}
