//! Checks that what a CDI spec names is on the host.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use gpudra_tests::items;
use rustix::fs::{major, minor};
use serde_json::Value;

use crate::{
    libraries,
    report::{Report, Status, word},
};

pub(crate) fn check(spec: &Value, devices: &[&Value], report: &mut Report) {
    for name in devices.iter().map(|device| word(&device["name"])) {
        if !items(&spec["devices"]).any(|entry| word(&entry["name"]).ends_with(name)) {
            report.add("nodes", Status::Failed, format!("the spec lacks {name}; `gpudra devices -o cdi` says why"));
        }
    }
    let edits = |kind| items(&spec["devices"]).flat_map(move |entry| items(&entry["containerEdits"][kind]));
    let nodes: BTreeMap<_, _> = edits("deviceNodes").map(|node| (word(&node["hostPath"]), node)).collect();
    for (path, node) in nodes {
        let (status, detail) = check_node(path, node);
        report.add("nodes", status, format!("{path} {detail}"));
    }

    let mounts: BTreeMap<_, _> = edits("mounts")
        .map(|mount| (Path::new(word(&mount["containerPath"])), Path::new(word(&mount["hostPath"]))))
        .collect();
    let missing: Vec<_> = mounts.values().filter(|file| !file.exists()).collect();
    if !missing.is_empty() {
        report.add("files", Status::Failed, format!("the spec names files that are not there: {missing:?}"));
    } else if !mounts.is_empty() {
        report.add("files", Status::Ok, format!("all {} mounts have their file", mounts.len()));
        libraries::check(&mounts, report);
    }
}

fn check_node(path: &str, node: &Value) -> (Status, String) {
    let found = match fs::metadata(path) {
        Err(_) if word(&node["path"]).starts_with("/dev/nvidia") => {
            return (Status::Note, "is not there yet; gpudra makes it, as root, when a claim needs it".into());
        }
        Err(error) => return (Status::Failed, format!("is missing: {error}")),
        Ok(found) => found,
    };
    let number = format!("{}:{}", major(found.rdev()), minor(found.rdev()));
    let expected = format!("{}:{}", node["major"], node["minor"]);
    if !found.file_type().is_char_device() {
        return (Status::Failed, "is not a character device".into());
    }
    if number != expected {
        return (Status::Failed, format!("is device {number}, and the spec says {expected}"));
    }
    match File::open(path) {
        Ok(_) => (Status::Ok, format!("is device {number}, and opens")),
        // A container gets a node of its own, which is open to all.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            (Status::Note, format!("is device {number}; this user may not open it"))
        }
        Err(error) => (Status::Failed, format!("does not open: {error}")),
    }
}
