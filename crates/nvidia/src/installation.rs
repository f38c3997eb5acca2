//! Finds the host's NVIDIA driver as the host's own programs would.

mod driver;
mod libraries;
mod loader;
mod manifests;
pub(crate) mod names;
mod tree;

pub(crate) use self::{
    driver::{Installation, LIBCUDA, PROGRAM_FOLDERS, kernel_module_version},
    libraries::Libraries,
    manifests::Manifest,
    tree::DriverTree,
};
