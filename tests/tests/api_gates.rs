//! Every example, and the widest requests on each class, under each combination of the gates that shape the slices.
//! The scheduler tries each pod on every node, and must never crash. This restarts it, so it has a cluster of its own.

use std::{collections::BTreeMap, env, fs};

use gpudra_tests::{
    Driver, Machine, allow_admin_access, daemon, helm_template, items,
    kubectl::{self, kubectl},
    repository, request_of, restart_with_gates, run, text, tool, wait_until,
};
use serde_json::{Value, json};

const GATES: [&str; 3] = ["DRADeviceTaints", "DRAPartitionableDevices", "DRAConsumableCapacity"];
/// It gives slices of many lengths, down to one device.
const OF_EVERY_KIND: &str = "gpus:
  - {match: {pciAddress: '1b:00.0'}}
  - {match: {pciAddress: '43:00.0'}, partitions: {onDemand: true}}
  - {match: {pciAddress: '52:00.0'}, partitions: {onDemand: true}, shares: 2}
  - {match: {pciAddress: '61:00.0'}, partitions: {profiles: [3g.40gb, 4g.40gb]}, shares: 2}
  - {match: {pciAddress: '9d:00.0'}, shares: 2, equalShares: true}
  - {shares: 4}";
const SHARED: &str = "gpus: [{shares: 4}]";
const DIALECTS: [&str; 3] = ["gpu.nvidia.com", "gpu.amd.com", "gpu.intel.com"];

#[test]
#[ignore = "needs a cluster: make test"]
fn no_request_crashes_the_scheduler_under_any_gates() {
    allow_admin_access();
    let classes = install_classes();
    for combination in 0..1 << GATES.len() {
        let on = GATES.iter().enumerate().filter(|(bit, _)| combination >> bit & 1 == 1);
        let gates = on.map(|(_, gate)| format!("{gate}=true")).collect::<Vec<_>>().join(",");
        eprintln!("gates: {gates}");
        restart_with_gates(&gates);
        let scheduler = daemon("kube-scheduler");
        let nodes = [
            node("mixed", "", &[]),
            node("dgx-h100", OF_EVERY_KIND, &[]),
            node("gtx1070", SHARED, &[]),
            node("mixed", SHARED, &DIALECTS),
        ];

        create(objects_in("examples"));
        wait_until_placed("admin-access");
        judge_and_clear_up();
        create(objects_in("examples/dialects"));
        judge_and_clear_up();

        for (fields, must_run) in [
            (json!({"count": 2}), "gpu.gpudra.dev"),
            (json!({"count": 2, "adminAccess": true}), "admin.gpudra.dev"),
            (json!({"allocationMode": "All"}), "amd.gpudra.dev"),
            (json!({"allocationMode": "All", "adminAccess": true}), "admin.gpudra.dev"),
        ] {
            create(workload(must_run, &fields).into());
            wait_until_placed(must_run);
            let others = classes.iter().filter(|class| *class != must_run);
            create(others.flat_map(|class| workload(class, &fields)).collect());
            judge_and_clear_up();
        }

        assert_eq!(daemon("kube-scheduler"), scheduler);
        drop(nodes);
        kubectl("delete resourceslices,nodes --all").ok();
    }
}

/// Gives their names.
fn install_classes() -> Vec<String> {
    let classes = helm_template("deviceclasses", "dialect={nvidia,amd,intel},migClasses={3g.20gb}");
    let applied = kubectl::apply(&classes).json();
    items(&applied["items"]).map(|class| text(&class["metadata"]["name"]).to_owned()).collect()
}

fn node(machine: &str, policy: &str, dialects: &[&'static str]) -> Driver {
    let mut driver = Driver::new(Machine::new(machine));
    driver.set_policy(policy);
    driver.arguments.extend(["--admin-pool".into(), "--rescan-period=1h".into()]);
    if !dialects.is_empty() {
        driver.arguments.push("--dialect=nvidia,amd,intel".into());
    }
    driver.start();
    for name in dialects {
        driver.know_as(name);
    }
    wait_until("the layouts", || driver.wait_ready(), |problems| !problems.contains("Reconfiguring"));
    driver
}

fn objects_in(folder: &str) -> Vec<Value> {
    let mut list = tool("kubectl");
    list.args(["apply", "--dry-run=client", "-o", "json", "-f"]).arg(repository().join(folder));
    items(&run(&mut list, "").json()["items"]).cloned().collect()
}

/// A pod and its claim, both named after the class.
fn workload(class: &str, fields: &Value) -> [Value; 2] {
    let metadata = json!({"name": class});
    let claim_spec = json!({"devices": request_of(class, fields)});
    let pod_spec = json!({
        "containers": [{"name": "main", "image": "none"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": class}],
    });
    [
        json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata, "spec": claim_spec}),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec}),
    ]
}

fn create(mut objects: Vec<Value>) {
    for pod in objects.iter_mut().filter(|object| object["kind"] == "Pod") {
        // No kubelet makes the nodes Ready.
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    }
    kubectl::apply(&json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()).ok();
}

/// The scheduler's verdict on each pod so far.
fn verdicts() -> BTreeMap<String, Value> {
    let pods = kubectl::get("pods -A");
    assert_no_panic();
    let verdict = |pod: &Value| (text(&pod["metadata"]["name"]).to_owned(), pod["status"]["conditions"][0].clone());
    items(&pods["items"]).map(verdict).collect()
}

fn wait_until_placed(pod: &str) {
    wait_until(pod, verdicts, |verdicts| verdicts[pod]["status"] == "True");
}

/// Waits until each pod is placed or refused, and checks that each has got only real devices.
fn judge_and_clear_up() {
    wait_until("a verdict on every pod", verdicts, |verdicts| verdicts.values().all(is_final));

    let claims = kubectl::get("resourceclaims -A");
    let results = items(&claims["items"]).flat_map(|claim| items(&claim["status"]["allocation"]["devices"]["results"]));
    assert_eq!(results.map(|result| text(&result["device"])).find(|name| !name.starts_with("gpu-")), None);

    kubectl("delete pods --all -A --force --wait=false").ok();
    kubectl("delete resourceclaims --all -A --wait=false").ok();
    wait_until("the claims to go", || kubectl("get resourceclaims -A -o name").ok(), String::is_empty);
}

/// A pod whose claim has not been made or seen yet gets a verdict too, which says nothing about its devices.
fn is_final(verdict: &Value) -> bool {
    let message = verdict["message"].as_str().unwrap_or_default();
    let is_about_devices = ["cannot allocate all claims", "Insufficient", "exceeds the claim limit"];
    verdict["status"] == "True" || is_about_devices.iter().any(|words| message.contains(words))
}

#[track_caller]
fn assert_no_panic() {
    let log = fs::read_to_string(format!("{}/kube-scheduler.log", env::var("CLUSTER_STATE").unwrap())).unwrap();
    assert_eq!(log.lines().find(|line| line.contains("panic")), None);
}
