//! Product names, for cards that do not state their own.

use dashmap::DashMap;
use gpudra_host::{Host, PciGpu, sysfs};
use gpudra_model::{PciId, Vendor};

/// The last of each list is where gpudra's image keeps a copy, for hosts that have none.
const AMDGPU_IDS: [&str; 3] =
    ["/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids", "/usr/share/gpudra/amdgpu.ids"];
const PCI_IDS: [&str; 3] = ["/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/gpudra/pci.ids"];

type DeviceAndRevision = (u16, Option<u32>);

/// Remembers its answers, because `pci.ids` is too large to read at every survey.
#[derive(Default)]
pub(crate) struct ProductNames(DashMap<DeviceAndRevision, Option<String>>);

impl ProductNames {
    pub(crate) fn of(&self, host: &Host, gpu: &PciGpu) -> Option<String> {
        let revision = sysfs::hex(gpu.dir.join("revision"));
        let key = (gpu.function.id.device, revision);
        if let Some(name) = self.0.get(&key) {
            return name.clone();
        }
        let name = look_up(host, gpu.function.id, revision);
        self.0.insert(key, name.clone());
        name
    }
}

fn look_up(host: &Host, id: PciId, revision: Option<u32>) -> Option<String> {
    // AMD's own list has the names under which its cards are sold.
    if id.vendor == Vendor::Amd.pci_vendor()
        && let Some(revision) = revision
        && let Some(name) = search(host, &AMDGPU_IDS, |text| in_amdgpu_ids(text, id.device, revision))
    {
        return Some(name);
    }
    search(host, &PCI_IDS, |text| in_pci_ids(text, id.vendor, id.device))
}

/// Tries each of `paths` on the host, and then in gpudra's own image.
fn search(host: &Host, paths: &[&str], find: impl Fn(&str) -> Option<String>) -> Option<String> {
    let image = Host::new("/", "/");
    for tree in [host, &image] {
        for path in paths {
            if let Some(name) = tree.read(path).and_then(|text| find(&text)) {
                return Some(name);
            }
        }
    }
    None
}

/// Each line is `device, revision, name`, with the numbers in hex.
fn in_amdgpu_ids(text: &str, device: u16, revision: u32) -> Option<String> {
    for line in text.lines() {
        let fields: Vec<_> = line.splitn(3, ',').map(str::trim).collect();
        if let [its_device, its_revision, name] = fields[..]
            && u16::from_str_radix(its_device, 16) == Ok(device)
            && u32::from_str_radix(its_revision, 16) == Ok(revision)
        {
            return Some(name.to_owned());
        }
    }
    None
}

/// A vendor's line is followed by those of its devices, which start with a tab.
fn in_pci_ids(text: &str, vendor: u16, device: u16) -> Option<String> {
    let vendor_prefix = format!("{vendor:04x} ");
    let device_prefix = format!("\t{device:04x} ");
    let after_vendor = text.lines().skip_while(|line| !line.starts_with(&vendor_prefix)).skip(1);
    let mut devices = after_vendor.take_while(|line| line.starts_with(['\t', '#']));
    let name = devices.find_map(|line| line.strip_prefix(&device_prefix))?;
    Some(name.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_revision_tells_amd_products_apart() {
        let ids = "# a comment\n1.0.0\n1681,\tC8,\tBig One\n1681,\tC9,\tSmall, Cheap One\n";
        assert_eq!(in_amdgpu_ids(ids, 0x1681, 0xc9).as_deref(), Some("Small, Cheap One"));
        assert_eq!(in_amdgpu_ids(ids, 0x1681, 0xca), None);
    }

    #[test]
    fn a_device_id_counts_only_under_its_own_vendor() {
        let ids = "1002  A\n# note\n\t0001  First\n\t\t0002 0003  Board\n8086  B\n\t0002  Second\n";
        assert_eq!(in_pci_ids(ids, 0x1002, 1).as_deref(), Some("First"));
        assert_eq!(in_pci_ids(ids, 0x1002, 2), None);
    }
}
