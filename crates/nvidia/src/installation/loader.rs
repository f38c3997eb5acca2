//! Where the host's own loader looks for libraries: its cache, its configuration and its default folders.

use std::{
    collections::HashSet,
    env::consts::ARCH,
    ffi::CStr,
    path::{Component, Path, PathBuf},
};

use glob::Pattern;

use super::{names, tree::DriverTree};

/// Where glibc keeps its cache and its configuration. Talos builds it with a prefix.
const SETTINGS: [&str; 2] = ["/etc", "/usr/local/glibc/etc"];

const CACHE_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const CACHE_HEADER: usize = 48;
const CACHE_ENTRY: usize = 24;
/// Before glibc 2.32, a table in this older format comes first.
const OLD_CACHE_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_CACHE_HEADER: usize = 16;
const OLD_CACHE_ENTRY: usize = 12;

/// The folders that loaders have built in, and the one that NixOS builds into each program instead.
pub(super) fn default_folders() -> Vec<PathBuf> {
    let usr_multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
    let multiarch = format!("/lib/{ARCH}-linux-gnu");
    let folders = [
        &usr_multiarch,
        &multiarch,
        "/usr/lib64",
        "/lib64",
        "/usr/lib",
        "/lib",
        "/usr/local/glibc/usr/lib",
        "/usr/local/glibc/lib",
        "/usr/local/lib",
        "/run/opengl-driver/lib",
    ];
    folders.map(PathBuf::from).into()
}

/// In the loader's order. They may not exist, and may stand twice.
pub(super) fn folders(tree: &DriverTree) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for settings in SETTINGS.map(Path::new) {
        let cache = tree.read(tree.at(settings.join("ld.so.cache"))).unwrap_or_default();
        let of_driver = cached_paths(&cache).filter(|path| names::hints_at_driver(names::file_name(path)));
        folders.extend(of_driver.filter_map(Path::parent).map(Path::to_owned));
    }
    folders.dedup();

    // The cache may be older than the driver, so what it is made from counts too.
    let mut configuration = Configuration { tree, folders, files_read: HashSet::new() };
    for settings in SETTINGS.map(Path::new) {
        configuration.read(&settings.join("ld.so.conf"));
        configuration.include(&settings.join("ld.so.conf.d/*"));
    }
    let mut folders = configuration.folders;
    folders.extend(default_folders());

    // Debian keeps each driver series in a folder of its own, and links only the chosen one to where the loader looks.
    let series = PathBuf::from(format!("/usr/lib/{ARCH}-linux-gnu/nvidia"));
    folders.extend(tree.names(tree.at(&series)).iter().map(|name| series.join(name)));
    folders.iter().map(|folder| tree.at(folder)).collect()
}

/// The path of each library in an `ld.so.cache`. A damaged one gives as many as can be read.
fn cached_paths(file: &[u8]) -> impl Iterator<Item = &Path> {
    let number = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let mut start = 0;
    if file.starts_with(OLD_CACHE_MAGIC) {
        let old_entries = number(file, OLD_CACHE_HEADER - 4).unwrap_or(0);
        start = (OLD_CACHE_HEADER + OLD_CACHE_ENTRY * old_entries).next_multiple_of(8);
    }
    let table = file.get(start..).filter(|table| table.starts_with(CACHE_MAGIC)).unwrap_or_default();
    let count = number(table, CACHE_MAGIC.len()).unwrap_or(0);
    let entries = table.get(CACHE_HEADER..).unwrap_or_default().chunks_exact(CACHE_ENTRY).take(count);
    entries.filter_map(move |entry| {
        // An entry starts with its flags, the offset of its name, and the offset of its path.
        let path = CStr::from_bytes_until_nul(table.get(number(entry, 8)?..)?).ok()?;
        Some(Path::new(path.to_str().ok()?))
    })
}

/// `ld.so.conf`, read as ldconfig reads it. Paths here are the tree's own.
struct Configuration<'a> {
    tree: &'a DriverTree,
    folders: Vec<PathBuf>,
    /// A file may include itself.
    files_read: HashSet<PathBuf>,
}

impl Configuration<'_> {
    fn read(&mut self, path: &Path) {
        let Some(file) = self.tree.file(self.tree.at(path)) else { return };
        if !self.files_read.insert(file.clone()) {
            return;
        }
        let text = self.tree.read(file).unwrap_or_default();
        for line in String::from_utf8_lossy(&text).lines() {
            let line = line.split('#').next().unwrap_or_default().trim();
            let mut words = line.split_whitespace();
            if words.next() == Some("include") {
                for pattern in words {
                    self.include(&path.parent().unwrap_or(path).join(pattern));
                }
            } else if line.starts_with('/') {
                // A folder may be followed by the kind of its libraries, as in `/opt/lib=libc6`.
                self.folders.push(line.split('=').next().unwrap_or(line).trim_end().into());
            }
        }
    }

    /// The pattern is expanded here because the kernel would follow absolute links out of the tree.
    fn include(&mut self, pattern: &Path) {
        let mut paths = vec![PathBuf::from("/")];
        for part in pattern.components().filter(|part| *part != Component::RootDir) {
            let part = part.as_os_str().to_string_lossy();
            paths = paths.iter().flat_map(|folder| self.matches_in(folder, &part)).collect();
        }
        for path in paths {
            self.read(&path);
        }
    }

    fn matches_in(&self, folder: &Path, part: &str) -> Vec<PathBuf> {
        if !part.contains(['*', '?', '[']) {
            return vec![folder.join(part)];
        }
        let Ok(pattern) = Pattern::new(part) else { return Vec::new() };
        let names = self.tree.names(self.tree.at(folder));
        names.iter().filter(|name| pattern.matches(name)).map(|name| folder.join(name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_machines_cache_names_its_c_library_and_no_damage_to_it_panics() {
        let file = std::fs::read("/etc/ld.so.cache").unwrap();
        assert!(cached_paths(&file).any(|path| path.ends_with("libc.so.6") && path.exists()));

        let whole = cached_paths(&file).count();
        for index in 0..CACHE_HEADER + 2 * CACHE_ENTRY {
            assert_eq!(cached_paths(&file[..index]).count(), 0);
            let mut damaged = file.clone();
            damaged[index] = 0xff;
            assert!(index < CACHE_HEADER || cached_paths(&damaged).count() >= whole - 1);
        }
    }
}
