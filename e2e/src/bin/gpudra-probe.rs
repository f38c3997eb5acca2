//! Runs inside test pods, and reports what a workload would find there.
//!
//! `nodes` prints each simulated GPU's device node and whether it may be opened. `load NAME…` loads libraries by name.
#![allow(unsafe_code)]

use std::{
    env,
    error::Error,
    fs::{self, File},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::Path,
};

use rustix::io::Errno;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.split_first() {
        Some((command, [])) if command == "nodes" => nodes(Path::new("/dev")),
        Some((command, names)) if command == "load" => {
            for name in names {
                // SAFETY: these are the simulator's libraries, whose initialisers do nothing.
                unsafe { libloading::Library::new(name) }?;
            }
            Ok(())
        }
        _ => Err("usage: gpudra-probe nodes | load NAME...".into()),
    }
}

fn nodes(dir: &Path) -> Result<(), Box<dyn Error>> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let metadata = fs::symlink_metadata(&path)?;
        if metadata.is_dir() {
            nodes(&path)?;
        } else if metadata.file_type().is_char_device()
            && matches!(rustix::fs::major(metadata.rdev()), 60..=63 | 120..=127)
        {
            // No driver is behind a simulated node, so ENXIO is as far as an allowed open gets.
            let opened = File::options().read(true).write(true).open(&path);
            let allowed = opened.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::NXIO));
            println!("{} {}", path.display(), if allowed { "allowed" } else { "denied" });
        }
    }
    Ok(())
}
