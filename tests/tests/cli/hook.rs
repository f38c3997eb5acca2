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
const HOSTS_LIBCUDA: &str = "/usr/lib/libcuda.so.535.261.03";
const COMPAT: &str = "bundle/rootfs/usr/local/cuda/compat";
const NEWER_LIBCUDA: &str = "libcuda.so.595.45.04";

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
        self.run_hook_with(&[LIBCUDA])
    }

    fn run_hook_with(&self, libraries: &[&str]) -> Output {
        let state = json!({"annotations": {"bundle": "/"}, "bundle": self.path("bundle")});
        run(Command::new(self.path("hook")).args(libraries).env("LD_PRELOAD", "/nonexistent.so"), &state.to_string())
    }

    /// Gives the image a folder with a newer libcuda, and gives that file's path.
    fn add_compat(&self, library: &[u8]) -> PathBuf {
        fs::create_dir_all(self.path(COMPAT)).unwrap();
        let path = self.path(COMPAT).join(NEWER_LIBCUDA);
        fs::write(&path, library).unwrap();
        path
    }

    /// Where the image's cache sends a loader first for libcuda.
    fn chosen_libcuda(&self) -> String {
        let entry = listed(&self.cache()).into_iter().find(|line| line.starts_with("libcuda.so.1 ")).unwrap();
        entry.split_once("=> ").unwrap().1.to_owned()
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

/// A library with the note that NVIDIA's has, as the C compiler makes it.
fn library_for(branches: &str) -> Vec<u8> {
    let source = format!(
        r#".section .note.cuda.fwd_compatibility, "a", %note
        .long 19, 2f - 1f, 0
        .asciz "NVIDIA Corporation"
        .balign 4
        1: .asciz "{{\"format\":1,\"driver\":[{branches}]}}"
        2: .balign 4
        "#
    );
    let dir = TempDir::new().unwrap();
    let library = dir.path().join("library");
    let mut compiler = Command::new("cc");
    run(compiler.args(["-shared", "-nostdlib", "-s", "-x", "assembler", "-", "-o"]).arg(&library), &source).ok();
    fs::read(library).unwrap()
}

#[test]
fn an_images_newer_libcuda_comes_first_only_on_a_branch_that_it_lists() {
    let images_libcuda = format!("/usr/local/cuda/compat/{NEWER_LIBCUDA}");
    for (branches, expected) in [("535,570", images_libcuda.as_str()), ("570,580", LIBCUDA)] {
        let node = Node::new();
        node.add_compat(&library_for(branches));
        // A container with two claims has the hook twice.
        for _ in 0..2 {
            assert_eq!(node.run_hook_with(&[LIBCUDA, HOSTS_LIBCUDA]).stderr, "");
            assert_eq!(node.chosen_libcuda(), expected, "{branches}");
        }
    }
}

#[test]
fn a_spec_that_does_not_tell_the_drivers_version_keeps_the_hosts_libcuda() {
    let node = Node::new();
    node.add_compat(&library_for("535"));
    assert_eq!(node.run_hook().stderr, "");
    assert_eq!(node.chosen_libcuda(), LIBCUDA);
}

#[test]
fn no_compat_folder_makes_it_use_or_change_the_node_or_lose_the_hosts_libcuda() {
    /// Moves the image's library out to the node, and leaves a link to it in place of `path`.
    fn link_out(node: &Node, library: &Path, path: &Path, target: impl AsRef<Path>) {
        fs::rename(library, node.path("canary").join(NEWER_LIBCUDA)).unwrap();
        let _ = fs::remove_dir(path);
        symlink(target, path).unwrap();
    }
    fn replace_with_fifo(library: &Path, path: &Path) {
        fs::remove_file(library).unwrap();
        let _ = fs::remove_dir(path);
        mkfifoat(CWD, path, Mode::RWXU).unwrap();
    }
    fn crowd(node: &Node) {
        for number in 0..300 {
            fs::write(node.path(COMPAT).join(format!("lib{number}.so")), "").unwrap();
        }
    }
    type Image = fn(&Node, &Path);
    let images: [(Image, &str); 9] = [
        (|node, library| link_out(node, library, &node.path(COMPAT), node.path("canary")), ""),
        (|node, library| link_out(node, library, &node.path(COMPAT), "../../../../../canary"), ""),
        (|node, library| link_out(node, library, library, node.path("canary").join(NEWER_LIBCUDA)), ""),
        (|node, library| link_out(node, library, &node.path(COMPAT), "compat"), "loops"),
        (|_, library| replace_with_fifo(library, library), ""),
        (|node, library| replace_with_fifo(library, &node.path(COMPAT)), "Not a directory"),
        (|_, library| fs::write(library, "INPUT(libcuda.so.1)").unwrap(), "not for this machine"),
        (|_, library| fs::hard_link(library, library.with_file_name("libcuda.so.600.1")).unwrap(), "more than one"),
        (|node, _| crowd(node), "at most 256"),
    ];
    let library = library_for("535");
    for (index, (image, complaint)) in images.into_iter().enumerate() {
        let node = Node::new();
        image(&node, &node.add_compat(&library));
        let before = node.outside();
        let output = node.run_hook_with(&[LIBCUDA, HOSTS_LIBCUDA]);
        assert!(output.code == Some(0) && node.outside() == before, "image {index}: {output:?}");
        assert_contains(&output.stderr, &[complaint]);
        assert_eq!(output.stderr.is_empty(), complaint.is_empty(), "image {index}: {output:?}");
        assert_eq!(node.chosen_libcuda(), LIBCUDA, "image {index}");
    }
}

#[test]
fn links_beside_a_suitable_libcuda_reach_nothing_on_the_node() {
    let node = Node::new();
    let library = node.add_compat(&library_for("535"));
    fs::copy(&library, node.path("canary/libnode.so")).unwrap();
    symlink(node.path("canary/libnode.so"), library.with_file_name("libnode.so")).unwrap();
    mkfifoat(CWD, library.with_file_name("libfifo.so"), Mode::RWXU).unwrap();
    symlink(node.path("canary"), node.path("bundle/rootfs/etc/ld.so.conf.d")).unwrap();

    let before = node.outside();
    assert_eq!(node.run_hook_with(&[LIBCUDA, HOSTS_LIBCUDA]).stderr, "");
    assert!(node.outside() == before);
    let listing = listed(&node.cache()).concat();
    assert!(
        listing.contains(NEWER_LIBCUDA) && !listing.contains("libnode") && !listing.contains("libfifo"),
        "{listing}"
    );
}

#[test]
fn no_damage_to_a_libcuda_stops_the_container() {
    let node = Node::new();
    let library = library_for("570");
    let note = library.windows(6).position(|bytes| bytes == b"NVIDIA").unwrap() - 12;
    let section_table = u64::from_le_bytes(library[40..48].try_into().unwrap()) as usize;
    // Every number that the hook reads lies in the header, the note or the table of sections.
    for at in (0..64).chain(note..note + 64).chain(section_table..library.len()).step_by(4) {
        let mut damaged = library.clone();
        for byte in damaged.iter_mut().skip(at).take(8) {
            *byte = 0xff;
        }
        node.add_compat(&damaged);
        let output = node.run_hook_with(&[LIBCUDA, HOSTS_LIBCUDA]);
        assert_eq!(output.code, Some(0), "at {at}: {output:?}");
    }
}
