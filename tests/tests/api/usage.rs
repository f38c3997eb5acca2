use gpudra_tests::{Driver, Machine, assert_contains, binary, run, wait_until};

use crate::{AMD, INTEL, NVIDIA, OTHER_NVIDIA};

#[test]
#[ignore = "needs a cluster: make test"]
fn every_vendor_is_measured_and_a_gpu_that_hangs_costs_no_other_vendors_series() {
    let driver = Driver::on("mixed");
    for card in ["03:00.0", "17:00.0", "98:00.0"] {
        driver.machine.sim("load", &[card, "40", "4321=1024", "4322=512"]);
    }
    let metrics = driver.http("/metrics").1;
    let has = |name: &str, gpu: &str, value: &str| {
        assert_contains(&metrics, &[&format!("gpudra_gpu_{name}{{gpu=\"{gpu}\"}} {value}\n")])
    };
    for gpu in [AMD, NVIDIA, INTEL] {
        has("memory_used_bytes", gpu, "1610612736");
        has("temperature_celsius", gpu, "50");
        // The simulator's Intel counters stand still: never idle, and no energy.
        has("utilization_ratio", gpu, if gpu == INTEL { "1" } else { "0.4" });
        has("power_watts", gpu, if gpu == INTEL { "0" } else { "170" });
    }
    has("memory_used_bytes", OTHER_NVIDIA, "0");
    assert_contains(&metrics, &["gpudra_usage_source_up{source=\"kubelet\"} 0"]);

    driver.machine.sim("fault", &["17:00.0", "hang"]);
    assert_contains(&driver.http("/metrics").1, &[&format!("gpudra_gpu_power_watts{{gpu=\"{AMD}\"}} 170")]);
    let neighbour = format!("gpudra_gpu_power_watts{{gpu=\"{OTHER_NVIDIA}\"}} 50");
    wait_until("the neighbour's series", || driver.http("/metrics").1, |metrics| metrics.contains(&neighbour));
}

#[test]
#[ignore = "needs a cluster: make test"]
fn names_with_quotes_newlines_and_escapes_stay_plain_text() {
    let hostile = r#""a\"} 1\nforged 1\e[2J\\""#;
    let machine = Machine::new(&Machine::edited("mixed", &[("NVIDIA A100-PCIE-40GB", hostile)]));
    let driver = Driver::with_policy(machine, "");
    assert_contains(&driver.http("/metrics").1, &[r#"product="a\"} 1 forged 1 [2J\\""#]);

    // The API server allows no such name for a pod, but it does in a claim's list of users and in a policy.
    let claim = driver.claim(NVIDIA);
    let user =
        serde_json::json!({"status": {"reservedFor": [{"resource": "others", "name": "p\"\n\x1b[2J", "uid": "1"}]}});
    gpudra_tests::kubectl::patch(&format!("resourceclaim -n tests {} --subresource status", claim.name), &user).ok();
    driver.set_policy(&format!("{hostile}: 1"));
    driver.wait_for_event(&["PolicyInvalid", "forged", "Correct the policy"]);
    let status = run(binary("gpudra").args(["status", &driver.node]), "").ok();
    assert_contains(&status, &["a\"} 1 forged 1 [2J\\", "tests/p\"  [2J"]);
    for text in [status, driver.events(), driver.machine.gpudra(&["devices"]).ok(), driver.http("/readyz").1] {
        assert!(!text.contains('\x1b') && !text.contains("\nforged"), "{text}");
    }
}
