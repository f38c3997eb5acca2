//! `gpudra doctor`: walks the chain from the PCI bus to the scheduler, and names what is wrong with its cure.

mod api;
mod bundle;
mod gpus;
mod kubelet;
mod runtime;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use gpudra_host::{Host, sysfs};
use gpudra_model::{Inventory, Obstacles, Policy, Problem, Reason};
use serde::Serialize;
use serde_json::json;

use self::api::ApiView;
use crate::{
    cli::{DoctorArgs, Format},
    cluster,
    machine::{Machine, host_name},
    policy_file, terminal,
};

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Status,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cure: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Skipped,
    Notice,
    Failed,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, status: Status::Ok, detail: detail.into(), reason: None, cure: None }
    }

    fn skipped(check: &'static str, why: impl Into<String>) -> Self {
        Self { status: Status::Skipped, ..Self::ok(check, why) }
    }

    fn failed(check: &'static str, reason: Reason, cause: impl Into<String>) -> Self {
        let status = if reason.is_notice() { Status::Notice } else { Status::Failed };
        Self { check, status, detail: cause.into(), reason: Some(reason), cure: Some(reason.cure()) }
    }

    fn of(check: &'static str, problem: &Problem) -> Self {
        Self::failed(check, problem.reason, problem.prefix() + &problem.cause)
    }
}

pub(crate) fn main(args: &DoctorArgs) -> Result<()> {
    let machine = Machine::for_a_look(&args.machine)?;
    let node_name = args.node_name.clone().unwrap_or_else(host_name);
    let view = cluster::block_on(async { Ok(ApiView::gather(&args.cluster, &node_name).await) })?;

    let (policy, about_policy) = match args.machine.config.as_deref().map(|path| (path, policy_file::load(path))) {
        None => (Policy::default(), Finding::ok("policy", "none is given, so every GPU is offered as it is")),
        Some((path, Ok(policy))) => (policy, Finding::ok("policy", format!("{} is valid", path.display()))),
        Some((_, Err(error))) => {
            (Policy::default(), Finding::failed("policy", Reason::PolicyInvalid, error.to_string()))
        }
    };
    let inputs = machine.look(policy, view.as_ref().map(ApiView::cluster).unwrap_or_default(), Some(&args.dirs));
    let (inventory, stored) =
        (inputs.inventory(), gpudra_kubelet_plugin::stored(&args.dirs.kubelet_dir, &args.dirs.cdi_dir));
    let node = view.as_ref().map_err(String::as_str).and_then(ApiView::node);

    let mut findings = vec![about_policy];
    findings.extend(gpus::check(&machine, &inputs, &inventory, view.is_ok()));
    findings.extend(args.compute.then(|| gpus::compute(&machine, &inventory, &stored.held)).into_iter().flatten());
    findings.extend([kubelet::folder(&machine.host, &args.dirs.kubelet_dir, node.is_ok()), kubelet::version(node)]);
    findings.push(runtime::cdi(&machine.host, &args.dirs.cdi_dir, node.ok()));
    findings.extend(api::check(view.as_ref().map_err(String::as_str), &inventory));
    findings.extend(match view.as_ref().and_then(|view| view.users.as_ref()) {
        Ok(users) => {
            holders(&stored.holders_from_before(users, &node_name, &args.machine.dialects(), &inventory), &inventory)
        }
        Err(why) => vec![Finding::skipped("holders", why)],
    });

    let wrong = findings.iter().filter(|finding| finding.status == Status::Failed).count();
    let report = json!({"ok": wrong == 0, "findings": findings});
    match args.output {
        Format::Table => writeln!(io::stdout(), "{}", table(&findings))?,
        Format::Json => writeln!(io::stdout(), "{report:#}")?,
    }
    if let Some(path) = &args.bundle {
        bundle::write(path, args, &report, &inventory, &stored.files, view.as_ref().ok())?;
    }
    ensure!(wrong == 0, "{wrong} of {} checks failed", findings.len());
    Ok(())
}

fn holders(obstacles: &Obstacles, inventory: &Inventory) -> Vec<Finding> {
    let ours = obstacles.iter().filter(|&(&vendor, _)| inventory.offered().any(|device| device.vendor == vendor));
    let findings: Vec<_> = ours.map(|(&vendor, obstacle)| Finding::of("holders", &obstacle.problem(vendor))).collect();
    if findings.is_empty() {
        vec![Finding::ok("holders", "no pod has a GPU from another plugin or dialect")]
    } else {
        findings
    }
}

fn table(findings: &[Finding]) -> String {
    let rows = findings.iter().flat_map(|finding| {
        let status = format!("{:?}", finding.status);
        let status = if finding.status == Status::Failed { status.to_uppercase() } else { status.to_lowercase() };
        let cure = finding
            .reason
            .map(|reason| [String::new(), String::new(), format!("{}: {}", reason.name(), reason.cure())]);
        [[finding.check.to_owned(), status, finding.detail.clone()]].into_iter().chain(cure)
    });
    terminal::table(["CHECK", "STATUS", "DETAIL"], rows)
}

/// The value of `flag` for the node's process called `program`: `None` with no such process, `Some(None)` with no flag.
fn flag_of(host: &Host, program: &str, flag: &str) -> Option<Option<String>> {
    sysfs::numbered(host.node().local("/proc"), "").into_iter().find_map(|(_, process)| {
        let command_line = sysfs::text(process.join("cmdline"))?;
        let mut words = command_line.split(['\0', '=']);
        (words.next()?.rsplit('/').next() == Some(program))
            .then(|| words.skip_while(|word| *word != flag).nth(1).map(str::to_owned))
    })
}
