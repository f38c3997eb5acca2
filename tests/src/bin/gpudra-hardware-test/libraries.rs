//! Loads each of a spec's libraries by the name that it has in a container.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use crate::report::{Report, Status};

/// The argument by which this program runs [`load`]. Each library gets a process of its own, since one may crash.
pub(crate) const LOAD_COMMAND: &str = "--load-library";

/// Prints the files that are mapped once the library is loaded, or else why it is not.
pub(crate) fn load(name: &str) -> ExitCode {
    // SAFETY: loading runs the library's initialisers. It is the host's own driver, which we have to trust.
    match unsafe { libloading::Library::new(name) } {
        Ok(library) => {
            print!("{}", fs::read_to_string("/proc/self/maps").unwrap_or_default());
            // Some of these libraries do not survive being unloaded.
            std::mem::forget(library);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprint!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// `mounts` has the host's file for each path in the container.
pub(crate) fn check(mounts: &BTreeMap<&Path, &Path>, report: &mut Report) {
    if let Err(error) = load_each(mounts, report) {
        report.add("libraries", Status::Failed, format!("they cannot be tried: {error}"));
    }
}

fn load_each(mounts: &BTreeMap<&Path, &Path>, report: &mut Report) -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    // One name of each file is enough.
    let mut libraries = BTreeMap::new();
    for (target, file) in mounts.iter().filter(|(target, _)| target.parent() == Some("/usr/lib".as_ref())) {
        let name = target.file_name().unwrap_or_default();
        symlink(file, folder.path().join(name))?;
        libraries.insert(fs::canonicalize(file)?, name.to_string_lossy());
    }

    let mut loaded = 0;
    for name in libraries.values() {
        let output = Command::new(env::current_exe()?)
            .args([LOAD_COMMAND, name])
            .env("LD_LIBRARY_PATH", folder.path())
            .output()?;
        let error = String::from_utf8_lossy(&output.stderr);
        // The host's own loader would quietly supply a library of the driver that the spec has left out.
        let strays: BTreeSet<_> =
            mapped_files(&output.stdout).filter(|file| is_of_driver(file) && !libraries.contains_key(file)).collect();
        if !output.status.success() {
            let status = if depends_on_image(&error) { Status::Note } else { Status::Failed };
            report.add("libraries", status, format!("{name} does not load here: {error} ({})", output.status));
        } else if !strays.is_empty() {
            report.add("libraries", Status::Failed, format!("{name} needs {strays:?}, which the spec lacks"));
        } else {
            loaded += 1;
        }
    }
    let status = if loaded > 0 { Status::Ok } else { Status::Failed };
    report.add("libraries", status, format!("{loaded} of {} load by their names in a container", libraries.len()));
    Ok(())
}

fn mapped_files(maps: &[u8]) -> impl Iterator<Item = PathBuf> {
    let lines = str::from_utf8(maps).unwrap_or_default().lines();
    lines.filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])))
}

fn is_of_driver(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.contains(".so") && (name.contains("nvidia") || name.starts_with("libcuda") || name.starts_with("libnv"))
}

/// Whether what is missing is for the image or its program to bring, as X11's libraries and symbols are.
fn depends_on_image(error: &str) -> bool {
    let missing_file = error.split_once(": cannot open shared object file").map(|(file, _)| Path::new(file));
    error.contains("undefined symbol") || missing_file.is_some_and(|file| !is_of_driver(file))
}
