//! Adds libraries to a container's `ld.so.cache`, as an OCI `createRuntime` hook. The arguments are their paths.
//! One of them has libcuda's full name, which tells whether the image's own, newer libcuda is to come first.
//!
//! It runs as the node's root on files that an image's author chose. So it executes nothing, reads no variable, and
//! reaches those files only through [`rootfs::Rootfs`]. It has no dependencies, because `build.rs` compiles it without Cargo.
#![forbid(unsafe_code)]

mod cuda_compat;
mod elf;
mod json;
mod ld_cache;
mod rootfs;

use std::{env, fs, io, path::Path};

use self::{
    cuda_compat::{Library, Version},
    ld_cache::Cache,
    rootfs::Rootfs,
};

const CACHE: &str = "/etc/ld.so.cache";
/// A large desktop's is 200 KiB.
const MAX_CACHE: u64 = 4 << 20;
/// Keeps the image's libcuda first if the container runs `ldconfig`, as each package installation does.
const COMPAT_SETTING: &str = "/etc/ld.so.conf.d/00-gpudra-cuda-compat.conf";
const NODES_GPUS: &str = "/proc/driver/nvidia/gpus";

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

    let compat = compat_libraries(&rootfs, libraries, &config);
    let cache = cache.with(libraries.iter().map(|path| (file_name(path), path.as_slice())));
    let cache = cache.with(compat.iter().map(|(name, path)| (name.as_bytes(), path.as_bytes())));
    rootfs.replace(CACHE, &cache.to_bytes())?;

    if !compat.is_empty()
        && let Err(error) = rootfs.replace(COMPAT_SETTING, format!("{}\n", cuda_compat::FOLDER).as_bytes())
        && error.kind() != io::ErrorKind::NotFound
    {
        eprintln!("gpudra cannot write the container's {COMPAT_SETTING}: {error}");
    }
    Ok(())
}

/// Trouble with these leaves the container with the host's libraries.
fn compat_libraries(rootfs: &Rootfs, host_libraries: &[Vec<u8>], config: &str) -> Vec<Library> {
    let mut names = host_libraries.iter().filter_map(|path| str::from_utf8(file_name(path)).ok());
    let Some(host) = names.find_map(Version::of_libcuda) else { return Vec::new() };
    match cuda_compat::libraries(rootfs, &host) {
        // The kernel driver is asked last, because most containers need no answer from it.
        Ok(found) if found.is_empty() || cuda_compat::has_consumer_gpu(NODES_GPUS.as_ref(), config) => Vec::new(),
        Ok(found) => found,
        Err(error) => {
            eprintln!("gpudra does not use the container's {}: {error}", cuda_compat::FOLDER);
            Vec::new()
        }
    }
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}
