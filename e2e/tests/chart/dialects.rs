//! Manifests in each vendor's own words, from `examples/dialects/`.

use std::collections::BTreeSet;

use gpudra_e2e::{NODE, Pod, Release, delete_workloads};
use gpudra_tests::{Machine, assert_contains, kubectl, wait_until};
use serde_json::json;

fn run<const N: usize>(example: &str) -> [Pod; N] {
    let pods: Vec<_> = Pod::of_example(&format!("dialects/{example}"), &[]).into_iter().map(Pod::running).collect();
    pods.try_into().ok().unwrap()
}

/// The `/dev/nvidiaN` of a container that has one GPU.
fn gpu_in(pod: &Pod, container: &str) -> String {
    let is_a_gpu = |node: &String| node.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let [gpu] = Vec::from_iter(pod.nodes(container).into_iter().filter(is_a_gpu)).try_into().unwrap();
    gpu
}

#[test]
#[ignore = "needs a cluster: make test"]
fn nvidias_manifests_run_unchanged() {
    // The first GPU has the small profile and not the large one, so only parentUUID brings both to the second.
    let layout =
        |address, profiles: &[&str]| json!({"match": {"pciAddress": address}, "partitions": {"profiles": profiles}});
    let rules = [layout("1b:00.0", &["1g.10gb"]), layout("43:00.0", &["1g.10gb", "3g.40gb"])];
    let release = Release::with(Machine::new("dgx-h100"), &json!({"dialect": ["nvidia"], "config": {"gpus": rules}}));

    let [first, second, pair, one, other] = run("nvidia-gpus");
    let [sliced, mps] = run("nvidia-sharing");
    let [mig] = run("nvidia-mig");
    for pod in [&pair, &sliced, &mps, &mig] {
        assert_eq!(gpu_in(pod, "first"), gpu_in(pod, "second"));
    }
    assert_eq!(gpu_in(&one, "main"), gpu_in(&other, "main"));
    let owners = [
        (&first, "main"),
        (&second, "main"),
        (&one, "main"),
        (&pair, "first"),
        (&sliced, "first"),
        (&mps, "first"),
        (&mig, "first"),
    ];
    assert_eq!(BTreeSet::from(owners.map(|(pod, container)| gpu_in(pod, container))).len(), 7);

    let instances = ["first", "second"].map(|container| mig.devices(container).pop_first().unwrap());
    assert!(
        instances[0].starts_with("gpu-0000-43-00-0-1g") && instances[1].starts_with("gpu-0000-43-00-0-3g"),
        "{instances:?}"
    );
    assert_ne!(mig.nodes("first"), mig.nodes("second"));
    assert_contains(&release.machine.status(), &["time-slice=3", "exclusive"]);
    let in_mps = mps.exec("second", "env; echo server=$(echo get_server_list | nvidia-cuda-mps-control)").ok();
    assert_contains(&in_mps, &["ACTIVE_THREAD_PERCENTAGE=50", "MEM_LIMIT=0=10240M"]);
    assert!(!in_mps.ends_with("server=\n"), "{in_mps}");
    delete_workloads();
    wait_until("plain GPUs", || release.machine.status(), |status| status.matches(" plain\n").count() == 6);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn amds_and_intels_manifests_run_once_the_pods_from_before_have_ended() {
    let release = Release::on("mixed");
    let before = Pod::create("before", "amd.gpudra.dev").running();
    release.upgrade(&json!({"dialect": "amd,intel"})).ok();
    release.wait_for_rollout();
    let [intel] = run("intel");
    assert!(intel.nodes("main").contains("dri/renderD131"));

    let amd = Pod::of_example("dialects/amd", &[])
        .remove(0)
        .is_explained("DriverNotReady", &["ChangingDialect", "default/before"]);
    assert!(!kubectl::published(NODE).contains_key("gpu-0000-03-00-0") && before.nodes("main").contains("kfd"));
    before.delete();
    assert!(amd.running().nodes("main").contains("kfd"));
}
