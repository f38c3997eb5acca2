//! Follows each page of `docs/guides` on a real cluster with the default gates, and checks the output that it shows.

mod guide;

use std::{env, fs, path::Path};

use gpudra_e2e::{NAMESPACE, NODE, Pod, Release, Tenant, create_privileged_namespace};
use gpudra_tests::{
    Background, Machine, assert_contains, binary, eventually,
    kubectl::{self, kubectl},
    repository, run, text, tool, wait_until,
};
use serde_json::{Value, json};

use self::guide::Guide;

const DRIVER: &str = r#"{version: "580.65.06", cudaVersion: "13.0"}"#;
/// Those of the node in the guides' sample output.
const GPUS: &str = r#"
  - addresses: ["0000:17:00.0", "0000:98:00.0"]
    pciId: "10de:2330"
    name: NVIDIA H100 80GB HBM3
    memoryMiB: 81920
    nvidia: {computeCapability: "9.0", cudaCores: 16896, ecc: true, mig: {geometry: h100-80gb}}
  - addresses: ["0000:ca:00.0"]
    pciId: "10de:27b8"
    name: NVIDIA L4
    memoryMiB: 23034
    nvidia: {computeCapability: "8.9", cudaCores: 7424, ecc: true}"#;

fn machine_with(driver: &str) -> String {
    format!("description: The node of the guides\nnvidiaDriver: {driver}\ngpus:{GPUS}\n")
}

/// With these rules as its policy, or with none, as the first guide leaves it.
fn installed(rules: &[Value]) -> Release {
    let values = if rules.is_empty() { json!({}) } else { json!({"config": {"gpus": rules}}) };
    Release::with(Machine::new(&machine_with(DRIVER)), &values)
}

fn shared_l4() -> Value {
    json!({"match": {"productName": "NVIDIA L4"}, "shares": 4})
}

/// The workload that an operator finds on the node: a Deployment with the first GPU.
fn start_trainer() {
    let manifest = "
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: trainer}
spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: nvidia.gpudra.dev}}]}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: trainer}
spec:
  selector: {matchLabels: {app: trainer}}
  template:
    metadata: {labels: {app: trainer}}
    spec:
      resourceClaims: [{name: gpu, resourceClaimTemplateName: trainer}]
      containers:
        - name: main
          image: debian:12-slim
          command: [sh, -c, 'trap exit TERM; sleep infinity & wait']
          resources: {claims: [{name: gpu}]}";
    kubectl::apply(manifest).ok();
    kubectl("rollout status deployment/trainer --timeout 2m").ok();
}

#[test]
fn every_guide_has_a_test() {
    for page in fs::read_dir(repository().join("docs/guides")).unwrap() {
        let opening = format!("Guide::open({:?}", page.unwrap().file_name().into_string().unwrap());
        assert!(include_str!("main.rs").contains(&opening), "no test has {opening}");
    }
}

