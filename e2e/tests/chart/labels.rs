use gpudra_e2e::{NODE, Release};
use gpudra_tests::{
    Machine, assert_contains,
    kubectl::{self, kubectl},
    wait_until,
};
use serde_json::{Value, json};

#[track_caller]
fn wait_for_labels(expected: &Value) {
    let labels = || kubectl::get(&format!("node {NODE}"))["metadata"]["labels"].take();
    wait_until("the labels", labels, |labels| {
        expected.as_object().unwrap().iter().all(|(key, value)| labels[key] == *value)
    });
}

#[test]
#[ignore = "needs a cluster: make test"]
fn labels_follow_the_gpus_and_a_driver_can_edit_nothing_else() {
    let release = Release::with(Machine::new("rembrandt"), &json!({"nodeLabels": true}));
    let rembrandt = json!({
        "amd.com/gpu.cu-count": "12", "amd.com/gpu.simd-count": "24", "amd.com/gpu.device-id": "1681", "amd.com/gpu.family": "YC",
        "amd.com/gpu.vram": "31G", "beta.amd.com/gpu.cu-count.12": "1",
    });
    wait_for_labels(&rembrandt);
    kubectl(&format!("label node {NODE} amd.com/gpu.cu-count-")).ok();
    wait_for_labels(&rembrandt);

    kubectl::apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-2"}}).to_string()).ok();
    let token = release.token();
    let patch = |labels: Value| json!({"metadata": {"labels": labels}});
    let as_driver =
        |node: &str, patch: &Value| kubectl::patch(&format!("node {node} --dry-run=server --token {token}"), patch);
    let own_label = patch(json!({"nvidia.com/gpu.count": "9"}));
    wait_until(
        "the policy",
        || as_driver("node-2", &own_label).stderr,
        |error| error.contains("only the node that it runs on"),
    );
    as_driver(NODE, &own_label).ok();
    for (change, refusal) in [
        (patch(json!({"node-role.kubernetes.io/control-plane": ""})), "only the labels that describe GPUs"),
        (patch(json!({"kubernetes.io/os": null})), "only the labels that describe GPUs"),
        (json!({"spec": {"unschedulable": true}}), "nothing of a node but labels"),
        (json!({"metadata": {"annotations": {"a": "b"}}}), "nothing of a node but labels"),
    ] {
        assert_contains(&as_driver(NODE, &change).error(), &[refusal]);
    }
    kubectl("delete node node-2").ok();

    release.machine.change_to("gtx1070");
    release.upgrade(&json!({"nodeLabels": true, "config": "gpus: [{match: {vendor: amd}, ignore: true}]"})).ok();
    release.hurry_policy();
    wait_for_labels(&json!({
        "nvidia.com/gpu.product": "NVIDIA-GeForce-GTX-1070", "nvidia.com/gpu.count": "1", "nvidia.com/gpu.memory": "8192",
        "nvidia.com/gpu.family": "pascal", "nvidia.com/cuda.driver-version.full": "545.23.08", "amd.com/gpu.cu-count": null,
    }));
}
