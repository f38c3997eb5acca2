//! Compares gpudra's devices with what each vendor's own tool says.

use std::{collections::BTreeSet, io, process::Command};

use gpudra_model::{PciAddress, Version};
use gpudra_tests::items;
use serde_json::Value;

use crate::report::{Report, Status, word};

const CHECK: &str = "vendor's tool";
const NVIDIA_QUERY: &str =
    "nvidia-smi --query-gpu=uuid,pci.bus_id,memory.total,driver_version,name --format=csv,noheader,nounits";

/// A GPU as a vendor's tool lists it. `None` is something that the tool does not say.
#[derive(Default)]
struct Listed {
    address: Option<PciAddress>,
    uuid: Option<String>,
    name: Option<String>,
    memory: Option<u64>,
    driver_version: Option<Version>,
}

type Reader = fn(&str) -> Option<Vec<Listed>>;

/// For each vendor, the first of its commands that is installed is used.
const TOOLS: [(&str, &[(&str, Reader)]); 3] = [
    ("nvidia", &[(NVIDIA_QUERY, read_nvidia_smi)]),
    ("amd", &[("rocm-smi --showbus --showmeminfo vram --json", read_rocm_smi), ("amd-smi list --json", read_amd_smi)]),
    ("intel", &[("xpu-smi discovery -j", read_xpu_smi), ("xpumcli discovery -j", read_xpu_smi)]),
];

pub(crate) fn compare(devices: &[&Value], report: &mut Report) {
    for (vendor, commands) in TOOLS {
        let own: Vec<_> = devices.iter().copied().filter(|device| device["attributes"]["vendor"] == vendor).collect();
        compare_vendor(vendor, commands, &own, report);
    }
    compare_mig_devices(devices, report);
}

/// `own` has gpudra's devices of this vendor.
fn compare_vendor(vendor: &str, commands: &[(&str, Reader)], own: &[&Value], report: &mut Report) {
    for &(command, read) in commands {
        let Some(output) = run(command, report) else { continue };
        match output.as_deref().ok().and_then(read) {
            Some(listed) => compare_gpus(tool(command), &listed, own, report),
            // A tool may be installed where its vendor has no GPU.
            None if own.is_empty() => {}
            None => {
                let detail = format!("`{command}` failed, or its output above is not understood");
                report.add(CHECK, Status::Failed, detail);
            }
        }
        return;
    }
    if !own.is_empty() {
        let tools: Vec<_> = commands.iter().map(|(command, _)| tool(command)).collect();
        let detail = format!("install {} to have the {vendor} GPUs compared", tools.join(" or "));
        report.add(CHECK, Status::Skipped, detail);
    }
}

fn tool(command: &str) -> &str {
    command.split(' ').next().unwrap_or_default()
}

/// `None` if the program is not installed. Its output goes into the report either way.
fn run(command: &str, report: &mut Report) -> Option<io::Result<String>> {
    let output = match Command::new(tool(command)).args(command.split(' ').skip(1)).output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
        Err(error) => {
            report.attach(command, error.to_string());
            return Some(Err(error));
        }
        Ok(output) => output,
    };
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    report.attach(command, text.clone() + &String::from_utf8_lossy(&output.stderr));
    Some(if output.status.success() { Ok(text) } else { Err(io::Error::other(output.status.to_string())) })
}

fn compare_gpus(tool: &str, listed: &[Listed], devices: &[&Value], report: &mut Report) {
    let address_of = |device: &Value| PciAddress::from_device_name(word(&device["name"]));
    let is_on = |gpu: &Listed, device: &Value| match gpu.address {
        // An AMD GPU's partitions are listed as further functions of it.
        Some(address) => address_of(device).is_some_and(|own| own == PciAddress { function: own.function, ..address }),
        None => gpu.uuid.as_deref() == device["attributes"]["uuid"].as_str(),
    };
    for gpu in listed.iter().filter(|gpu| !devices.iter().any(|device| is_on(gpu, device))) {
        let name = gpu.address.map(|address| address.to_string()).or(gpu.uuid.clone()).unwrap_or_default();
        report.add(CHECK, Status::Failed, format!("{tool} lists {name}, and gpudra offers nothing on it"));
    }
    for device in devices {
        let name = word(&device["name"]);
        let Some(gpu) = listed.iter().find(|gpu| is_on(gpu, device)) else {
            // Intel's tool leaves out many integrated GPUs.
            let status = if device["attributes"]["integrated"] == true { Status::Skipped } else { Status::Failed };
            report.add(CHECK, status, format!("gpudra offers {name}, and {tool} does not list its GPU"));
            continue;
        };
        let found = differences(gpu, device);
        if found.is_empty() {
            report.add(CHECK, Status::Ok, format!("{tool} agrees about {name}"));
        } else {
            report.add(CHECK, Status::Failed, format!("{name}: {}", found.join("; ")));
        }
    }
}

