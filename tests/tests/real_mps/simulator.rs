//! The simulator's programs say and do what the real ones do.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    process::{Child, Command},
};

use gpudra_tests::{Machine, assert_contains, run, wait_until};
use tempfile::TempDir;

use crate::{CONTROL, SERVER, UNKNOWN_GPU, debian_with, libcuda, uuid_of, with_private_dev};

/// One machine's programs, and a record of all that they have answered.
struct Session {
    machine: Machine,
    scratch: TempDir,
    gpu: String,
    /// The daemon's PATH, on the machine.
    search_path: &'static str,
    daemon: Option<Child>,
    record: Vec<String>,
}

impl Session {
    fn new(machine: Machine) -> Self {
        let scratch = TempDir::new().unwrap();
        Self { machine, scratch, gpu: UNKNOWN_GPU.into(), search_path: "usr/sbin", daemon: None, record: Vec::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = with_private_dev("env");
        command.env("CUDA_MPS_PIPE_DIRECTORY", self.path("pipe")).env("CUDA_MPS_LOG_DIRECTORY", self.path(""));
        command.env("CUDA_VISIBLE_DEVICES", &self.gpu);
        command.arg(format!("PATH={}", self.machine.root.join(self.search_path).display()));
        command.arg(format!("LD_PRELOAD={}", self.machine.root.join(libcuda()).display()));
        command.arg(self.machine.root.join(program));
        command
    }

    fn run(&mut self, program: &str, arguments: &[&str]) {
        let output = run(self.command(program).args(arguments), "");
        // The rest of a help text is NVIDIA's prose.
        let first_line = output.stdout.lines().next();
        self.note(format!("{program} {arguments:?}: {:?} {first_line:?} {:?}", output.code, output.stderr));
    }

    fn ask(&mut self, command: &str) -> String {
        let output = run(&mut self.command(CONTROL), &format!("{command}\n"));
        self.note(format!("{command}: {:?} {:?} {:?}", output.code, output.stdout, output.stderr));
        output.stdout
    }

    fn note(&mut self, line: String) {
        self.record.push(self.comparable(&line));
    }

    /// Without the paths and process ids, which differ from run to run.
    fn comparable(&self, text: &str) -> String {
        let log = self.log();
        let server = log.split("Starting new server ").nth(1).and_then(|rest| rest.split(' ').next());
        let mut text = text.replace(self.scratch.path().to_str().unwrap(), "SCRATCH");
        if let Some(pid) = server {
            for before in ["erver ", "ERVER ", "list ", "\""] {
                text = text.replace(&format!("{before}{pid}"), &format!("{before}PID"));
            }
        }
        text
    }

    fn start_daemon(&mut self) {
        fs::create_dir(self.path("pipe")).unwrap();
        let log = File::create(self.path("output")).unwrap();
        self.daemon = Some(self.command(CONTROL).arg("-f").stdout(log).spawn().unwrap());
        wait_until("the daemon", || run(&mut self.command(CONTROL), "").code, |&code| code == Some(0));
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("output")).unwrap_or_default()
    }

    fn wait_for_log(&self, text: &str) {
        wait_until(text, || self.log(), |log| log.contains(text));
    }

    fn note_files(&mut self) {
        let describe = |entry: fs::DirEntry| format!("{:?} {:o}", entry.file_name(), entry.metadata().unwrap().mode());
        let mut files: Vec<_> = fs::read_dir(self.path("pipe")).unwrap().flatten().map(describe).collect();
        files.sort();
        self.note(files.join(", "));
    }

    fn note_end(&mut self) {
        let code = self.daemon.take().unwrap().wait().unwrap().code();
        self.note(format!("the daemon ends with {code:?}"));
        self.note_files();
    }

    /// Each line's speaker and text.
    fn log_lines(&self) -> Vec<String> {
        let describe = |line: &str| {
            let (head, text) = line.split_once("] ").unwrap();
            format!("{}: {}", head.split_whitespace().nth_back(1).unwrap(), self.comparable(text))
        };
        self.log().lines().map(describe).collect()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
    }
}

/// Runs `script` on the simulator, and with the programs `real` in place of its own. Gives the simulator's log.
fn compare(real: &[&str], script: impl Fn(&mut Session)) -> String {
    let [real, simulated] = [debian_with(real), debian_with(&[])].map(|machine| {
        let mut session = Session::new(machine);
        script(&mut session);
        session
    });
    assert_eq!(simulated.record, real.record);
    // The real ones log more.
    let real_lines = real.log_lines();
    for line in simulated.log_lines() {
        assert!(real_lines.contains(&line), "{line:?} is not among {real_lines:#?}");
    }
    simulated.log()
}

#[test]
#[ignore = "needs root and NVIDIA's programs: make test"]
fn with_no_daemon_both_take_the_same_arguments() {
    compare(&[CONTROL, SERVER], |session| {
        // Driver 535 has no -M.
        for arguments in [&[][..], &["-h"], &["--help"], &["-x"], &["-f", "-M"], &["-f", "-x"]] {
            session.run(CONTROL, arguments);
        }
        session.run(SERVER, &["--help"]);
        session.run(SERVER, &[]);
        fs::write(session.path("pipe"), "").unwrap();
        session.run(CONTROL, &["-f"]);
    });
}

#[test]
#[ignore = "needs root and NVIDIA's programs: make test"]
fn both_daemons_start_with_no_gpu_and_give_the_same_answers() {
    compare(&[CONTROL, SERVER], |session| {
        session.start_daemon();
        session.note_files();
        session.run(CONTROL, &["-f"]);
        for command in [
            "get_server_list",
            "get_server_status 1",
            "get_default_active_thread_percentage",
            "start_server",
            "shutdown_server 1",
            "get_client_list 1",
            "quit",
        ] {
            session.ask(command);
        }
        session.note_end();
        session.run(CONTROL, &[]);

        session.run(CONTROL, &["-d"]);
        session.ask("quit -t 1");
        let has_log = session.path("control.log").exists();
        session.note(format!("control.log: {has_log}"));
    });
}

#[test]
#[ignore = "needs root and NVIDIA's programs: make test"]
fn a_server_that_is_missing_or_has_no_gpu_fails_alike_and_only_the_log_says_so() {
    for (search_path, logged) in
        [("usr/bin", "exited with status 1"), ("usr/sbin", "Failed to start : no CUDA-capable")]
    {
        let log = compare(&[CONTROL, SERVER], |session| {
            session.search_path = search_path;
            session.start_daemon();
            session.ask("start_server -uid 0");
            session.wait_for_log("exited with status");
            session.ask("get_server_list");
            // After a failure the real front end's exit code is 0 or 1 by chance, so it is not recorded.
            run(&mut session.command(CONTROL), "quit\n");
            session.note_end();
        });
        assert_contains(&log, &[logged]);
    }
}

#[test]
#[ignore = "needs root and NVIDIA's programs: make test"]
fn both_daemons_treat_a_ready_server_alike() {
    compare(&[CONTROL], |session| {
        session.gpu = uuid_of(&session.machine, "gpu-0000-17-00-0");
        session.start_daemon();
        session.ask("start_server -uid 0");
        session.wait_for_log(": Ready");
        session.ask("start_server -uid 0");
        assert_eq!(session.ask("get_server_list").lines().count(), 1);
        session.ask("quit -t 1");
        session.note_end();
    });
}
