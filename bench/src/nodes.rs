//! The nodes that the benchmarks run, one at a time or as a fleet.

use std::{collections::BTreeMap, sync::LazyLock};

use gpudra_tests::{Driver, Machine, kubectl, repository, run, text, tool};

use crate::{
    api::{Api, DRA},
    figures::seconds,
    workloads::PROFILES,
};

pub(crate) const ON_DEMAND: &str = "gpus: [{partitions: {onDemand: true}}]";
/// That of its GPUs, and the admin pool.
const POOLS_OF_A_NODE: usize = 2;
const RESCAN_FLAG: &str = "--rescan-period=";

/// A token of the chart's service account. The first use installs the account, its rights and the DeviceClasses.
static TOKEN: LazyLock<String> = LazyLock::new(|| {
    kubectl::kubectl("create namespace gpudra").ok();
    let mut helm = tool("helm");
    helm.current_dir(repository());
    helm.args(["template", "deploy/helm/gpudra", "-n", "gpudra", "--kube-version", "1.34.3"]);
    helm.args(["-s", "templates/rbac.yaml", "-s", "templates/deviceclasses.yaml"]);
    helm.args(["--set", &format!("migClasses={{{}}}", PROFILES.join(","))]);
    let manifests = run(&mut helm, "").ok();
    kubectl::apply(&manifests).ok();
    kubectl::kubectl("create token gpudra -n gpudra --duration 10h").ok()
});

/// How all GPUs of a fleet are offered.
#[derive(Clone, Copy)]
pub(crate) enum Plan {
    Whole,
    OnDemand,
}

impl Plan {
    pub(crate) const ALL: [Self; 2] = [Self::Whole, Self::OnDemand];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::OnDemand => "on demand",
        }
    }

    fn policy(self) -> &'static str {
        match self {
            Self::Whole => "",
            Self::OnDemand => ON_DEMAND,
        }
    }
}

/// A node that is not started yet, with the chart's rights and its defaults.
pub(crate) fn on(machine: Machine, policy: &str) -> Driver {
    let mut driver = Driver::new(machine);
    driver.set_policy(policy);
    driver.use_token(TOKEN.trim());
    driver.arguments.push(format!("--cdi-dir={}", cdi_dir(&driver)));
    driver.arguments.push("--admin-pool".into());
    set_rescan_period(&mut driver, "10s");
    driver
}

/// A `dgx-h100` that is not started yet.
pub(crate) fn dgx(plan: Plan) -> Driver {
    on(Machine::new("dgx-h100"), plan.policy())
}

/// It is under /run, which is in memory, as on a real node.
pub(crate) fn cdi_dir(driver: &Driver) -> String {
    format!("/run/cdi-{}", driver.node)
}

pub(crate) fn set_rescan_period(driver: &mut Driver, period: &str) {
    driver.arguments.retain(|argument| !argument.starts_with(RESCAN_FLAG));
    driver.arguments.push(format!("{RESCAN_FLAG}{period}"));
}

/// So many `dgx-h100` that are not started yet.
pub(crate) fn fleet(size: usize, plan: Plan) -> Vec<Driver> {
    (0..size).map(|_| dgx(plan)).collect()
}

/// Starts all at once, and gives the seconds until every pool is whole.
pub(crate) fn start_all(api: &Api, fleet: &mut [Driver]) -> f64 {
    let mut changes = api.watch(&format!("{DRA}/resourceslices"));
    let mut missing_slices_by_pool = BTreeMap::new();
    seconds(|| {
        fleet.iter_mut().for_each(Driver::spawn);
        fleet.iter_mut().for_each(|driver| driver.register(&[]));
        while missing_slices_by_pool.len() < POOLS_OF_A_NODE * fleet.len()
            || missing_slices_by_pool.values().any(|&count| count > 0)
        {
            let added = changes.find(|change| change["type"] == "ADDED").unwrap();
            let pool = &added["object"]["spec"]["pool"];
            let all_slices = pool["resourceSliceCount"].as_i64().unwrap();
            *missing_slices_by_pool.entry(text(&pool["name"]).to_owned()).or_insert(all_slices) -= 1;
        }
    })
}

/// Ends the processes, and deletes their slices and Nodes.
pub(crate) fn remove_all(api: &Api, fleet: Vec<Driver>) {
    drop(fleet);
    api.delete(&format!("{DRA}/resourceslices"));
    api.delete("/api/v1/nodes");
}
