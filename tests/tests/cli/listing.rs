//! Lays out a host from a listing, whose lines `tests/layouts/README.md` explains.

use std::{
    collections::{BTreeMap, BTreeSet},
    env::consts::ARCH,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::{LazyLock, Mutex},
};

use gpudra_tests::{Machine, items, run, text};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const VERSION: &str = "535.261.03";
const LDCONFIG: &str = "/sbin/ldconfig";

/// The only library that has to work.
pub(crate) static SIMULATED_NVML: LazyLock<Vec<u8>> = LazyLock::new(|| {
    fs::read(machine(VERSION, "runfile").root.join(format!("usr/lib64/libnvidia-ml.so.{VERSION}"))).unwrap()
});

pub(crate) fn machine(version: &str, layout: &str) -> Machine {
    Machine::new(&Machine::edited("gtx1070", &[("\"545.23.08\"", &format!("\"{version}\", layout: {layout}"))]))
}

/// What `gpudra devices -o cdi` says a container gets: the host's file for each of its paths.
pub(crate) fn driver_files(machine: &Machine, arguments: &[&str]) -> BTreeMap<PathBuf, PathBuf> {
    let mut command = gpudra_tests::binary("gpudra");
    let report = gpudra_tests::run(
        command.args(["devices", "-o", "cdi", "--host-mount"]).arg(&machine.root).args(arguments),
        "",
    )
    .json();
    let mount = |file: &Value| (text(&file["containerPath"]).into(), below(&machine.root, text(&file["hostPath"])));
    let files: BTreeMap<_, _> =
        items(&report["devices"]).flat_map(|device| items(&device["containerEdits"]["mounts"])).map(mount).collect();
    assert!(!files.is_empty(), "{report:#}");
    files
}

