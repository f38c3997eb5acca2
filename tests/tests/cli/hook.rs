//! The hook's own program, on root file systems that an image's author may have chosen.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use gpudra_tests::{Output, assert_contains, run};
use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::json;
use tempfile::TempDir;

const LIBCUDA: &str = "/usr/lib/libcuda.so.1";

/// A folder that stands for the node, with a bundle and a canary in it.
struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        ["bundle/rootfs/etc", "canary"].iter().for_each(|dir| fs::create_dir_all(node.path(dir)).unwrap());
        fs::copy("/etc/ld.so.cache", node.path("canary/ld.so.cache")).unwrap();
        let config = json!({"process": {"env": ["X=\"},\"root\":{\"path\":\"..\"}"]}, "root": {"path": "rootfs"}});
        fs::write(node.path("bundle/config.json"), config.to_string()).unwrap();
        // Written by another process: a file that this one had open might be inherited, and then cannot run.
        fs::write(node.path("program"), gpudra_hook::program().unwrap()).unwrap();
        run(Command::new("install").args([node.path("program"), node.path("hook")]), "").ok();
        node
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn cache(&self) -> PathBuf {
        self.path("bundle/rootfs/etc/ld.so.cache")
    }

    fn run_hook(&self) -> Output {
        let state = json!({"annotations": {"bundle": "/"}, "bundle": self.path("bundle")});
        run(Command::new(self.path("hook")).arg(LIBCUDA).env("LD_PRELOAD", "/nonexistent.so"), &state.to_string())
    }

    /// Every file outside the container's root.
    fn outside(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let entries = ["", "bundle", "canary"].into_iter().flat_map(|dir| fs::read_dir(self.path(dir)).unwrap());
        entries
            .map(|entry| entry.unwrap().path())
            .map(|path| (path.clone(), fs::read(path).unwrap_or_default()))
            .collect()
    }
}

fn listed(cache: &Path) -> Vec<String> {
    let listing = run(Command::new("/sbin/ldconfig").arg("-pC").arg(cache), "").ok();
    listing.lines().filter(|line| line.contains("=>")).map(|line| line.trim().to_owned()).collect()
}

#[test]
fn it_adds_to_a_real_cache_once_and_needs_no_loader() {
    let node = Node::new();
    fs::copy("/etc/ld.so.cache", node.cache()).unwrap();
    let before = listed(&node.cache());
    for _ in 0..2 {
        // A dynamic program's loader would complain of LD_PRELOAD.
        assert_eq!(node.run_hook().stderr, "");
    }
    let (added, kept): (Vec<_>, Vec<_>) = listed(&node.cache()).into_iter().partition(|line| line.ends_with(LIBCUDA));
    assert_eq!((added.len(), kept), (1, before));
}

#[test]
fn a_link_is_followed_inside_the_root() {
    let node = Node::new();
    fs::rename(node.path("bundle/rootfs/etc"), node.path("bundle/rootfs/canary")).unwrap();
    symlink("../../canary", node.path("bundle/rootfs/etc")).unwrap();
    let before = node.outside();
    assert_eq!((node.run_hook().stderr.as_str(), node.outside()), ("", before));
    assert_contains(&listed(&node.path("bundle/rootfs/canary/ld.so.cache")).concat(), &[LIBCUDA]);
}

#[test]
fn no_image_makes_it_change_the_node_or_stop_the_container() {
    fn link_etc(node: &Node, target: impl AsRef<Path>) {
        fs::remove_dir(node.path("bundle/rootfs/etc")).unwrap();
        symlink(target, node.path("bundle/rootfs/etc")).unwrap();
    }
    type Image = fn(&Node);
    let images: [(Image, &str); 9] = [
        (|node| link_etc(node, node.path("canary")), "No such file"),
        (|node| link_etc(node, "../../canary"), "No such file"),
        (|node| link_etc(node, "etc"), "loops"),
        (|node| symlink(node.path("canary/ld.so.cache"), node.cache()).unwrap(), ""),
        (|node| symlink("../../../canary/ld.so.cache", node.cache()).unwrap(), ""),
        (|node| fs::hard_link(node.path("canary/ld.so.cache"), node.cache()).unwrap(), ""),
        (|node| fs::write(node.cache(), &fs::read("/etc/ld.so.cache").unwrap()[..200]).unwrap(), "damaged"),
        (|node| File::create(node.cache()).unwrap().set_len(1 << 40).unwrap(), "at most"),
        (|node| mkfifoat(CWD, node.cache(), Mode::RWXU).unwrap(), "not an ordinary file"),
    ];
    for (index, (image, complaint)) in images.into_iter().enumerate() {
        let node = Node::new();
        image(&node);
        let (before, output) = (node.outside(), node.run_hook());
        assert!(output.code == Some(0) && node.outside() == before, "image {index}: {output:?}");
        assert!(
            output.stderr.contains(complaint) && output.stderr.is_empty() == complaint.is_empty(),
            "image {index}: {output:?}"
        );
        if index == 3 || index == 4 {
            assert_eq!(listed(&node.cache()).len(), 1, "the node's cache has leaked into image {index}");
        }
    }
}
