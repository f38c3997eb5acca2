//! Picks the driver's libraries from among the host's, and gathers the names that the host has for each.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet, VecDeque},
    fs::{self, DirEntry},
    path::{Path, PathBuf},
};

use super::{
    names::{self, file_name},
    tree::DriverTree,
};
use crate::elf;

pub(crate) struct Library {
    /// The file itself, with no link in its path.
    pub(crate) file: PathBuf,
    /// The file's own name, for a library that has none.
    pub(crate) soname: String,
    /// Every name that leads to it on the host.
    pub(crate) names: BTreeSet<String>,
    /// The libraries that it needs by an absolute path.
    pub(crate) needed_paths: Vec<PathBuf>,
    /// Whether one of its names has the driver's version.
    has_version: bool,
}

pub(crate) struct Libraries {
    /// One for each soname.
    pub(crate) all: Vec<Library>,
    /// Every folder that was searched.
    pub(crate) folders: Vec<PathBuf>,
}

impl Libraries {
    /// Searches `folders` in their order, and then wherever the libraries in them lead.
    pub(super) fn find(tree: &DriverTree, folders: Vec<PathBuf>, version: Option<&str>) -> Self {
        let mut search = Search { tree, version, pending: folders.into(), found: Vec::new() };
        let mut folders = Vec::new();
        let mut seen = HashSet::new();
        while let Some(folder) = search.pending.pop_front() {
            if !seen.insert(folder.clone()) {
                continue;
            }
            let Some(folder) = tree.follow(folder).filter(|folder| !folders.contains(folder)) else { continue };
            for name in candidates(tree, &folder) {
                search.consider(&folder, name);
            }
            if file_name(&folder) != "vdpau" {
                search.pending.push_back(folder.join("vdpau"));
            }
            folders.push(folder);
        }
        Self { all: one_for_each_soname(tree, search.found), folders }
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Library> {
        self.all.iter().find(|library| library.names.contains(name))
    }
}

/// The CUDA toolkit's stand-ins for linking have the driver's sonames, and do nothing.
pub(super) fn is_stub(file: &Path) -> bool {
    file.parent().is_some_and(|folder| folder.ends_with("stubs"))
}

struct Search<'a> {
    tree: &'a DriverTree,
    version: Option<&'a str>,
    pending: VecDeque<PathBuf>,
    found: Vec<Library>,
}

impl Search<'_> {
    fn consider(&mut self, folder: &Path, name: String) {
        let Some(file) = self.tree.follow(folder.join(&name)) else { return };
        let version = names::driver_version(file_name(&file)).or(names::driver_version(&name));
        let has_version = version.is_some();
        if (has_version && version != self.version) || is_stub(&file) {
            return;
        }
        if let Some(known) = self.found.iter_mut().find(|known| known.file == file) {
            known.has_version |= has_version;
            known.names.insert(name);
            return;
        }
        if !names::hints_at_driver(&name) && !names::hints_at_driver(file_name(&file)) {
            return;
        }
        let Some(headers) = elf::native_library(&self.tree.host.local(&file)) else { return };
        let soname = headers.soname.unwrap_or_else(|| file_name(&file).to_owned());
        if !has_version && !names::is_of_driver(&soname) {
            return;
        }

        // The driver loads many of its libraries by name while it runs, so a folder with one of them is searched whole.
        let origin = file.parent().unwrap_or(folder);
        self.pending.push_back(origin.to_owned());
        self.pending.extend(headers.runpath.iter().filter_map(|entry| runpath_folder(self.tree, entry, origin)));
        let needed_paths: Vec<_> = headers.needed.iter().map(PathBuf::from).filter(|path| path.is_absolute()).collect();
        let needed_folders = needed_paths.iter().filter_map(|path| self.tree.follow_named(path.parent()?));
        self.pending.extend(needed_folders);

        self.found.push(Library { file, soname, names: [name].into(), needed_paths, has_version });
    }
}

fn runpath_folder(tree: &DriverTree, entry: &str, origin: &Path) -> Option<PathBuf> {
    match entry.strip_prefix("$ORIGIN").or_else(|| entry.strip_prefix("${ORIGIN}")) {
        Some(rest) => Some(origin.join(rest.trim_start_matches('/'))),
        None if entry.starts_with('/') => tree.follow_named(entry.as_ref()),
        None => None,
    }
}

/// The names in a folder that may lead to one of the driver's libraries, sorted.
fn candidates(tree: &DriverTree, folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(tree.host.local(folder)).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| candidate(&entry)).collect();
    names.sort();
    names
}

fn candidate(entry: &DirEntry) -> Option<String> {
    let name = entry.file_name().into_string().ok()?;
    if names::hints_at_driver(&name) {
        return Some(name);
    }
    if !name.contains(".so") || !entry.file_type().ok()?.is_symlink() {
        return None;
    }
    // A link such as libGLX_indirect.so.0 has no hint in its name, so its target counts too. An absolute target may be a
    // further link, whose name has no hint either.
    let text = fs::read_link(entry.path()).ok()?;
    (text.is_absolute() || names::hints_at_driver(file_name(&text))).then_some(name)
}

/// A file with the driver's version wins, and then the one that the loader meets first under that soname.
fn one_for_each_soname(tree: &DriverTree, found: Vec<Library>) -> Vec<Library> {
    let mut rivals = BTreeMap::<String, Vec<Library>>::new();
    for library in found {
        rivals.entry(library.soname.clone()).or_default().push(library);
    }
    let mut chosen = Vec::new();
    for (soname, mut libraries) in rivals {
        libraries.sort_by_key(|library| (!library.has_version, !library.names.contains(&soname)));
        let mut libraries = libraries.into_iter();
        let Some(mut best) = libraries.next() else { continue };

        // A host may have copies in place of links. A copy's names are kept if it has the driver's version, or if they are
        // short forms of the soname.
        for copy in libraries {
            best.names.extend(copy.names.into_iter().filter(|name| copy.has_version || soname.starts_with(name)));
        }
        // NVIDIA ships a libEGL.so.1 too, which hosts pass over for the vendor-neutral one.
        if names::is_of_driver(&soname) || tree.follow(best.file.with_file_name(&soname)).is_none() {
            best.names.insert(soname);
        }
        chosen.push(best);
    }
    chosen
}
