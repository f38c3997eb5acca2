//! The device nodes of a GPU that DRM drives.

use gpudra_host::{
    Host, PciGpu,
    sysfs::{self, Fields},
};
use gpudra_model::{Device, DeviceNode, Handle, PciAddress, Problem, Reason, Symptom};

use crate::error::QueryError;

/// The render node of `device`, then its card node and `/dev/kfd` where it has them.
pub(crate) fn drm_nodes(host: &Host, device: &Device) -> Result<Vec<DeviceNode>, Problem> {
    let missing = |cause: String| Problem::new(Reason::DeviceNodeMissing, cause);
    let Some(Handle::Drm { render_minor: Some(minor), kfd }) = device.handle else {
        return Err(missing("the kernel lists no /dev/dri/renderD* node for it".into()));
    };
    let render = format!("renderD{minor}");
    let device_dir = host.local(format!("/sys/class/drm/{render}/device"));
    // A rebind since the last survey may have moved this minor to a GPU that somebody else holds.
    if let Some(address) = Fields::read(device_dir.join("uevent")).get::<PciAddress>("PCI_SLOT_NAME")
        && address != device.address
    {
        return Err(missing(format!("/dev/dri/{render} now belongs to {address}")));
    }

    let mut nodes = vec![host.dri_node(&render)?];
    for (card, _) in sysfs::numbered(device_dir.join("drm"), "card") {
        // Computing needs no card node, so a host that has none still serves.
        if let Ok(node) = host.dri_node(&format!("card{card}")) {
            nodes.push(node);
        }
    }
    if kfd {
        let number = sysfs::value(host.local("/sys/class/kfd/kfd/dev"));
        nodes.push(host.existing_node("/dev/kfd", number)?);
    }
    Ok(nodes)
}

/// A driver that has failed halfway through its start leaves a GPU with no render node.
pub(crate) fn missing_render_node(host: &Host, pci: &PciGpu) -> Result<Option<Symptom>, QueryError> {
    // A partial copy of sysfs, with no bus, proves nothing by the files that it lacks.
    if pci.render_minor.is_some() || !host.shows_pci_bus() {
        return Ok(None);
    }
    // The scan also names no node when it cannot list the folder, and that is no fault of the GPU.
    if !sysfs::try_numbered(pci.dir.join("drm"), "renderD")?.is_empty() {
        return Err(QueryError::RenderNodeAppeared);
    }
    Ok(Some(Symptom::Fault(Reason::DeviceNodeMissing, "its kernel driver has made no render node for it")))
}
