//! Pods on sick GPUs, with the real scheduler and the real eviction API. No kubelet runs, so an evicted pod stays.

use gpudra_tests::{
    Driver, Machine, Workload, assert_contains, binary, items,
    kubectl::{self, kubectl},
    one_of, repository, run, text, tool, wait_until,
};
use serde_json::json;

/// A card that serves any vendor's test, and starts no worker.
const ONE_AMD: &str = r#"
gpus:
  - addresses: ["0000:03:00.0"]
    pciId: "1002:740f"
    name: AMD Instinct MI210
    memoryMiB: 65520
    amd: {gfxTargetVersion: 90010, computeUnits: 104, simdsPerUnit: 4}
"#;

/// A namespace with the chart's Leases. Tests that run side by side each have their own.
fn make_leases(namespace: &str, count: usize) {
    kubectl(&format!("create namespace {namespace}")).ok();
    let values = format!("maxEvictingNodes={count},config.health.evict=true");
    let arguments = ["template", "deploy/helm/gpudra", "--kube-version", "1.34.3", "-s", "templates/eviction.yaml"];
    let mut helm = tool("helm");
    helm.args(arguments).args(["--namespace", namespace, "--set", &values]).current_dir(repository());
    let manifests = run(&mut helm, "").ok();
    manifests.split("\n---\n").filter(|it| it.contains("kind: Lease")).for_each(|it| drop(kubectl::apply(it).ok()));
}

fn start(machine: &str, namespace: &str, policy: &str) -> Driver {
    let mut driver = Driver::new(Machine::new(machine));
    driver.use_namespace(namespace);
    driver.set_policy(policy);
    driver.start();
    driver
}

fn is_evicted(pod: &Workload) -> bool {
    !kubectl::get(&format!("pod {}", pod.claim.name))["metadata"]["deletionTimestamp"].is_null()
}

fn wait_for_pod_event(pod: &Workload, parts: &[&str]) {
    let events = || kubectl::events(&format!("involvedObject.kind=Pod,involvedObject.name={}", pod.claim.name));
    wait_until("the pod's Event", events, |events| parts.iter().all(|part| events.contains(part)));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn of_twenty_sick_nodes_no_more_than_the_cap_evict_and_the_turn_passes_on_after_a_repair() {
    const CAP: usize = 3;
    make_leases("capped", CAP);
    let drivers: Vec<_> = (0..20).map(|_| start(ONE_AMD, "capped", "health: {repair: evict}")).collect();
    let pods: Vec<_> = drivers.iter().map(|driver| driver.place(&one_of("amd", ""))).collect();
    for (driver, pod) in drivers.iter().zip(&pods) {
        driver.prepare(&pod.claim).unwrap();
    }
    drivers.iter().for_each(|driver| driver.machine.sim("fault", &["03:00.0", "ecc"]));

    let waiting = || drivers.iter().filter(|it| it.http("/readyz").1.contains("other nodes are evicting")).count();
    let evicted = || {
        let all = kubectl::get("pods");
        let leaving = items(&all["items"]).filter(|pod| !pod["metadata"]["deletionTimestamp"].is_null());
        let names: Vec<_> = leaving.map(|pod| text(&pod["metadata"]["name"]).to_owned()).collect();
        Vec::from_iter((0..pods.len()).filter(|&index| names.contains(&pods[index].claim.name)))
    };
    wait_until("all the others to wait", waiting, |&count| count == drivers.len() - CAP);
    let first = wait_until("the evictions", evicted, |indices| indices.len() >= CAP);
    assert_eq!(first.len(), CAP);

    drivers[first[0]].unprepare(&pods[first[0]].claim).unwrap();
    kubectl(&format!("delete pod {} --force", pods[first[0]].claim.name)).ok();
    drivers[first[0]].wait_for_schedulable(1);
    wait_until("one more node's turn", waiting, |&count| count == drivers.len() - CAP - 1);
    assert_eq!(wait_until("one more eviction", evicted, |indices| indices.len() >= CAP).len(), CAP);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_pod_is_told_and_evicted_as_its_budget_allows_and_never_for_a_fault_of_the_fabric() {
    make_leases("budgeted", 1);
    let driver = start("dgx-h100", "budgeted", "health: {evict: true}");
    let [guarded, on_fabric] = [(); 2].map(|()| driver.place(&one_of("nvidia", "")));
    let card_of = |pod: &Workload| format!("{}:00.0", &pod.devices[0][9..11]);
    let name = &guarded.claim.name;
    let running = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    kubectl::patch(&format!("pod {name} --subresource status"), &running).ok();
    kubectl(&format!("label pod {name} guarded={name}")).ok();
    kubectl(&format!("create pdb {name} --selector guarded={name} --min-available 1")).ok();
    wait_until("the budget", || kubectl::get(&format!("pdb {name}"))["status"].take(), |it| it["currentHealthy"] == 1);

    driver.machine.sim("fault", &[&card_of(&on_fabric), "fabric-down"]);
    wait_for_pod_event(&on_fabric, &["Warning GpuUnhealthy", "FabricNotReady"]);
    driver.machine.sim("fault", &[&card_of(&guarded), "remap-failed"]);
    wait_for_pod_event(&guarded, &["Warning GpuUnhealthy", "no spare row", "going to be evicted"]);
    driver.wait_for_readyz(200, &["EvictionWaits", "disruption budget"]);
    let why = || run(binary("gpudra").args(["why", name]), "").ok();
    assert_contains(
        &wait_until("the cause", why, |why| why.starts_with("GpuSick")),
        &["RowRemapFailed", "Replace the card"],
    );
    assert!(!is_evicted(&guarded));

    kubectl(&format!("delete pdb {name}")).ok();
    wait_until("the eviction", || is_evicted(&guarded), |&is_evicted| is_evicted);
    assert!(!is_evicted(&on_fabric));
    driver.machine.sim("heal", &[&card_of(&on_fabric)]);
    wait_for_pod_event(&on_fabric, &["Normal GpuRecovered"]);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_node_that_has_no_lease_says_so_and_evicts_nobody() {
    let driver = start(ONE_AMD, "without-leases", "health: {evict: true}");
    let pod = driver.place(&one_of("amd", ""));
    driver.machine.sim("fault", &["03:00.0", "ecc"]);
    driver.wait_for_readyz(503, &["EvictionImpossible", &pod.claim.name]);
    assert!(!is_evicted(&pod));
}
