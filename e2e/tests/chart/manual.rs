//! Runs the commands of the manual, and compares what the README shows with what is printed.

use std::{fs, os::unix::fs::symlink, path::Path};

use gpudra_e2e::{NAMESPACE, NODE, Pod, Release, code_blocks};
use gpudra_tests::{Machine, Output, binary, kubectl::kubectl, repository, run, text, tool, wait_until};
use serde_json::json;

/// Blocks for these need a registry, a toolchain's minutes or a person's own shell.
const NOT_FOR_A_CLUSTER: [&str; 6] = ["cargo ", "make ", "kubectl krew ", "PROPTEST_", "GPUDRA_TEST_", "GPUDRA_MODEL_"];

fn blocks(page: &str, language: &str) -> Vec<String> {
    let wanted = code_blocks(page).into_iter().filter(|(own, _)| own == language);
    wanted.map(|(_, text)| text.replace("\\\n", "")).collect()
}

/// With the plugin on the `PATH`.
fn shell(machine: &Machine, line: &str) -> Output {
    let plugin = machine.root.with_file_name("kubectl-gpu");
    let _ = symlink(binary("gpudra").get_program(), &plugin);
    let script = format!("PATH={}:$PATH; {line}", plugin.parent().map(Path::display).unwrap());
    run(tool("bash").args(["-c", &script]).current_dir(repository()), "")
}

#[test]
#[ignore = "needs a cluster: make test"]
fn every_command_in_the_manual_works() {
    let release = Release { machine: Machine::new("mixed") };
    kubectl(&format!("delete namespace {NAMESPACE} --ignore-not-found")).ok();
    let root = release.machine.root.display().to_string();
    let chart = format!("deploy/helm/gpudra --set image.tag=local,rescanPeriod=1s,hostRoot={root}");
    let mut pages: Vec<_> = fs::read_dir(repository().join("docs"))
        .unwrap()
        .map(|page| page.unwrap().file_name().into_string().unwrap())
        .filter(|page| page != "guides")
        .collect();
    pages.sort_by_key(|page| (page != "install.md", page == "moving.md", page.clone()));

    let lines: Vec<_> = pages.iter().flat_map(|page| blocks(&format!("docs/{page}"), "sh")).collect();
    let lines: Vec<_> = lines
        .iter()
        .flat_map(|block| block.lines())
        .filter(|line| !NOT_FOR_A_CLUSTER.iter().any(|start| line.starts_with(start)))
        .collect();
    assert!(lines.len() > 20, "{lines:?}");
    for line in lines {
        let pod = || release.pods().first().map(|pod| text(&pod["metadata"]["name"]).to_owned()).unwrap_or_default();
        let line = line.replace("/tmp/", &format!("{root}-")).replace("oci://REGISTRY/charts/gpudra", &chart);
        let line = line
            .replace("GPUDRA_POD", &pod())
            .replace(" NODE", &format!(" {NODE}"))
            .replace(" GPU", " gpu-0000-17-00-0");
        // A command may follow on what an earlier one has only begun.
        wait_until(&line, || shell(&release.machine, &line), |output| output.code == Some(0));
        if line.starts_with("helm install") || line.starts_with("helm upgrade") {
            release.wait_for_rollout();
        }
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn the_readme_shows_real_output() {
    let config = json!({"gpus": [{"match": {"pciAddress": "31:00.0"}, "shares": 4}]});
    let release = Release::with(Machine::new("mixed"), &json!({"config": config}));
    for (name, class) in [("train", "nvidia"), ("notebook", "shared"), ("embed", "partition")] {
        Pod::create(name, &format!("{class}.gpudra.dev")).running();
    }
    Pod::create("finetune", "nvidia.gpudra.dev").pending();
    let sessions = blocks("README.md", "console");
    let commands: Vec<_> = sessions
        .iter()
        .flat_map(|block| block.split("$ ").skip(1))
        .map(|command| command.split_once('\n').unwrap())
        .collect();
    assert!(commands.len() >= 2);
    for (command, shown) in commands {
        wait_until(command, || shell(&release.machine, command).ok(), |printed| printed.trim() == shown.trim());
    }
    let own_namespace_only = shell(&release.machine, "kubectl gpu -n other status -o json").json();
    assert_eq!(own_namespace_only["nodes"][0]["gpus"][1]["parts"][0]["pods"], json!(["(other namespace)"]));
}
