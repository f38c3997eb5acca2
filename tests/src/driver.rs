//! `gpudra run` beside a real API server, with the test playing scheduler and kubelet.

mod kubelet;
mod scheduler;

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    rc::Rc,
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use self::kubelet::{block_on, register};
pub use self::{kubelet::Edits, scheduler::Workload};
use crate::{Machine, Output, binary, eventually, http_get, items, kubectl, run, text, wait_until};

pub type Claim = gpudra_proto::dra::Claim;

pub struct Driver {
    pub node: String,
    pub machine: Rc<Machine>,
    /// Added to the command line at the next start.
    pub arguments: Vec<String>,
    /// The driver name by which the test, as scheduler and kubelet, knows it now.
    name: &'static str,
    dir: Rc<TempDir>,
    log: PathBuf,
    process: Option<Child>,
    endpoint: String,
}

fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

impl Driver {
    /// On a Node of its own, not started yet.
    pub fn new(machine: Machine) -> Self {
        let (node, dir) = (unique("node"), Rc::new(TempDir::new().unwrap()));
        let metadata = json!({"name": node, "labels": {"kubernetes.io/hostname": node}});
        let status = json!({"allocatable": {"pods": "200"}});
        kubectl::apply(
            &json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}).to_string(),
        )
        .ok();
        fs::write(dir.path().join("policy.yaml"), "").unwrap();
        let log = dir.path().join(unique("log"));
        Self {
            node,
            machine: Rc::new(machine),
            arguments: Vec::new(),
            name: "gpudra.dev",
            dir,
            log,
            process: None,
            endpoint: String::new(),
        }
    }

    /// Started and Ready.
    pub fn on(machine: &str) -> Self {
        Self::with_policy(Machine::new(machine), "")
    }

    /// Started and Ready.
    pub fn with_policy(machine: Machine, policy: &str) -> Self {
        let mut driver = Self::new(machine);
        driver.set_policy(policy);
        driver.start();
        driver.wait_ready();
        driver
    }

    pub fn set_policy(&self, policy: &str) {
        fs::write(self.dir.path().join("policy.yaml"), policy).unwrap();
    }

    /// `gpudra cordon` or `uncordon`.
    pub fn tell(&self, subcommand: &str, gpu: &str) -> Output {
        run(binary("gpudra").args([subcommand, &self.node, gpu]), "")
    }

    /// Waits for an Event on the Node that has all of `parts`.
    #[track_caller]
    pub fn wait_for_event(&self, parts: &[&str]) {
        let has_it = |events: &String| events.lines().any(|event| parts.iter().all(|part| event.contains(part)));
        wait_until(&format!("an Event with {parts:?}"), || self.events(), has_it);
    }

    /// An XID can lift by itself only once the survey that it sets off has seen the GPU ask for a reset.
    pub fn wait_for_survey_after(&self, fault: &str) {
        let health = || fs::read_to_string(self.checkpoint().with_file_name("health.json")).unwrap();
        wait_until("the survey", health, |health| fault != "xid-109" || health.contains("ResetRequired"));
    }

    pub fn events(&self) -> String {
        kubectl::events(&format!("involvedObject.name={}", self.node))
    }

    /// The names of the devices that a new claim could get.
    pub fn schedulable(&self) -> Vec<String> {
        kubectl::published(&self.node)
            .into_iter()
            .filter(|(_, device)| items(&device["taints"]).count() == 0)
            .map(|(name, _)| name)
            .collect()
    }

    #[track_caller]
    pub fn wait_for_schedulable(&self, count: usize) -> Vec<String> {
        wait_until(&format!("{count} schedulable devices"), || self.schedulable(), |names| names.len() == count)
    }

    /// Each published device's first taint, as `key=value:effect`.
    pub fn taints(&self) -> BTreeMap<String, String> {
        let first = |(name, device): (String, Value)| {
            let taint = device["taints"].get(0)?;
            Some((name, format!("{}={}:{}", text(&taint["key"]), text(&taint["value"]), text(&taint["effect"]))))
        };
        kubectl::published(&self.node).into_iter().filter_map(first).collect()
    }

    /// Another process for the same node, not started yet.
    pub fn second_instance(&self) -> Self {
        let Self { node, machine, dir, .. } = self;
        let (arguments, log) = (vec!["--instance".into(), unique("pod")], dir.path().join(unique("log")));
        Self {
            node: node.clone(),
            machine: machine.clone(),
            arguments,
            name: "gpudra.dev",
            dir: dir.clone(),
            log,
            process: None,
            endpoint: String::new(),
        }
    }

    /// `gpudra SUBCOMMAND`, set up for this node.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = self.machine.program(binary("gpudra").get_program());
        command.arg(subcommand).args(&self.arguments).envs([
            ("GPUDRA_NODE_NAME", self.node.as_ref()),
            ("GPUDRA_HOST_ROOT", self.machine.root.as_path()),
            ("GPUDRA_KUBECONFIG", env::var("KUBECONFIG").unwrap().as_ref()),
            ("GPUDRA_KUBELET_DIR", self.dir.path()),
            ("GPUDRA_CONFIG", &self.dir.path().join("policy.yaml")),
            ("GPUDRA_CDI_DIR", &self.cdi_dir()),
            ("GPUDRA_LISTEN", "127.0.0.1:0".as_ref()),
            ("GPUDRA_RESCAN_PERIOD", "300ms".as_ref()),
            // As in the chart.
            ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0".as_ref()),
        ]);
        command
    }

    pub fn command_output(&self, subcommand: &str) -> Output {
        run(&mut self.command(subcommand), "")
    }

    /// Starts the process and registers it as the kubelet would.
    pub fn start(&mut self) {
        // A killed process's socket is not another's, though it may answer for a moment more.
        let is_second = self.arguments.iter().any(|argument| argument == "--instance");
        let others = if is_second { self.registration_sockets() } else { Vec::new() };
        self.spawn();
        self.name = "gpudra.dev";
        self.register(&others);
    }

    /// Registers it under another driver name too, and goes on by that one.
    pub fn know_as(&mut self, name: &'static str) {
        self.name = name;
        self.register(&[]);
    }

    pub fn spawn(&mut self) {
        self.process = Some(self.command("run").stderr(File::create(&self.log).unwrap()).spawn().unwrap());
    }

    /// Calls on a registration socket other than those in `skip`.
    pub fn register(&mut self, skip: &[PathBuf]) {
        self.endpoint = eventually("the registration socket", || {
            let mut sockets = self.registration_sockets().into_iter().filter(|socket| !skip.contains(socket));
            sockets.find_map(|socket| block_on(register(&socket, self.name)).ok()).ok_or_else(|| self.log())
        });
    }

    pub fn registration_sockets(&self) -> Vec<PathBuf> {
        files_in(&self.dir.path().join("plugins_registry"))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.process.as_ref().unwrap())
    }

    /// The ids of the processes that it has started.
    pub fn children(&self) -> Vec<String> {
        let parent = format!("\nPPid:\t{}\n", self.pid());
        let is_child =
            |process: &PathBuf| fs::read_to_string(process.join("status")).is_ok_and(|status| status.contains(&parent));
        files_in("/proc".as_ref())
            .into_iter()
            .filter(is_child)
            .map(|process| process.file_name().unwrap().display().to_string())
            .collect()
    }

    /// SIGTERM, which must end it cleanly.
    pub fn stop(&mut self) {
        kill_process(self.pid(), Signal::TERM).unwrap();
        assert!(self.process.take().unwrap().wait().unwrap().success());
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    /// A loopback port on which nothing listens takes the API server's place at the next start.
    pub fn lose_api_server(&mut self) {
        self.edit_kubeconfig("10.96.0.1", "127.0.0.1:1");
    }

    /// In place of the administrator's, from the next start.
    pub fn use_token(&mut self, token: &str) {
        self.edit_kubeconfig("token: ", &format!("token: {token} # "));
    }

    fn edit_kubeconfig(&mut self, from: &str, to: &str) {
        let kubeconfig = fs::read_to_string(env::var("KUBECONFIG").unwrap()).unwrap();
        let state = env::var("CLUSTER_STATE").unwrap();
        let kubeconfig = kubeconfig.replace(from, to).replace(": crt", &format!(": {state}/crt"));
        self.arguments.push(format!("--kubeconfig={}", self.machine.scratch_file("kubeconfig", kubeconfig).display()));
    }

    /// The socket that the kubelet would call.
    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn http_address(&self) -> String {
        eventually("the HTTP server", || {
            let log = self.log();
            Ok::<_, String>(
                log.split_once("/metrics on ").and_then(|(_, rest)| rest.split_once('\n')).ok_or(log.clone())?.0.into(),
            )
        })
    }

    pub fn http(&self, path: &str) -> (u16, String) {
        eventually("an answer", || http_get(&self.http_address(), path))
    }

    pub fn open_files(&self) -> usize {
        files_in(format!("/proc/{}/fd", self.pid().as_raw_nonzero()).as_ref()).len()
    }

    /// Gives what `/readyz` says.
    #[track_caller]
    pub fn wait_ready(&self) -> String {
        wait_until("readiness", || self.http("/readyz"), |(code, _)| *code == 200).1
    }

    /// Waits for `/readyz` to have this status and say all of `parts`.
    #[track_caller]
    pub fn wait_for_readyz(&self, status: u16, parts: &[&str]) -> String {
        let matches = |(code, body): &(u16, String)| *code == status && parts.iter().all(|part| body.contains(part));
        wait_until(&format!("{status} {parts:?}"), || self.http("/readyz"), matches).1
    }

    #[track_caller]
    pub fn wait_for_devices(&self, count: usize) -> BTreeMap<String, Value> {
        wait_until(&format!("{count} devices"), || kubectl::published(&self.node), |devices| devices.len() == count)
    }

    pub fn cdi_dir(&self) -> PathBuf {
        self.dir.path().join("cdi")
    }

    pub fn specs(&self) -> Vec<PathBuf> {
        files_in(&self.cdi_dir())
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.dir.path().join("plugins/gpudra.dev/checkpoint")
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- gpudra on {}\n{}", self.node, self.log());
        }
    }
}

fn files_in(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}
