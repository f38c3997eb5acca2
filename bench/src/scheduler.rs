//! What the real scheduler pays for gpudra's devices. No kubelet runs, and gpudra has stopped once it has published.

use std::{collections::BTreeSet, thread};

use gpudra_tests::{Driver, daemon, one_of};
use serde_json::{Value, json};

use crate::{
    api::Api,
    figures::{header, median, seconds},
    nodes::{self, Plan},
    processes::cpu_of,
    workloads::{self, PODS, Verdict, WHOLE, by_class, by_selector},
};

const REFUSAL_ROUNDS: usize = 3;

/// Makes a claim's `spec.devices` for a profile.
type Claims = fn(&str) -> Value;

pub(crate) fn run(node_count: usize, claims: usize) {
    header(&[
        "GPUs are",
        "Devices",
        &format!("Placing {claims} claims"),
        "Scheduler CPU for each",
        "Over a whole GPU's",
        "Giving up: no such device",
        "Giving up: too many of one GPU",
    ]);
    let cases: [(_, _, Claims); 3] = [
        ("whole", Plan::Whole, |_| by_class(WHOLE)),
        ("on demand, claimed by `migClasses`", Plan::OnDemand, by_class),
        ("on demand, claimed by selectors", Plan::OnDemand, by_selector),
    ];
    let mut cpu_for_whole = None;
    for (name, plan, claim_for) in cases {
        let api = Api::new();
        let mut fleet = nodes::fleet(node_count, plan);
        nodes::start_all(&api, &mut fleet);
        let devices = node_count * fleet[0].schedulable().len();
        fleet.iter_mut().for_each(Driver::kill);

        // The watch has a connection of its own, because another thread creates the pods meanwhile.
        let watcher = Api::new();
        let mut verdicts = workloads::verdicts(&watcher);
        // These come first, so that the scheduler has taken in the slices before its CPU time counts.
        let no_such = seconds_to_refuse(&api, &mut verdicts, "no-such", &no_such_device(plan));
        let too_many = seconds_to_refuse(&api, &mut verdicts, "too-many", &too_many_of_one_gpu(plan));

        let scheduler = daemon("kube-scheduler");
        let cpu_before = cpu_of(scheduler);
        let placing = seconds_to_place(&api, &mut verdicts, claim_for, claims);
        let cpu = (cpu_of(scheduler) - cpu_before).as_secs_f64() * 1e3 / claims as f64;
        let ratio = cpu / *cpu_for_whole.get_or_insert(cpu);
        println!(
            "| {name} | {devices} | {placing:.1} s | {cpu:.1} ms | {ratio:.1} × | {no_such:.2} s | {too_many:.2} s |"
        );

        workloads::delete_all(&api);
        nodes::remove_all(&api, fleet);
    }
}

fn seconds_to_place(api: &Api, verdicts: &mut impl Iterator<Item = Verdict>, claim_for: Claims, claims: usize) -> f64 {
    let pod_name = |number| format!("pod-{number}");
    let create_all = || {
        for (number, profile) in workloads::profiles(1).take(claims).enumerate() {
            workloads::create(api, &pod_name(number), &claim_for(profile));
        }
    };
    let mut waiting: BTreeSet<_> = (0..claims).map(pod_name).collect();
    seconds(|| {
        thread::scope(|scope| {
            scope.spawn(create_all);
            while !waiting.is_empty() {
                let placed = verdicts.find(|verdict| verdict.is_placed).unwrap();
                waiting.remove(&placed.pod);
            }
        });
    })
}

fn seconds_to_refuse(api: &Api, verdicts: &mut impl Iterator<Item = Verdict>, kind: &str, devices: &Value) -> f64 {
    let mut times = Vec::new();
    for round in 0..REFUSAL_ROUNDS {
        let name = format!("{kind}-{round}");
        times.push(seconds(|| {
            let is_placed = workloads::try_to_place(api, verdicts, &name, devices);
            assert!(!is_placed);
        }));
        api.delete(&format!("{PODS}/{name}"));
    }
    median(times)
}

fn no_such_device(plan: Plan) -> Value {
    let class = match plan {
        Plan::Whole => "gpu",
        Plan::OnDemand => "partition",
    };
    one_of(class, "gpu.arch == 'kepler'")
}

fn too_many_of_one_gpu(plan: Plan) -> Value {
    let mut devices = match plan {
        Plan::Whole => one_of("gpu", ""),
        Plan::OnDemand => by_selector("3g.40gb"),
    };
    devices["requests"][0]["exactly"]["count"] = json!(3);
    devices["constraints"] = json!([{"matchAttribute": "gpudra.dev/gpu"}]);
    devices
}
