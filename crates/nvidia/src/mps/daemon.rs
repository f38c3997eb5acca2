//! One of NVIDIA's control daemons, with the server that it starts.

use std::{
    fs, io,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use gpudra_host::{Host, sysfs};
use gpudra_model::{Problem, cause_chain};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, geteuid, kill_process_group, test_kill_process_group, waitid,
};

use super::{
    folders,
    log::{Log, ServerError},
    paths::{MULTI_USER, PIPES},
};
use crate::{
    installation::Installation,
    subprocess::{self, wait_for},
};

const CONTROL: &str = "nvidia-cuda-mps-control";
const SERVER: &str = "nvidia-cuda-mps-server";
/// gpudra gives up on a prepare long before. This limit is for a daemon that prepared claims still need.
const START_LIMIT: Duration = Duration::from_secs(120);
/// How long a server may wait for its clients before the daemon tells it to end at once.
const QUIT_SECONDS: u64 = 2;
/// For one command, and for each step of a stop.
const STEP_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(super) enum StartError {
    #[error("the driver has no {0}; install the driver's MPS package, such as Debian's nvidia-cuda-mps")]
    MissingProgram(&'static str),
    #[error("cannot run {CONTROL}")]
    Spawn(#[source] io::Error),
    #[error(transparent)]
    Server(#[from] ServerError),
    #[error("{SERVER} was not ready after {} s", START_LIMIT.as_secs())]
    TooSlow,
    #[error("it is no longer wanted")]
    Withdrawn,
    /// The node lacks the driver, or one of its device nodes.
    #[error(transparent)]
    Node(#[from] Problem),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Dropping it ends the daemon and its server.
pub(super) struct Daemon {
    /// It leads a process group, which its servers are in too.
    process: Child,
    front_end: Command,
}

impl Daemon {
    /// Succeeds only once a server has opened the device. The daemon alone starts as well with no server or no GPU.
    pub(super) fn start(
        host: &Host,
        driver: &Installation,
        dir: &Path,
        uuid: &str,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Self, StartError> {
        let pipes = dir.join(PIPES);
        folders::open_to_containers(host, &pipes)?;
        let search_path = link_server(driver, dir)?;
        let control = || {
            let mut command = program(driver, CONTROL)?;
            command.env("PATH", &search_path).env("CUDA_VISIBLE_DEVICES", uuid);
            command.env("CUDA_MPS_PIPE_DIRECTORY", &pipes).env("CUDA_MPS_LOG_DIRECTORY", dir);
            Ok::<_, StartError>(command)
        };

        let mut front_end = control()?;
        if pipes.join("control").exists() {
            // A supervisor that was killed outside a container has left its daemon, beside which no other starts.
            quit(&mut front_end);
        }

        let mut command = control()?;
        command.arg("-f");
        if sysfs::value(dir.join(MULTI_USER)) == Some(true) {
            command.arg("-M");
        }
        let (output, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let process = command.spawn().map_err(StartError::Spawn)?;
        // The log ends only once our own ends of its pipe are closed.
        drop(command);

        let mut daemon = Self { process, front_end };
        daemon.start_server(&Log::follow(output)?, is_wanted)?;
        Ok(daemon)
    }

    /// Starts a server, and leaves it running. The daemon replaces it by itself when a client of another user comes. A
    /// server that has been told to end would instead keep new clients waiting until its last old client has gone.
    fn start_server(&mut self, log: &Log, is_wanted: &dyn Fn() -> bool) -> Result<(), StartError> {
        let command = format!("start_server -uid {}\n", geteuid().as_raw());
        let mut has_asked = false;
        let outcome = wait_for(START_LIMIT, || {
            if !is_wanted() {
                return Some(Err(StartError::Withdrawn));
            }
            if let Some(verdict) = log.verdict() {
                return Some(verdict.map_err(StartError::Server));
            }
            // Until the daemon listens, the command fails.
            if !has_asked {
                has_asked = subprocess::run_within(STEP_LIMIT, &mut self.front_end, &command).is_ok();
            }
            None
        });
        outcome.unwrap_or(Err(StartError::TooSlow))
    }

    /// The process is not reaped here, so that no other can get its id before its group is killed.
    pub(super) fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        !matches!(waitid(WaitId::Pid(Pid::from_child(&self.process)), options), Ok(None))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if !self.has_ended() {
            quit(&mut self.front_end);
        }
        // Even after its time limit the daemon only asks a server to end, so one that hangs would keep the GPU.
        let group = Pid::from_child(&self.process);
        // The kill fails if the group has ended already. The wait below reports one that is still there.
        let _ = kill_process_group(group, Signal::KILL);
        let is_gone = wait_for(STEP_LIMIT, || {
            let _ = self.process.try_wait();
            test_kill_process_group(group).err()
        });
        if is_gone.is_none() {
            tracing::warn!("the MPS processes of group {} have been killed, and are still there", self.process.id());
        }
    }
}

/// Returns when the daemon has ended, if it does so in time. A plain `quit` waits for every client.
fn quit(front_end: &mut Command) {
    if let Err(error) = subprocess::run_within(STEP_LIMIT, front_end, &format!("quit -t {QUIT_SECONDS}\n")) {
        tracing::debug!("an MPS daemon did not take the order to quit: {}", cause_chain(&error));
    }
}

fn program(driver: &Installation, name: &'static str) -> Result<Command, StartError> {
    driver.tool(name).ok_or(StartError::MissingProgram(name))
}

/// Gives a folder for the daemon's PATH, on which it looks for the server by name. The two programs need not lie side by
/// side: Debian has the server in /usr/sbin.
fn link_server(driver: &Installation, dir: &Path) -> Result<PathBuf, StartError> {
    // Where both are missing, the message names the one that users know.
    program(driver, CONTROL)?;
    let server = program(driver, SERVER)?;
    let folder = dir.join("bin");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder)?;
    symlink(server.get_program(), folder.join(SERVER))?;
    Ok(folder)
}
