//! `make test-hardware`: checks gpudra against the GPUs of this machine, and prints a report.
//!
//! It needs no cluster, root or network, and changes no setting. Its arguments, such as `--driver-root`, go to gpudra.

mod libraries;
mod report;
mod spec;
mod vendors;

use std::{
    env, fs, io,
    path::PathBuf,
    process::{Command, ExitCode},
};

use gpudra_model::{Reason, cause_chain};
use gpudra_tests::items;
use serde_json::Value;

use crate::report::{Report, Status, word};

/// Why the test cannot go on.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("it finds no usable GPU on this machine, and this test needs one")]
    NoGpu,
    #[error("cannot find this program's own folder")]
    OwnFolder(#[source] io::Error),
    #[error("cannot run {}", program.display())]
    NotRun { program: PathBuf, source: io::Error },
    #[error("`gpudra {command}` failed: {stderr}")]
    Failed { command: String, stderr: String },
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if let [command, name] = &arguments[..]
        && command == libraries::LOAD_COMMAND
    {
        return libraries::load(name);
    }
    let mut report = Report::default();
    if let Err(error) = check(&arguments, &mut report) {
        report.add("gpudra", Status::Failed, cause_chain(&error));
    }
    report.print()
}

fn check(arguments: &[String], report: &mut Report) -> Result<(), Error> {
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let machine = format!("gpudra {} on Linux {}, {}", env!("CARGO_PKG_VERSION"), kernel.trim(), env::consts::ARCH);
    report.add("machine", Status::Ok, machine);

    let listing = gpudra(&["devices", "-o", "json"], arguments)?;
    for problem in items(&listing["problems"]) {
        let is_notice = serde_json::from_value(problem["reason"].clone()).is_ok_and(Reason::is_notice);
        let [reason, gpu, cause, cure] = ["reason", "gpu", "cause", "cure"].map(|field| word(&problem[field]));
        let status = if is_notice { Status::Note } else { Status::Failed };
        report.add("problems", status, format!("{reason} {gpu}: {cause}. {cure}"));
    }
    let devices: Vec<_> = items(&listing["devices"]).collect();
    if devices.is_empty() {
        return Err(Error::NoGpu);
    }
    report.attach("gpudra devices -o json", format!("{listing:#}"));

    vendors::compare(&devices, report);
    // CUDA loads the modules and makes the nodes that it needs, so this comes before the look at them.
    if devices.iter().any(|device| device["attributes"]["vendor"] == "nvidia") {
        check_compute(arguments, report)?;
    }
    spec::check(&gpudra(&["devices", "-o", "cdi"], arguments)?, &devices, report);
    Ok(())
}

fn check_compute(arguments: &[String], report: &mut Report) -> Result<(), Error> {
    let diagnosis = gpudra(&["doctor", "--compute", "-o", "json"], arguments)?;
    // The other findings are about a cluster.
    for finding in items(&diagnosis["findings"]).filter(|finding| finding["check"] == "compute") {
        let status = match word(&finding["status"]) {
            "ok" => Status::Ok,
            "skipped" => Status::Skipped,
            _ => Status::Failed,
        };
        report.add("kernel", status, word(&finding["detail"]));
    }
    Ok(())
}

/// Runs the gpudra that lies beside this program, and keeps it away from any cluster that the user has.
fn gpudra(command: &[&str], arguments: &[String]) -> Result<Value, Error> {
    let program = env::current_exe().map_err(Error::OwnFolder)?.with_file_name("gpudra");
    let mut gpudra = Command::new(&program);
    gpudra.args(command).args(arguments);
    gpudra.env("KUBECONFIG", "/nonexistent").env_remove("GPUDRA_KUBECONFIG").env_remove("KUBERNETES_SERVICE_HOST");
    let output = gpudra.output().map_err(|source| Error::NotRun { program, source })?;
    // `doctor` exits with 1 and still has findings, so the output decides. Where there is none, gpudra has said why.
    serde_json::from_slice(&output.stdout).map_err(|_| Error::Failed {
        command: command.join(" "),
        stderr: String::from_utf8_lossy(&output.stderr).trim().to_owned(),
    })
}
