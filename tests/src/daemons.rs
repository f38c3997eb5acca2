//! The daemons of the cluster that `scripts/with-cluster` runs. It starts each again when it has ended.

use std::{env, fs, path::PathBuf};

use rustix::process::{Pid, Signal, kill_process};

use crate::{eventually, kubectl::kubectl, wait_until};

fn state_file(name: &str) -> PathBuf {
    PathBuf::from(env::var("CLUSTER_STATE").expect("this test needs the cluster that `make test` starts")).join(name)
}

pub fn daemon(name: &str) -> Pid {
    let pid = || fs::read_to_string(state_file(&format!("{name}.pid"))).unwrap().trim().parse();
    Pid::from_raw(eventually("the daemon's id", pid)).unwrap()
}

/// Restarts the control plane with other feature gates, as an upgrade of Kubernetes does.
pub fn restart_with_gates(gates: &str) {
    fs::write(state_file("gates"), gates).unwrap();
    for name in ["kube-apiserver", "kube-scheduler", "kube-controller-manager"] {
        let old = daemon(name);
        kill_process(old, Signal::KILL).unwrap();
        wait_until("a new process", || daemon(name), |&new| new != old);
        eventually("the API server", || kubectl("get --raw /readyz").result());
    }
}
