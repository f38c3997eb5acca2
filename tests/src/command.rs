//! Running programs, and judging how they end.

use std::{
    env,
    io::Write,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use crate::repository;

/// The Makefile builds first and says where. A bare `cargo test` does not build other packages' binaries.
static BIN_DIR: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("GPUDRA_TEST_BIN").map_or_else(build_workspace, PathBuf::from));

/// Builds the programs with the profile of the running test, and gives their folder.
fn build_workspace() -> PathBuf {
    // A test is at TARGET/PROFILE/deps/NAME.
    let dir = env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(repository());
    cargo.args(["build", "--quiet", "--workspace", "--target-dir"]).arg(dir.parent().unwrap());
    if dir.ends_with("release") {
        cargo.arg("--release");
    }
    // Build scripts watch these, and would run again if they saw this package's.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    run(&mut cargo, "").ok();
    dir
}

/// One of this workspace's programs.
pub fn binary(name: &str) -> Command {
    Command::new(BIN_DIR.join(name))
}

/// A program that is aimed at the cluster of `scripts/with-cluster`, and never at one of the user's own.
pub fn tool(name: &str) -> Command {
    assert!(env::var_os("CLUSTER_STATE").is_some(), "this test needs the cluster that `make test` starts");
    Command::new(name)
}

#[derive(Debug)]
pub struct Output {
    pub command: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn run(command: &mut Command, input: &str) -> Output {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Output {
        command: format!("{command:?}"),
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

impl Output {
    pub fn result(self) -> Result<String, Self> {
        if self.code == Some(0) { Ok(self.stdout) } else { Err(self) }
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{} failed:\n{}{}", self.command, self.stdout, self.stderr);
        self.stdout
    }

    /// The standard error of a command that must fail, without a panic.
    #[track_caller]
    pub fn error(self) -> String {
        assert!(matches!(self.code, Some(1 | 2)), "expected a clean failure: {self:#?}");
        self.stderr
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}

/// A process in a group of its own, which ends with it.
pub struct Background(Child);

impl Background {
    pub fn start(command: &mut Command) -> Self {
        Self(command.process_group(0).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Either fails only if the process has ended already, and a panic here would hide the test's own.
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}
