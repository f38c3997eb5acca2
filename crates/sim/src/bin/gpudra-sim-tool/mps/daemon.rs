//! The daemon of `nvidia-cuda-mps-control`. Like the real one, it serves one connection at a time.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::unix::{fs::PermissionsExt, net::UnixStream, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, ExitCode, Stdio},
    thread,
    time::Duration,
};

use anyhow::Result;
use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::geteuid,
};

use super::link::{self, Link, Peer, SOCKET, pipe_directory};

const PRIVILEGED_SOCKET: &str = "control_privileged";
const LOCK: &str = "control_lock";
const LOG_PIPE: &str = "log";
const PERIOD: Duration = Duration::from_millis(10);

pub(super) fn in_foreground() -> Result<ExitCode> {
    let pipes = pipe_directory();
    let _ = fs::create_dir(&pipes);
    let Ok(lock) = File::create(pipes.join(LOCK)) else {
        println!("Cannot access CUDA_MPS_PIPE_DIRECTORY={}", pipes.display());
        return Ok(ExitCode::FAILURE);
    };
    if lock.try_lock().is_err() {
        println!("An instance of this daemon is already running");
        return Ok(ExitCode::FAILURE);
    }
    for name in [SOCKET, PRIVILEGED_SOCKET, LOG_PIPE] {
        let _ = fs::remove_file(pipes.join(name));
    }
    mkfifoat(CWD, pipes.join(LOG_PIPE), Mode::empty())?;
    let _privileged = link::listen(&pipes, PRIVILEGED_SOCKET)?;
    let listener = link::listen(&pipes, SOCKET)?;
    listener.set_nonblocking(true)?;
    for (name, mode) in [(SOCKET, 0o666), (PRIVILEGED_SOCKET, 0o755), (LOCK, 0o666), (LOG_PIPE, 0o777)] {
        fs::set_permissions(pipes.join(name), Permissions::from_mode(mode))?;
    }
    log(&format!("Starting control daemon using socket {}", pipes.join(SOCKET).display()));

    let mut daemon = Daemon::default();
    // The real one outlives its socket. This one does not, so that it ends when its machine is deleted.
    while !daemon.has_quit && pipes.join(SOCKET).exists() {
        match listener.accept() {
            Ok((stream, _)) => drop(daemon.serve(stream)),
            Err(_) => {
                daemon.notice_exit();
                thread::sleep(PERIOD);
            }
        }
    }
    // The sockets stay, so their presence says nothing about a daemon.
    let _ = fs::remove_file(pipes.join(LOG_PIPE));
    Ok(daemon.exit_code.into())
}

/// Ends once the daemon listens.
pub(super) fn in_background() -> Result<ExitCode> {
    let logs = env::var_os("CUDA_MPS_LOG_DIRECTORY").map_or_else(|| "/var/log/nvidia-mps".into(), PathBuf::from);
    let log_file = File::options().create(true).append(true).open(logs.join("control.log"));
    let output = log_file.map_or_else(|_| Stdio::null(), Stdio::from);
    if Link::connect(&pipe_directory(), Peer::FrontEnd).is_ok() {
        println!("An instance of this daemon is already running");
        return Ok(ExitCode::FAILURE);
    }
    let mut command = Command::new(env::current_exe()?);
    let mut daemon = command.arg("-f").stdin(Stdio::null()).stdout(output).stderr(Stdio::null()).spawn()?;
    while Link::connect(&pipe_directory(), Peer::FrontEnd).is_err() {
        if daemon.try_wait()?.is_some() {
            return Ok(ExitCode::FAILURE);
        }
        thread::sleep(PERIOD);
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Default)]
struct Daemon {
    server: Option<Server>,
    has_quit: bool,
    /// It is 1 once any server has failed.
    exit_code: u8,
}

struct Server {
    process: Child,
    /// It is there once the server is ready.
    link: Option<Link>,
}

impl Daemon {
    fn serve(&mut self, stream: UnixStream) -> io::Result<()> {
        let (mut link, peer) = Link::welcome(stream)?;
        match (peer, &mut self.server) {
            (Peer::ReadyServer, Some(server)) => {
                log(&format!("NEW SERVER {}: Ready", server.process.id()));
                server.link = Some(link);
            }
            (Peer::ReadyServer, None) => {}
            (Peer::FailedServer, _) => log("Server encountered a fatal exception. Shutting down"),
            (Peer::FrontEnd, _) => {
                while !self.has_quit {
                    let command = link.next_command()?;
                    log(&format!("Cmd:{command}"));
                    let answer = self.obey(&command).map(|line| line + "\n").unwrap_or_default();
                    // The manual page has the front end give the daemon's exit code. The real one often gives 0.
                    link.answer(&answer, if self.has_quit { self.exit_code } else { 0 })?;
                }
            }
        }
        Ok(())
    }

    /// Gives the line of the answer, if there is one.
    fn obey(&mut self, command: &str) -> Option<String> {
        let server_pid = self.server.as_ref().map(|server| server.process.id().to_string());
        let words: Vec<_> = command.split_whitespace().collect();
        match words[..] {
            ["get_server_list", ..] => server_pid,
            ["start_server", "-uid", user] if let Ok(user) = user.parse() => self.start_server(user),
            ["start_server", ..] => Some("A user id (UID) is required to start a new server".into()),
            ["shutdown_server" | "get_client_list", pid, ..] if server_pid.as_deref() != Some(pid) => {
                Some(format!("Server {pid} not found"))
            }
            ["shutdown_server" | "get_client_list"] => Some("Server 0 not found".into()),
            ["shutdown_server", ..] => {
                self.ask_server_to_end();
                None
            }
            ["get_client_list", ..] => None,
            ["get_default_active_thread_percentage", ..] => Some("100.0".into()),
            ["quit", ..] => {
                self.quit();
                None
            }
            _ => Some(format!("Unknown command \"{}\"", words.first().unwrap_or(&""))),
        }
    }

    /// The program is looked for on the PATH, and the front end is not told if it is missing.
    fn start_server(&mut self, user: u32) -> Option<String> {
        if !geteuid().is_root() && user != geteuid().as_raw() {
            return Some(format!("Insufficient privileges for UID {user}"));
        }
        if self.server.is_some() {
            return None;
        }
        let started = Command::new("nvidia-cuda-mps-server").uid(user).spawn();
        let pid = started.as_ref().map_or(0, Child::id);
        log(&format!("Starting new server {pid} for user {user}"));
        match started {
            Ok(process) => self.server = Some(Server { process, link: None }),
            Err(_) => self.record_exit(pid, 1),
        }
        None
    }

    fn ask_server_to_end(&mut self) {
        if let Some(Server { link: Some(link), .. }) = &mut self.server {
            let _ = link.ask_to_shut_down();
        }
    }

    /// Even with a time limit the real daemon only asks its server to end, and waits for ever for one that hangs.
    fn quit(&mut self) {
        self.ask_server_to_end();
        while self.server.is_some() {
            self.notice_exit();
            thread::sleep(PERIOD);
        }
        log(&format!("Exit with status {}", self.exit_code));
        self.has_quit = true;
    }

    fn notice_exit(&mut self) {
        let Some(server) = &mut self.server else { return };
        let Ok(Some(status)) = server.process.try_wait() else { return };
        let pid = server.process.id();
        self.server = None;
        self.record_exit(pid, status.code().unwrap_or(1));
    }

    fn record_exit(&mut self, pid: u32, code: i32) {
        log(&format!("Server {pid} exited with status {code}"));
        if code != 0 {
            self.exit_code = 1;
        }
    }
}

fn log(text: &str) {
    super::log::line("Control", text);
}
