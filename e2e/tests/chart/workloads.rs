use gpudra_e2e::{NODE, Pod, Release};
use gpudra_tests::{
    Machine,
    kubectl::{self, kubectl},
    one_of, wait_until,
};
use serde_json::json;

#[test]
#[ignore = "needs a cluster: make test"]
fn a_sick_gpu_and_only_it_leaves_scheduling_and_comes_back() {
    let release = Release::on("mixed");
    let on = |name, gpu: &str| Pod::with_claim(name, &one_of("nvidia", &format!("gpu.gpu == 'gpu-0000-{gpu}-00-0'")));
    for kind in ["lost", "xid-79", "hang"] {
        release.machine.sim("fault", &["0000:17:00.0", kind]);
        on("neighbour", "31").running().delete();
        wait_until(
            kind,
            || kubectl::published(NODE),
            |devices| devices.len() == 6 && !devices.contains_key("gpu-0000-17-00-0"),
        );
        let waiting = on("waiting", "17").pending();
        release.machine.sim("heal", &["0000:17:00.0"]);
        waiting.running().delete();
    }
}

#[test]
#[ignore = "needs a cluster: make test"]
fn four_shares_serve_two_namespaces_and_leave_a_fifth_pod_pending() {
    let _release = Release::with(Machine::new("gtx1070"), &json!({"config": {"gpus": [{"shares": 4}]}}));
    kubectl("create namespace other").ok();
    kubectl("wait --for create serviceaccount/default -n other").ok();
    for pod in ["a", "b", "other/c", "other/d"].map(|name| Pod::create(name, "shared.gpudra.dev").seen_by_scheduler()) {
        assert!(pod.running().nodes("main").contains("nvidia0"));
    }
    Pod::create("fifth", "shared.gpudra.dev").pending();
}
