//! One of NVIDIA's control daemons, with the server that it starts.

use std::{
    fs, io,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use gpudra_host::{Host, sysfs};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, geteuid, kill_process_group, test_kill_process_group, waitid,
};

use super::{MULTI_USER, PIPES, folders, log::Log};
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
    ) -> io::Result<Self> {
        let pipes = dir.join(PIPES);
        folders::open_to_containers(host, &pipes)?;
        let search_path = link_server(driver, dir)?;
        let control = || {
            let mut command = program(driver, CONTROL)?;
            command.env("PATH", &search_path).env("CUDA_VISIBLE_DEVICES", uuid);
            command.env("CUDA_MPS_PIPE_DIRECTORY", &pipes).env("CUDA_MPS_LOG_DIRECTORY", dir);
            io::Result::Ok(command)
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
        let process = command.spawn().map_err(|error| io::Error::other(format!("cannot run {CONTROL}: {error}")))?;
        // The log ends only once our own ends of its pipe are closed.
        drop(command);

        let mut daemon = Self { process, front_end };
        daemon.start_server(&Log::follow(output)?, is_wanted).map_err(io::Error::other)?;
        Ok(daemon)
    }

    /// The server stays. For a client of another user the daemon replaces it, whereas one that we had told to end would
    /// keep new clients waiting for as long as it has an old one.
    fn start_server(&mut self, log: &Log, is_wanted: &dyn Fn() -> bool) -> Result<(), String> {
        let command = format!("start_server -uid {}\n", geteuid().as_raw());
        let mut has_asked = false;
        let outcome = wait_for(START_LIMIT, || {
            if !is_wanted() {
                return Some(Err("it is no longer wanted".into()));
            }
            if let Some(verdict) = log.verdict() {
                return Some(verdict);
            }
            // Until the daemon listens, the command fails.
            if !has_asked {
                has_asked = subprocess::run_within(STEP_LIMIT, &mut self.front_end, &command).is_ok();
            }
            None
        });
        outcome.unwrap_or_else(|| Err(format!("{SERVER} was not ready after {} s", START_LIMIT.as_secs())))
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
    let _ = subprocess::run_within(STEP_LIMIT, front_end, &format!("quit -t {QUIT_SECONDS}\n"));
}

fn program(driver: &Installation, name: &str) -> io::Result<Command> {
    let cure = "install the driver's MPS package, such as Debian's nvidia-cuda-mps";
    driver.tool(name).ok_or_else(|| io::Error::other(format!("the driver has no {name}; {cure}")))
}

/// Gives a folder for the daemon's PATH, on which it looks for the server by name. The two programs need not lie side by
/// side: Debian has the server in /usr/sbin.
fn link_server(driver: &Installation, dir: &Path) -> io::Result<PathBuf> {
    // Where both are missing, the message names the one that users know.
    program(driver, CONTROL)?;
    let server = program(driver, SERVER)?;
    let folder = dir.join("bin");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder)?;
    symlink(server.get_program(), folder.join(SERVER))?;
    Ok(folder)
}