/// Its name sorts first, because the namespace that any other test leaves takes seconds to delete.
#[test]
#[ignore = "needs a cluster: make test"]
fn a_first_gpu() {
    kubectl(&format!("delete namespace {NAMESPACE} --ignore-not-found")).ok();
    let mut guide = Guide::open("first-gpu.md", Release { machine: Machine::new(&machine_with(DRIVER)) });
    guide.run("create namespace");
    guide.run("helm install");
    guide.see("gpu status");
    guide.run("kind: Pod");
    guide.see("gpu why");
    kubectl("exec first -- gpudra-probe load libcuda.so.1").ok();
    guide.run("kubectl delete");
    guide.see("get resourceclaims");
    guide.run("helm uninstall");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn a_tenants_quick_start() {
    let layout = json!({"match": {"pciAddress": "98:00.0"}, "partitions": {"profiles": ["1g.10gb", "3g.40gb"]}});
    let mut guide = Guide::open("tenant-quick-start.md", installed(&[layout, shared_l4()]));
    Tenant::new("research");
    let account = "--serviceaccount research:default";
    kubectl(&format!("-n research create rolebinding edit --clusterrole edit {account}")).ok();
    kubectl(&format!("create clusterrolebinding research --clusterrole gpudra-viewer {account}")).ok();
    let kubeconfig = Path::new(&env::var("CLUSTER_STATE").unwrap()).join("kubeconfig-research");
    let as_tenant = |arguments: &str| kubectl(&format!("--kubeconfig {} {arguments}", kubeconfig.display()));
    as_tenant("config set-context --current --namespace research").ok();
    eventually("the role", || as_tenant("auth can-i create jobs").result());
    assert_contains(&as_tenant("get pods --all-namespaces").error(), &["forbidden"]);
    guide.kubeconfig = Some(kubeconfig);

    guide.see("get deviceclasses");
    guide.see("get resourceslices");
    assert_contains(&guide.run("kind: Job"), &["stand-in for nvidia-smi"]);
    guide.run("kind: Deployment");
    guide.run("memory: 5Gi");
    guide.run("1g.10gb");
    guide.see("gpu status");
    guide.run("kubectl scale");
    guide.see("gpu why");
    guide.run("kubectl delete");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn sharing_a_cluster_between_teams() {
    let mut guide = Guide::open("teams.md", installed(&[]));
    guide.run("cat >teams.yaml");
    guide.run("helm upgrade");
    guide.release.hurry_policy();
    guide.see("gpu status");
    guide.run("kind: ResourceQuota");
    eventually("the role", || kubectl("-n vision --as someone --as-group vision auth can-i create pods").result());
    guide.run("kind: Deployment");
    guide.see("gpu why");
    let why = ["why", "deployment/trial", "--namespace", "vision", "--as", "someone"];
    assert_contains(&run(binary("kubectl-gpu").args(why), "").error(), &["someone", "forbidden"]);
    guide.run("kubectl delete");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn when_a_gpu_is_sick() {
    let mut guide = Guide::open("sick-gpu.md", installed(&[]));
    start_trainer();
    // The simulator plays the fault.
    guide.release.machine.sim("fault", &["17:00.0", "xid-119"]);
    guide.see("FatalXid");
    guide.run("gpu cordon");
    guide.see("GpuSick");
    guide.run("delete pod");
    guide.see("HasGpu");
    guide.run_session("gpu reset");
    assert_eq!(guide.release.machine.card("0000:17:00.0"), "resets=1");
    guide.run("POD=");
    guide.see("gpudra doctor");
    assert!(!kubectl::published(NODE).contains_key("gpu-0000-17-00-0"), "the reset has ended the cordon");
    guide.run("gpu uncordon");
    guide.see("gpu status");

    guide.run("repair=whenIdle");
    guide.release.hurry_policy();
    guide.release.machine.sim("fault", &["17:00.0", "ecc"]);
    wait_until("a reset unasked", || guide.release.machine.card("0000:17:00.0"), |words| words == "resets=2");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn upgrading_a_driver() {
    let old = Machine::new(&machine_with(r#"{version: "570.172.08", cudaVersion: "12.8"}"#));
    let mut guide = Guide::open("driver-upgrade.md", Release::with(old, &json!({})));
    start_trainer();
    guide.run("NODE=");
    guide.see("570.172.8");
    guide.run("kubectl drain");
    guide.run("release-drivers=nvidia");
    guide.see("DriverReleased");
    guide.simulate("apt-get install", |release| release.machine.change_to(&machine_with(DRIVER)));
    guide.run("release-drivers-");
    guide.see("580.65.6");
    guide.run("kubectl uncordon");

    kubectl("rollout status deployment/trainer --timeout 2m").ok();
    kubectl("exec deployment/trainer -- gpudra-probe load libnvidia-glcore.so.580.65.06").ok();
    assert_eq!(guide.release.pods()[0]["status"]["containerStatuses"][0]["restartCount"], 0);
}

#[test]
#[ignore = "needs a cluster: make test"]
fn moving_in() {
    create_privileged_namespace(NAMESPACE);
    let machine = Machine::new(&machine_with(&DRIVER.replace('}', ", layout: driver-container}")));
    let mut guide = Guide::open("moving-in.md", Release { machine });

    // The Node's labels and resources stand in for the GPU Operator and HAMi.
    let label = |labels: &str| kubectl(&format!("label node {NODE} {labels}")).ok();
    let advertise = |amounts: Value| {
        let status = json!({"status": {"capacity": amounts, "allocatable": amounts}});
        kubectl::patch(&format!("node {NODE} --subresource status"), &status).ok();
    };
    label("nvidia.com/gpu.present=true nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3");
    advertise(json!({"nvidia.com/gpu": "3", "nvidia.com/gpumem": "23034"}));
    kubectl::apply(&guide.save("kind: Deployment", "workloads.yaml")).ok();
    kubectl("rollout status deployment/trainer deployment/embedder --timeout 2m").ok();

    guide.run("gpu convert");
    guide.see("grep deviceClassName");
    guide.run("cat >values.yaml");
    guide.run("kubectl drain");
    guide.simulate("helm upgrade gpu-operator", |_| {
        label("nvidia.com/gpu.product-");
        advertise(json!({"nvidia.com/gpu": "0"}));
    });
    guide.simulate("helm uninstall hami", |_| advertise(json!({"nvidia.com/gpumem": null})));
    guide.run("kubectl patch");
    assert_eq!(kubectl::get(&format!("node {NODE}"))["status"]["capacity"]["nvidia.com/gpu"], Value::Null);
    guide.run("helm install");
    guide.see("gpu status");
    guide.run("kubectl uncordon");
    guide.see("default/embedder");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn finding_waste() {
    const PROMETHEUS: &str = "127.0.0.1:9090";
    let mut guide = Guide::open("finding-waste.md", installed(&[shared_l4()]));
    let _teams = ["maps", "speech"].map(Tenant::new);
    // The simulator plays each pod's load. Utilisation is set before the first scrape, so that its average is exact.
    let machine = &guide.release.machine;
    let loads = [
        ("maps/notebook", "nvidia", "17:00.0", "0", 2048),
        ("speech/trainer", "nvidia", "98:00.0", "90", 71680),
        ("speech/embedder", "shared", "ca:00.0", "30", 1024),
    ];
    for (_, _, address, percent, _) in loads {
        machine.sim("load", &[address, percent]);
    }

    let target = format!("{}:8080", text(&guide.release.pods()[0]["status"]["podIP"]));
    let targets = json!([{"targets": [target], "labels": {"node": NODE}}]);
    let job = json!({"job_name": "gpudra", "honor_labels": true, "static_configs": targets});
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]});
    let config = machine.scratch_file("prometheus.yaml", config.to_string());
    let _prometheus = Background::start(
        tool("prometheus")
            .args(["--web.listen-address", PROMETHEUS, "--config.file"])
            .arg(&config)
            .current_dir(config.parent().unwrap()),
    );

    let pods = loads.map(|(name, class, ..)| Pod::create(name, &format!("{class}.gpudra.dev")).seen_by_scheduler());
    for (pod, (_, _, address, percent, mib)) in pods.into_iter().zip(loads) {
        machine.sim("load", &[address, percent, &format!("{}={mib}", pod.running().process_id())]);
    }
    guide.see("(idle)");
    for words in ["< 0.01", "avg by (namespace)", "2^30", "gpudra_pod_memory_share_bytes"] {
        guide.query(&format!("http://{PROMETHEUS}"), words);
    }
    guide.run("delete pod");
    guide.see("Free: 1");
}

#[test]
#[ignore = "needs a cluster: make test"]
fn placing_a_gpu_beside_its_nic() {
    let mut guide = Guide::open("gpu-and-nic.md", installed(&[]));
    // A ResourceSlice with DraNet's names stands in for a NIC's driver. Nothing prepares its devices, so no pod starts.
    let nics = [("18", "10", false), ("51", "50", true), ("99", "90", true)].map(|(bus, root, has_rdma)| {
        let attributes = json!({
            "dra.net/rdma": {"bool": has_rdma}, "resource.kubernetes.io/pcieRoot": {"string": format!("pci0000:{root}")},
        });
        json!({"name": format!("pci-0000-{bus}-00-0"), "attributes": attributes})
    });
    let publish = |devices: &[Value]| {
        let pool = json!({"name": NODE, "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": "dra.net", "nodeName": NODE, "pool": pool, "devices": devices});
        let metadata = json!({"name": "nics"});
        let slice =
            json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec});
        kubectl::apply(&slice.to_string()).ok();
    };
    publish(&nics);

    guide.run("NODE=");
    guide.see("get resourceslices");
    guide.run("kind: DeviceClass");
    guide.run("matchAttribute");
    guide.run("CLAIM=");
    guide.see("get resourceclaim");

    // The guide's two causes of a pod that waits.
    let devices = kubectl::get("resourceclaimtemplate gpu-and-nic")["spec"]["spec"]["devices"].take();
    let second = Pod::with_claim("second", &devices).pending().is_explained("AllTaken", &["default/worker"]);
    publish(&nics[..2]);
    second.is_explained("ConstraintNotMet", &["pcieRoot"]);
    guide.run("kubectl delete");
}