pub(crate) fn below(root: &Path, path: impl AsRef<Path>) -> PathBuf {
    root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

/// Its paths are this process's.
pub(crate) struct Host {
    pub(crate) machine: Machine,
    /// The root of the system that has the driver.
    pub(crate) root: PathBuf,
    pub(crate) libraries: BTreeSet<PathBuf>,
    pub(crate) programs: BTreeSet<PathBuf>,
    pub(crate) icd_files: BTreeSet<PathBuf>,
    /// What else a container should get.
    pub(crate) others: BTreeSet<PathBuf>,
    folder: PathBuf,
    runpath: String,
}

impl Host {
    pub(crate) fn new(listing: &str) -> Self {
        let machine = machine(VERSION, "no-libraries");
        fs::remove_dir_all(machine.root.join("usr")).unwrap();
        let mut host = Self {
            root: machine.root.clone(),
            folder: machine.root.clone(),
            machine,
            libraries: BTreeSet::new(),
            programs: BTreeSet::new(),
            icd_files: BTreeSet::new(),
            others: BTreeSet::new(),
            runpath: String::new(),
        };
        host.add(listing);
        host
    }

    pub(crate) fn add(&mut self, listing: &str) {
        for line in lines(listing) {
            self.obey(&line.split_whitespace().collect::<Vec<_>>());
        }
    }

    /// The names that the real ldconfig has put in the cache, each with its path in the driver's system.
    pub(crate) fn cache(&self) -> Vec<(String, PathBuf)> {
        let cache = self.root.join("etc/ld.so.cache");
        if !cache.exists() {
            return Vec::new();
        }
        let table = run(Command::new(LDCONFIG).arg("-p").arg("-C").arg(cache), "").ok();
        let entry = |line: &str| Some((line.split_whitespace().next()?.into(), line.split_once(" => ")?.1.into()));
        table.lines().filter_map(entry).collect()
    }

    fn obey(&mut self, words: &[&str]) {
        match *words {
            ["root", folder] => self.root = below(&self.machine.root, folder),
            ["in", folder] => self.folder = below(&self.root, folder),
            ["runpath", folders] => self.runpath = folders.into(),
            ["libraries", ref names @ ..] => {
                for name in names {
                    self.libraries.insert(self.write(&file_name(name), self.library(name)));
                }
            }
            ["32-bit", ref names @ ..] => {
                for name in names {
                    let mut library = self.library(name);
                    library[4] = 1; // ELFCLASS32
                    self.write(&file_name(name), library);
                }
            }
            ["foreign", name, soname] => drop(self.write(name, link_library(soname, &[], &self.runpath))),
            ["programs", ref names @ ..] => {
                for name in names {
                    self.programs.insert(self.write(name, "a program"));
                }
            }
            ["modules" | "data", ref names @ ..] => {
                for name in names {
                    self.others.insert(self.write(name, "data"));
                }
            }
            ["icd", name, library] => {
                let json = json!({"file_format_version": "1.0.0", "ICD": {"library_path": library}});
                let content = if name.ends_with(".icd") { format!("{library}\n") } else { json.to_string() };
                self.icd_files.insert(self.write(name, content));
            }
            ["file", name, ref words @ ..] => drop(self.write(name, words.join(" ").replace("\\n", "\n") + "\n")),
            ["link", name, target] => symlink(target, self.place(name)).unwrap(),
            ["sonames"] => drop(run(Command::new(LDCONFIG).arg("-n").arg(&self.folder), "").ok()),
            ["ldconfig"] => drop(run(Command::new(LDCONFIG).arg("-r").arg(&self.root), "").ok()),
            _ => panic!("a listing cannot say {words:?}"),
        }
    }

    fn library(&self, name: &str) -> Vec<u8> {
        let stem = name.split(".so").next().unwrap();
        if stem == "libnvidia-ml" {
            return SIMULATED_NVML.clone();
        }
        let mut facts = lines(include_str!("../../layouts/libraries.list"));
        let facts = facts.find(|line| line.split(' ').next() == Some(stem)).expect(stem);
        let facts: Vec<_> = facts.split(' ').collect();
        link_library(facts[1], &facts[2..], &self.runpath)
    }

    fn place(&self, name: &str) -> PathBuf {
        let path = below(if name.starts_with('/') { &self.root } else { &self.folder }, name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.place(name);
        fs::write(&path, content).unwrap();
        path
    }
}

fn lines(listing: &str) -> impl Iterator<Item = String> {
    let lines = listing.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.replace("$V", VERSION).replace("$ARCH", ARCH))
}

fn file_name(library: &str) -> String {
    if library.contains(".so") { library.into() } else { format!("{library}.so.{VERSION}") }
}

/// An empty library from the real linker. The soname `-` stands for none.
pub(crate) fn link_library(soname: &str, needed: &[&str], runpath: &str) -> Vec<u8> {
    static LINKED: Mutex<BTreeMap<String, Vec<u8>>> = Mutex::new(BTreeMap::new());
    let key = format!("{soname} {needed:?} {runpath}");
    if let Some(library) = LINKED.lock().unwrap().get(&key) {
        return library.clone();
    }
    let dir = TempDir::new().unwrap();
    let mut linker = Command::new("cc");
    linker.current_dir(&dir).args(["-shared", "-nostdlib", "-o", "out", "-Wl,--no-as-needed"]);
    if soname != "-" {
        linker.arg(format!("-Wl,-soname,{soname}"));
    }
    if !runpath.is_empty() {
        linker.arg(format!("-Wl,-rpath,{runpath}"));
    }
    for (index, name) in needed.iter().enumerate() {
        fs::write(dir.path().join(format!("{index}.so")), link_library(name, &[], "")).unwrap();
        linker.arg(format!("{index}.so"));
    }
    run(linker.args(["-x", "assembler", "-"]), "").ok();
    let library = fs::read(dir.path().join("out")).unwrap();
    LINKED.lock().unwrap().insert(key, library.clone());
    library
}
