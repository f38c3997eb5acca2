//! What the name of a library says about it.

use std::path::Path;

/// The driver's libraries that do not have NVIDIA's name in theirs.
const UNBRANDED: [&str; 4] = ["libcuda", "libcudadebugger", "libnvcuvid", "libnvoptix"];
/// The container toolkit's libraries have it, and are no part of the driver.
const TOOLKIT: &str = "libnvidia-container";

/// Empty for a path that has none, or one that is not UTF-8.
pub(crate) fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// `libcuda` for `libcuda.so.1`.
pub(crate) fn stem(name: &str) -> &str {
    name.split_once(".so").map_or(name, |(stem, _)| stem)
}

/// Whether a library with this soname comes with NVIDIA's driver.
pub(super) fn is_of_driver(soname: &str) -> bool {
    let stem = stem(soname);
    let is_branded = stem.starts_with("libnvidia-") || stem.ends_with("_nvidia");
    UNBRANDED.contains(&stem) || (is_branded && !stem.starts_with(TOOLKIT))
}

/// The driver's version in a file's name: `545.23.08`, but not the `1.1.13` of a library with versions of its own.
pub(super) fn driver_version(name: &str) -> Option<&str> {
    let (_, version) = name.split_once(".so.")?;
    let (series, _) = version.split_once('.')?;
    series.parse::<u32>().is_ok_and(|series| series >= 100).then_some(version)
}

/// Whether a file of this name is worth opening. A host has thousands of libraries, and each rescan meets them all.
pub(super) fn hints_at_driver(name: &str) -> bool {
    name.contains(".so") && (is_of_driver(name) || driver_version(name).is_some())
}
