//! A sysfs tree in a temporary folder, and what the tests of both vendors do with it.

use std::{fmt::Display, fs, os::unix::fs::symlink, path::PathBuf};

use gpudra_host::Host;
use gpudra_model::{Attention, Findings, Gpu, Observation, Reason, VendorBackend};
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;

pub(crate) const FIRST: &str = "0000:05:00.0";
pub(crate) const SECOND: &str = "0000:27:00.0";

pub(crate) struct Tree(TempDir);

/// The path of a function's file within a tree.
pub(crate) fn attribute(address: &str, name: &str) -> String {
    format!("sys/bus/pci/devices/{address}/{name}")
}

impl Tree {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn host(&self) -> Host {
        Host::new(self.0.path(), "/")
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub(crate) fn write(&self, path: &str, text: impl Display) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    pub(crate) fn link(&self, path: &str, target: &str) {
        symlink(target, self.path(path)).unwrap();
    }

    pub(crate) fn add_function(&self, address: &str, id: &str, driver: &str, render_minor: u32) {
        let uevent = format!("DRIVER={driver}\nPCI_CLASS=38000\nPCI_ID={id}\nPCI_SLOT_NAME={address}");
        self.write(&attribute(address, "uevent"), uevent);
        self.write(&attribute(address, &format!("drm/renderD{render_minor}/dev")), format!("226:{render_minor}"));
    }

    /// Puts a folder in the file's place, which not even root can read as a file.
    pub(crate) fn make_unreadable(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
        fs::create_dir(self.path(path)).unwrap();
    }

    /// Puts a FIFO in the file's place, so that opening it waits for the other end.
    pub(crate) fn make_blocking(&self, path: &str) {
        fs::remove_file(self.path(path)).unwrap();
        mkfifoat(CWD, self.path(path), Mode::RWXU).unwrap();
    }
}

pub(crate) fn survey(backend: &dyn VendorBackend) -> Findings {
    backend.survey(&|_| Attention::Full)
}

/// What a survey says of one GPU. A look at that GPU alone must say the same.
#[track_caller]
pub(crate) fn observe(backend: &dyn VendorBackend, address: &str) -> Observation {
    let (function, observation) = survey(backend).gpus.remove(&address.parse().unwrap()).unwrap();
    assert_eq!(backend.survey_one(&function).as_ref(), Some(&observation));
    observation
}

#[track_caller]
pub(crate) fn answered(observation: Observation) -> Gpu {
    match observation {
        Observation::Answered(answer) => answer.gpu,
        other => panic!("no answer: {other:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_unknown(observation: Observation, reason: Reason, words: &str) {
    let Observation::Unknown(problem) = observation else { panic!("not unknown: {observation:?}") };
    assert!(problem.reason == reason && problem.cause.contains(words), "{problem:?}");
}
