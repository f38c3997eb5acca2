//! The device nodes of an NVIDIA GPU. The kernel makes none of them, so those that are missing are made here.

use std::path::PathBuf;

use gpudra_host::{
    DeviceNumber, Host,
    sysfs::{self, Fields},
};
use gpudra_model::{Device, DeviceNode, Handle, Problem, Reading, Reason};

const FRONTEND: &[&str] = &["nvidia", "nvidia-frontend"];
const UVM: &[&str] = &["nvidia-uvm"];
const CAPS: &[&str] = &["nvidia-caps"];
const CONTROL_MINOR: u32 = 255;
const MODESET_MINOR: u32 = 254;

/// NVML works without this module, and no container does. A sandbox lists neither, and has its nodes made for it.
pub(crate) fn missing_module(host: &Host) -> Option<Reading> {
    let fault = Reading::Fault(
        Reason::DeviceNodeMissing,
        "the nvidia-uvm module is not loaded, so there is no /dev/nvidia-uvm",
    );
    let majors = host.char_majors();
    (majors.of(FRONTEND).is_some() && majors.of(UVM).is_none()).then_some(fault)
}

/// `dev_root` is the tree whose `/dev` has the nodes: a driver container keeps its own.
pub(crate) fn device_nodes(host: &Host, dev_root: &Host, device: &Device) -> Result<Vec<DeviceNode>, Problem> {
    let missing = |cause: String| Problem::new(Reason::DeviceNodeMissing, cause);
    let majors = host.char_majors();
    let node = |path: &str, drivers: &[&str], minor| {
        if majors.of(FRONTEND).is_none() {
            return dev_root.existing_node(path, None);
        }
        let major = majors.of(drivers).ok_or_else(|| {
            missing(format!("{path} cannot be used: /proc/devices does not list {}", drivers.join(" or ")))
        })?;
        dev_root.ensure_node(path, DeviceNumber { major, minor }, if drivers == CAPS { 0o444 } else { 0o666 })
    };

    let Some(Handle::Nvidia { minor: Some(minor) } | Handle::Mig { minor: Some(minor), .. }) = device.handle else {
        return Err(missing("neither NVML nor /proc/driver/nvidia says which /dev/nvidia* is its own".into()));
    };

    let mut nodes = vec![
        node(&format!("/dev/nvidia{minor}"), FRONTEND, minor)?,
        node("/dev/nvidiactl", FRONTEND, CONTROL_MINOR)?,
        node("/dev/nvidia-uvm", UVM, 0)?,
        node("/dev/nvidia-uvm-tools", UVM, 1)?,
    ];
    if let Some(Handle::Mig { gpu_instance, compute_instance, .. }) = device.handle {
        let instance = format!("/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gpu_instance}");
        for access in [format!("{instance}/access"), format!("{instance}/ci{compute_instance}/access")] {
            let capability: u32 = (Fields::read(host.local(&access)).get("DeviceFileMinor"))
                .ok_or_else(|| missing(format!("{access} names no device file")))?;
            nodes.push(node(&format!("/dev/nvidia-caps/nvidia-cap{capability}"), CAPS, capability)?);
        }
    } else {
        // Graphics need these; a headless host does not load their modules.
        if host.local("/sys/module/nvidia_modeset").exists() {
            nodes.push(node("/dev/nvidia-modeset", FRONTEND, MODESET_MINOR)?);
        }
        let drm = sysfs::names(host.local(format!("/sys/bus/pci/devices/{}/drm", device.gpu)));
        nodes.extend(drm.iter().filter_map(|name| host.dri_node(name).ok()));
    }
    Ok(nodes)
}

/// Makes every node that the driver of `host` has now in the `/dev` of `own`, which takes root. It is for a process
/// that runs the driver's programs in a container of its own. Call it again after MIG instances have changed.
pub(crate) fn make_all_nodes(host: &Host, own: &Host) -> Result<(), Problem> {
    let majors = host.char_majors();
    let make = |path: &str, drivers: &[&str], minor, mode| match majors.of(drivers) {
        Some(major) => own.ensure_node(path, DeviceNumber { major, minor }, mode).map(drop),
        // The module is not loaded, or this is a sandbox, which has its nodes made for it.
        None => Ok(()),
    };
    make("/dev/nvidiactl", FRONTEND, CONTROL_MINOR, 0o666)?;
    make("/dev/nvidia-uvm", UVM, 0, 0o666)?;
    make("/dev/nvidia-uvm-tools", UVM, 1, 0o666)?;

    let gpus = host.local("/proc/driver/nvidia/gpus");
    for address in sysfs::names(&gpus) {
        if let Some(minor) = Fields::read(gpus.join(address).join("information")).get("Device Minor") {
            make(&format!("/dev/nvidia{minor}"), FRONTEND, minor, 0o666)?;
        }
    }
    for access in instance_access_files(host) {
        if let Some(minor) = Fields::read(access).get("DeviceFileMinor") {
            make(&format!("/dev/nvidia-caps/nvidia-cap{minor}"), CAPS, minor, 0o444)?;
        }
    }
    Ok(())
}

/// The files that name the capability of each GPU instance and each compute instance.
fn instance_access_files(host: &Host) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (_, gpu) in sysfs::numbered(host.local("/proc/driver/nvidia/capabilities"), "gpu") {
        for (_, gpu_instance) in sysfs::numbered(gpu.join("mig"), "gi") {
            files.push(gpu_instance.join("access"));
            for (_, compute_instance) in sysfs::numbered(&gpu_instance, "ci") {
                files.push(compute_instance.join("access"));
            }
        }
    }
    files
}
