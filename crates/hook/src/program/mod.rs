//! Adds libraries to a container's `ld.so.cache`, as an OCI `createRuntime` hook. The arguments are their paths.
//!
//! It runs as the node's root on files that an image's author chose. So it executes nothing, reads no variable, and
//! reaches files only through [`rootfs::Rootfs`]. It has no dependencies, because `build.rs` compiles it without Cargo.
#![forbid(unsafe_code)]

mod json;
mod ld_cache;
mod rootfs;

use std::{env, fs, io, path::Path};

use self::{ld_cache::Cache, rootfs::Rootfs};

const CACHE: &str = "/etc/ld.so.cache";
/// A large desktop's is 200 KiB.
const MAX_CACHE: u64 = 4 << 20;

/// A failing hook would stop the container, and the libraries load without it.
fn main() {
    let libraries: Vec<_> = env::args_os().skip(1).map(|path| path.into_encoded_bytes()).collect();
    if let Err(error) = run(&libraries) {
        eprintln!("gpudra leaves the container's {CACHE} as it is: {error}");
    }
}

fn run(libraries: &[Vec<u8>]) -> io::Result<()> {
    let lacks = |what| io::Error::other(format!("the runtime names no {what}"));
    let bundle = json::string_at(&io::read_to_string(io::stdin())?, &["bundle"]).ok_or_else(|| lacks("bundle"))?;
    let config = fs::read_to_string(Path::new(&bundle).join("config.json"))?;
    let root = json::string_at(&config, &["root", "path"]).ok_or_else(|| lacks("root file system"))?;
    let rootfs = Rootfs::at(&Path::new(&bundle).join(root))?;

    let old = match rootfs.read(CACHE, MAX_CACHE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        bytes => Some(bytes?),
    };
    let cache = old.as_deref().map_or(Some(Cache::default()), Cache::parse);
    let cache = cache.ok_or_else(|| io::Error::other("it is damaged"))?;
    rootfs.replace(CACHE, &cache.with(libraries).to_bytes())
}
