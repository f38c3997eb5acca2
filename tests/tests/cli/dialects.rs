//! What each dialect shows of a device.

use std::{collections::BTreeMap, fs};

use gpudra_tests::{Machine, assert_contains, items, reference, text};
use serde_json::{Value, json};

use crate::assert_has;

/// The published devices by name, each with its slice's driver.
fn published(machine: &Machine, arguments: &[&str]) -> BTreeMap<String, (String, Value)> {
    let slices = machine.gpudra(&[&["devices", "-o", "slices"], arguments].concat()).json();
    let specs = items(&slices["items"]).map(|slice| &slice["spec"]);
    let devices =
        specs.flat_map(|spec| items(&spec["devices"]).map(|device| (text(&spec["driver"]).to_owned(), device.clone())));
    let devices: Vec<_> = devices.map(|entry| (text(&entry.1["name"]).to_owned(), entry)).collect();
    let by_name = BTreeMap::from_iter(devices.iter().cloned());
    assert_eq!(by_name.len(), devices.len(), "a device is offered twice");
    by_name
}

#[test]
fn an_h100_has_every_name_and_type_of_nvidias_own_slice() {
    let Some(path) = reference("GPUDRA_TEST_NVIDIA_SLICE", "bench/nvidia-slice.json") else { return };
    let theirs: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let shape = |device: &Value| -> Vec<String> {
        let fields = ["attributes", "capacity"].into_iter().flat_map(|part| device[part].as_object().unwrap());
        fields.map(|(name, value)| format!("{name}: {:?}", Vec::from_iter(value.as_object().unwrap().keys()))).collect()
    };
    let (model, ours) = (&theirs["spec"]["devices"][0], published(&Machine::new("dgx-h100"), &["--dialect", "nvidia"]));
    assert_eq!(ours.len(), 8);
    for (driver, device) in ours.values() {
        assert_eq!(*driver, theirs["spec"]["driver"]);
        // NVIDIA's mock has no place on a PCI bus.
        let mut own_shape = shape(device);
        own_shape.retain(|field| !field.contains("/pcieRoot") && !field.contains("/numaNode"));
        assert_eq!(own_shape, shape(model));
        for name in ["architecture", "brand", "cudaComputeCapability", "productName", "type"] {
            assert_eq!(device["attributes"][name], model["attributes"][name]);
        }
        assert_eq!(device["capacity"], model["capacity"]);
    }
}

#[test]
fn each_vendor_has_its_own_attributes() {
    let devices = Machine::new("mixed").devices_with(&["--dialect", "nvidia,amd", "--dialect", "intel"]);
    let mig = json!({
        "type": "mig", "profile": "2g.10gb", "parentUUID": "GPU-5131a7ed-0000-0000-0000-000000ca0000", "architecture": "Ampere",
        "multiprocessors": 28, "copyEngines": 2, "memorySlice1": null, "memorySlice2": 1, "memorySlice3": 1, "vendor": null,
    });
    assert_has(&devices["gpu-0000-ca-00-0-2g-10gb-2"], mig);
    let amd = json!({
        "type": "amdgpu", "deviceID": "0x740f", "productName": "AMD_Instinct_MI210", "partitionProfile": null,
        "driverVersion": "6.12.12", "numaNode": 0, "computeUnits": 104, "simdUnits": 416,
    });
    assert_has(&devices["gpu-0000-03-00-0"], amd);
    let intel = json!({
        "type": "gpu", "model": "A380", "family": "Arc A-Series", "driver": "xe", "pciId": "0x56a5", "health": "Healthy",
        "sriov": false, "pciAddress": "0000:98:00.0", "pciRoot": "90", "millicores": 1000, "memory": 6u64 << 30,
    });
    assert_has(&devices["gpu-0000-98-00-0"], intel);

    let partitioned =
        Machine::new(&Machine::edited("mi300x", &[("mode: spx", "mode: cpx")])).devices_with(&["--dialect", "amd"]);
    let partition =
        json!({"type": "amdgpu-partition", "partitionProfile": "cpx_nps1", "computeUnits": 38, "simdUnits": 152});
    assert_has(&partitioned["gpu-0000-27-00-0-cpx-3"], partition);
}

#[test]
fn a_dialect_takes_its_own_vendors_gpus_and_leaves_the_others() {
    let machine = Machine::new("mixed");
    let drivers: Vec<_> = published(&machine, &["--dialect", "amd"]).into_values().map(|(driver, _)| driver).collect();
    assert_eq!(drivers, [&["gpu.amd.com"][..], &["gpudra.dev"; 6]].concat());
    assert_contains(&machine.gpudra(&["devices", "--dialect", "nvida"]).error(), &["nvida", "nvidia, amd or intel"]);
}

#[test]
fn shares_stand_in_for_the_whole_gpu_that_a_vendors_class_would_take_first() {
    let machine = Machine::new("gtx1070");
    let policy = machine.scratch_file("policy.yaml", "gpus: [{shares: 2}]");
    let arguments = ["--dialect=nvidia", "--gates=DRAPartitionableDevices", "--config", policy.to_str().unwrap()];
    assert_eq!(
        Vec::from_iter(published(&machine, &arguments).keys()),
        ["gpu-0000-1c-00-0-share-0", "gpu-0000-1c-00-0-share-1"]
    );
}