fn differences(gpu: &Listed, device: &Value) -> Vec<String> {
    let attributes = &device["attributes"];
    let mut found = Vec::new();
    let mut compare = |attribute: &str, theirs: Option<String>| {
        let ours = word(&attributes[attribute]);
        if let Some(theirs) = theirs.filter(|theirs| theirs != ours) {
            found.push(format!("its {attribute} is {ours:?}, and the tool says {theirs:?}"));
        }
    };
    compare("productName", gpu.name.clone());
    compare("driverVersion", gpu.driver_version.map(|version| version.to_string()));
    if attributes["type"] != "gpu" {
        return found;
    }
    compare("uuid", gpu.uuid.clone());
    // An integrated GPU counts the system's memory, which no tool does.
    if attributes["integrated"] == true {
        return found;
    }
    // The figures may differ by one percent, for the memory that the driver keeps for itself.
    let ours = device["capacity"]["memory"].as_u64().unwrap_or(0);
    if let Some(theirs) = gpu.memory
        && theirs.abs_diff(ours) > theirs / 100
    {
        found.push(format!("its memory is {ours} bytes, and the tool says {theirs}"));
    }
    found
}

fn compare_mig_devices(devices: &[&Value], report: &mut Report) {
    let uuids = devices.iter().map(|device| word(&device["attributes"]["uuid"]));
    let ours: BTreeSet<_> = uuids.filter(|uuid| uuid.starts_with("MIG-")).collect();
    let Some(Ok(listing)) = run("nvidia-smi -L", report) else { return };
    let theirs: BTreeSet<_> = listing.split([' ', ')']).filter(|word| word.starts_with("MIG-")).collect();
    if ours != theirs {
        report.add(
            CHECK,
            Status::Failed,
            format!("gpudra has the MIG devices {ours:?}, and nvidia-smi has {theirs:?}"),
        );
    } else if !ours.is_empty() {
        report.add(CHECK, Status::Ok, format!("nvidia-smi lists the same {} MIG devices", ours.len()));
    }
}

/// A value that it lacks is a word in brackets, such as `[N/A]`, which does not parse.
fn read_nvidia_smi(output: &str) -> Option<Vec<Listed>> {
    let read = |line: &str| {
        let [uuid, address, mebibytes, version, name] = line.splitn(5, ", ").collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Listed {
            address: address.parse().ok(),
            uuid: Some(uuid.into()),
            name: Some(name.into()),
            memory: mebibytes.parse::<u64>().ok().and_then(|mebibytes| mebibytes.checked_mul(1 << 20)),
            driver_version: Version::from_vendor(version),
        })
    };
    output.lines().map(read).collect()
}

fn read_rocm_smi(output: &str) -> Option<Vec<Listed>> {
    // Warnings may come before the JSON.
    let cards: Value = serde_json::from_str(output.lines().find(|line| line.starts_with('{'))?).ok()?;
    let read = |card: &Value| {
        let address = Some(word(&card["PCI Bus"]).parse().ok()?);
        Some(Listed { address, memory: word(&card["VRAM Total Memory (B)"]).parse().ok(), ..Listed::default() })
    };
    cards.as_object()?.iter().filter(|(key, _)| key.starts_with("card")).map(|(_, card)| read(card)).collect()
}

fn read_amd_smi(output: &str) -> Option<Vec<Listed>> {
    serde_json::from_str::<Vec<Value>>(output).ok()?.iter().map(|gpu| at(&gpu["bdf"])).collect()
}

fn read_xpu_smi(output: &str) -> Option<Vec<Listed>> {
    let discovery: Value = serde_json::from_str(output).ok()?;
    let physical = items(&discovery["device_list"]).filter(|gpu| gpu["device_function_type"] != "virtual");
    physical.map(|gpu| at(&gpu["pci_bdf_address"])).collect()
}

fn at(address: &Value) -> Option<Listed> {
    Some(Listed { address: Some(word(address).parse().ok()?), ..Listed::default() })
}
