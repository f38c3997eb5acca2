//! The binary under the names by which kubectl calls it.

use std::os::unix::process::CommandExt;

use gpudra_tests::{Output, assert_contains, binary, run};

fn run_as(name: &str, arguments: &[&str]) -> Output {
    run(binary("gpudra").arg0(format!("/bin/{name}")).args(arguments).env("KUBECONFIG", "/nonexistent"), "")
}

#[test]
fn its_help_is_about_the_cluster_and_flags_may_come_first() {
    let help = run_as("kubectl-gpu", &["--help"]).ok();
    assert_contains(&help, &["Usage: kubectl gpu", "status", "why"]);
    assert!(!help.contains("doctor"));
    let error = run_as("kubectl-gpu", &["-n", "status", "--context=c", "why", "pod/trainer"]).error();
    assert_contains(&error, &["no way to the API server"]);
    assert_contains(&run_as("kubectl-gpu", &["why", "../x"]).error(), &["`kubectl get pods`"]);
}

#[test]
fn commands_flags_and_formats_are_completed() {
    let complete = |typed: &[&str]| run_as("kubectl_complete-gpu", typed).ok();
    assert_eq!(complete(&[""]), "status\nwhy\ncordon\nuncordon\n:4\n");
    assert_eq!(complete(&["why", "--n"]), "--namespace\n:4\n");
    assert_eq!(complete(&["status", "-o", "j"]), "json\n:4\n");
    assert_contains(&run_as("gpudra", &["completion", "bash"]).ok(), &["complete -F _gpudra", "--dialect"]);
}
