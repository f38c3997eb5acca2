//! Link options that keep pages of the program out of memory.

use std::{env, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Each crate's code then lies together, so that the pages of what a node never runs are never loaded.
    println!("cargo::rustc-link-arg-bins=-Wl,--sort-section=name");
    if env::var("HOST") == env::var("TARGET") && glibc_minor() >= Some(36) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

fn glibc_minor() -> Option<u32> {
    let version = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
    String::from_utf8(version).ok()?.trim().strip_prefix("glibc 2.")?.parse().ok()
}
