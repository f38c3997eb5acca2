//! Machines with NVIDIA's real NVML and nvidia-smi, over the stand-in in `tests/real-nvml`.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Machine, Output, binary, repository, run};

fn branch_folder(branch: u32) -> PathBuf {
    let tools = env::var("GPUDRA_TEST_TOOLS").expect("`make test` fetches the libraries and says where they are");
    Path::new(&tools).join("real-nvml").join(branch.to_string())
}

/// 535 and 550 are in Debian's releases. 555 is in its experimental suite, which may drop it any day.
pub fn real_branches() -> Vec<u32> {
    if branch_folder(555).exists() {
        return vec![535, 550, 555];
    }
    io::stderr().write_all(b"Debian no longer has NVIDIA's 555, so only 535 and 550 are run.\n").unwrap();
    vec![535, 550]
}

impl Machine {
    /// Two H100, at 0000:1a:00.0 and 0000:1b:00.0.
    pub fn with_real_nvml(branch: u32) -> Self {
        let machine = Self::blank();
        let simulator = PathBuf::from(binary("gpudra-sim").get_program());
        let path = format!("{}:{}", simulator.parent().unwrap().display(), env::var("PATH").unwrap());
        let mut install = Command::new(repository().join("tests/real-nvml/install"));
        run(install.arg(branch_folder(branch)).arg(&machine.root).env("PATH", path), "").ok();
        machine
    }

    /// The folder of the stand-in and its state. It exists only on a machine with the real NVML.
    pub fn stand_in(&self) -> PathBuf {
        self.root.join(".sim/real-nvml")
    }

    /// A program that is to use this machine's GPUs.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        if self.stand_in().exists() { self.with_private_dev(program) } else { Command::new(program) }
    }

    /// As root, the real NVML makes nodes in `/dev` even where there is no driver.
    pub fn with_private_dev(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(repository().join("tests/real-nvml/run"));
        command.arg(&self.root).arg(program);
        command
    }

    /// The machine's own nvidia-smi, real or simulated.
    pub fn nvidia_smi(&self, arguments: &str) -> Output {
        let library_path = format!("LD_LIBRARY_PATH={}", self.stand_in().join("lib").display());
        let program = self.root.join("usr/bin/nvidia-smi");
        run(self.program("env").arg(library_path).arg(program).args(arguments.split(' ')), "")
    }

    /// Starts or ends one of the stand-in's conditions, such as `ecc`.
    pub fn set_condition(&self, gpu: u32, name: &str, holds: bool) {
        let file = self.stand_in().join(format!("{gpu}.{name}"));
        if holds {
            fs::write(file, "").unwrap();
        } else {
            fs::remove_file(file).unwrap();
        }
    }

    pub fn raise_xid(&self, gpu: u32, xid: u32) {
        let mut log = File::options().append(true).open(self.stand_in().join(format!("{gpu}.xids"))).unwrap();
        log.write_all(format!("{xid}\n").as_bytes()).unwrap();
    }

    /// Whether any process has the GPU open, which would keep it from being reset.
    pub fn is_open(&self, gpu: u32) -> bool {
        File::open(self.stand_in().join(format!("{gpu}.open"))).unwrap().try_lock().is_err()
    }
}
