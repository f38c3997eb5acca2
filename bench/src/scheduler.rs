//! What the real scheduler pays for gpudra's devices. No kubelet runs, and gpudra has stopped once it has published.

use gpudra_tests::{Driver, items, one_of, text};
use hyper::Method;
use serde_json::{Value, json};

use crate::{
    api::{self, Api, DRA},
    figures::{header, median, millis, random},
    fleet::{self, ON_DEMAND},
};

pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";
/// Equally likely, so a small partition is twice as likely as any other.
const PROFILES: [&str; 6] = ["1g.10gb", "1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb"];
const ONE_WHOLE_GPU_IN: usize = 10;

pub(crate) fn profiles(seed: u64) -> impl Iterator<Item = &'static str> {
    random(seed).map(|number| PROFILES[number % PROFILES.len()])
}

pub(crate) fn partition(profile: &str) -> Value {
    one_of("partition", &format!("gpu.profile == '{profile}'"))
}

/// A pod, with a claim of the same name.
pub(crate) fn create(api: &Api, name: &str, devices: &Value) {
    let (metadata, claims) = (json!({"name": name}), format!("{DRA}/namespaces/default/resourceclaims"));
    api.call(Method::POST, &claims, &json!({"metadata": metadata, "spec": {"devices": devices}}));
    let spec = json!({
        "tolerations": [{"operator": "Exists"}], "containers": [{"name": "main", "image": "none"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": name}], "terminationGracePeriodSeconds": 0,
    });
    api.call(Method::POST, PODS, &json!({"metadata": metadata, "spec": spec}));
}

/// The scheduler's verdicts from now on: a pod's name, and whether it has a node.
pub(crate) fn verdicts(api: &Api) -> impl Iterator<Item = (String, bool)> {
    api.watch(PODS).filter_map(|change| {
        let (pod, verdict) = (&change["object"], &change["object"]["status"]["conditions"][0]);
        let is_placed = pod["spec"]["nodeName"].is_string();
        let is_refused =
            verdict["message"].as_str().is_some_and(|why| why.contains("cannot allocate") || why.contains("timed out"));
        (is_placed || is_refused).then(|| (text(&pod["metadata"]["name"]).to_owned(), is_placed))
    })
}

/// Returns once the scheduler can know that every device is free.
pub(crate) fn delete_all(api: &Api) {
    let claims = format!("{DRA}/namespaces/default/resourceclaims");
    [PODS, &claims].into_iter().for_each(|path| api.delete(path));
    while items(&api.get(&format!("{claims}?limit=1"))["items"]).count() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}

pub(crate) fn run(nodes: usize, claims: usize) {
    header(&[
        "GPUs are",
        "Devices",
        &format!("Placing {claims} claims"),
        "Giving up: no such device",
        "Giving up: too many of one GPU",
    ]);
    for (layout, policy) in [("whole", ""), ("on demand", ON_DEMAND)] {
        let (api, mut fleet) = (Api::new(), Vec::from_iter((0..nodes).map(|_| api::node(policy))));
        fleet::start(&api, &mut fleet);
        let devices = nodes * fleet[0].schedulable().len();
        fleet.iter_mut().for_each(Driver::kill);
        let wish = |(number, profile)| {
            if policy.is_empty() || number % ONE_WHOLE_GPU_IN == 0 { one_of("gpu", "") } else { partition(profile) }
        };

        let (mut waiting, watcher) =
            (std::collections::BTreeSet::from_iter((0..claims).map(|number| format!("pod-{number}"))), Api::new());
        let mut verdicts = verdicts(&watcher);
        let placing = millis(|| {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    (0..claims)
                        .zip(profiles(1))
                        .for_each(|claim| create(&api, &format!("pod-{}", claim.0), &wish(claim)))
                });
                while !waiting.is_empty() {
                    waiting.remove(&verdicts.find(|&(_, is_placed)| is_placed).unwrap().0);
                }
            });
        });

        let mut too_many = if policy.is_empty() { one_of("gpu", "") } else { partition("3g.40gb") };
        too_many["requests"][0]["exactly"]["count"] = json!(3);
        too_many["constraints"] = json!([{"matchAttribute": "gpudra.dev/gpu"}]);
        let no_such = one_of(if policy.is_empty() { "gpu" } else { "partition" }, "gpu.arch == 'kepler'");
        let [no_such, too_many] = [("no-such", no_such), ("too-many", too_many)].map(|(kind, devices)| {
            median((0..3).map(|round| {
                let name = format!("{kind}-{round}");
                let time = millis(|| {
                    create(&api, &name, &devices);
                    assert!(!verdicts.find(|verdict| verdict.0 == name).unwrap().1);
                });
                api.delete(&format!("{PODS}/{name}"));
                time
            }))
        });
        println!(
            "| {layout} | {devices} | {:.1} s | {:.2} s | {:.2} s |",
            placing / 1e3,
            no_such / 1e3,
            too_many / 1e3
        );
        delete_all(&api);
        fleet::clear(&api, fleet);
    }
}
