//! CUDA's forward compatibility: an image may bring a newer libcuda, which runs on some older kernel drivers.
//!
//! The choice is the one that NVIDIA's container toolkit makes as of version 1.19.1.

use std::{fs, path::Path};

use serde_json::Value;

use super::{elf::Elf, error::Error, rootfs::Rootfs};

pub(super) const FOLDER: &str = "/usr/local/cuda/compat";
/// NVIDIA's package has about a dozen files.
const MAX_FILES: usize = 256;
const LIBCUDA: &str = "libcuda.so.";
/// The names by which programs load libcuda.
const LIBCUDA_NAMES: [&str; 2] = ["libcuda.so.1", "libcuda.so"];
/// Its text is JSON, in which `driver` lists the branches of the kernel driver that the library runs on.
const NOTE_SECTION: &str = ".note.cuda.fwd_compatibility";
const NOTE_OWNER: &str = "NVIDIA Corporation";
/// Words in the names of the GPUs on which a newer libcuda refuses to start, with error 804.
const CONSUMER_BRANDS: [&str; 2] = ["GeForce", "TITAN"];

/// A library for the cache.
pub(super) struct Library {
    /// The name by which it is loaded.
    pub(super) name: String,
    pub(super) path: String,
}

/// A driver's version, such as 535.261.03. Its first number is the branch.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version([u32; 3]);

impl Version {
    /// From a file name such as `libcuda.so.535.261.03`.
    pub(super) fn of_libcuda(name: &str) -> Option<Self> {
        let numbers = name.strip_prefix(LIBCUDA)?.split('.').map(|number| number.parse().ok());
        match numbers.collect::<Option<Vec<u32>>>()?[..] {
            [branch, minor] => Some(Self([branch, minor, 0])),
            [branch, minor, patch] => Some(Self([branch, minor, patch])),
            _ => None,
        }
    }

    fn branch(&self) -> u32 {
        self.0[0]
    }
}

/// The image's libraries that are to come before the host's. There are none unless its libcuda suits the host's driver.
pub(super) fn libraries(rootfs: &Rootfs, host: &Version) -> Result<Vec<Library>, Error> {
    let entries = match rootfs.list(FOLDER, MAX_FILES) {
        Err(error) if error.is_not_found() => return Ok(Vec::new()),
        entries => entries?,
    };
    let path_of = |name: &str| format!("{FOLDER}/{name}");

    let files = entries.iter().filter(|entry| entry.kind.is_file());
    let mut candidates = files.filter_map(|file| Some((path_of(&file.name), Version::of_libcuda(&file.name)?)));
    let Some((libcuda, version)) = candidates.next() else { return Ok(Vec::new()) };
    if candidates.next().is_some() {
        return Err(Error::SeveralLibcudas);
    }
    let note = Elf::native(rootfs.open(&libcuda)?)?.note(NOTE_SECTION, NOTE_OWNER);
    let branches = note.as_deref().and_then(branches_in_note);
    if !suits(&version, branches.as_deref(), host) {
        return Ok(Vec::new());
    }

    // Both names lead to the new libcuda even where the image lacks a link, or a process could load two versions.
    let mut libraries = Vec::from(LIBCUDA_NAMES.map(|name| Library { name: name.to_owned(), path: libcuda.clone() }));
    for name in entries.into_iter().map(|entry| entry.name) {
        let path = path_of(&name);
        let is_other_library =
            name.starts_with("lib") && name.contains(".so") && !LIBCUDA_NAMES.contains(&name.as_str());
        if is_other_library && rootfs.open(&path).and_then(Elf::native).is_ok() {
            libraries.push(Library { name, path });
        }
    }
    Ok(libraries)
}

/// The list is read whole or not at all. Its key may be in upper or lower case.
fn branches_in_note(note: &str) -> Option<Vec<u32>> {
    let note: Value = serde_json::from_str(&note.to_lowercase()).ok()?;
    let branches = note["driver"].as_array()?;
    branches.iter().map(|branch| u32::try_from(branch.as_u64()?).ok()).collect()
}

fn suits(image: &Version, branches: Option<&[u32]>, host: &Version) -> bool {
    match branches {
        Some(branches) => branches.contains(&host.branch()) && image > host,
        None => image.branch() > host.branch(),
    }
}

/// Whether a container with these `devices` has a consumer GPU, on which a newer libcuda refuses to start.
/// `gpus` is the kernel driver's folder, with an entry for each GPU.
pub(super) fn has_consumer_gpu(gpus: &Path, devices: &[String]) -> bool {
    // A GPU that cannot be read is not known to be a consumer's.
    let Ok(entries) = fs::read_dir(gpus) else { return false };
    entries.flatten().any(|gpu| {
        let information = fs::read_to_string(gpu.path().join("information")).unwrap_or_default();
        let field = |key| information.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default().trim();
        let is_in_container = devices.contains(&format!("/dev/nvidia{}", field("Device Minor:")));
        is_in_container && CONSUMER_BRANDS.iter().any(|brand| field("Model:").contains(brand))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_note_decides_where_there_is_one_and_the_branch_elsewhere() {
        let version = |text: &str| Version::of_libcuda(&format!("libcuda.so.{text}")).unwrap();
        let listed = Some(&[535, 570, 595][..]);
        for (branches, host, expected) in [
            (listed, "535.261.03", true),
            (listed, "550.163.01", false),
            (listed, "595.08", true),
            (listed, "595.45.04", false),
            (listed, "595.100.01", false),
            (Some(&[]), "535.261.03", false),
            (None, "550.163.01", true),
            (None, "595.08", false),
            (None, "1000.1", false),
        ] {
            assert_eq!(suits(&version("595.45.04"), branches, &version(host)), expected, "{branches:?} on {host}");
        }
    }

    #[test]
    fn a_list_of_branches_is_read_whole_or_not_at_all() {
        assert_eq!(branches_in_note(r#"{"device":[1],"Driver" : [ 535, 570 ]}"#), Some(vec![535, 570]));
        assert_eq!(branches_in_note(r#"{"driver":[ ]}"#), Some(vec![]));
        for damaged in [r#"{"driver":[535,"#, r#"{"driver":[535,-1]}"#, r#"{"driver":535}"#, r#"{"device":[1]}"#] {
            assert_eq!(branches_in_note(damaged), None, "{damaged}");
        }
    }

    #[test]
    fn only_a_full_name_gives_a_version() {
        for name in ["libcuda.so", "libcuda.so.1", "libcuda.so.1.1.debug", "libcudadebugger.so.595.45.04"] {
            assert_eq!(Version::of_libcuda(name), None, "{name}");
        }
    }
}
