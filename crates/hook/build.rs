//! Compiles the hook on its own. It runs on the node, which may have no glibc, and Cargo cannot link one program of a
//! build statically.

use std::{env, error::Error, fs::File, io, path::Path, process::Command};

use flate2::{Compression, read::GzEncoder};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/program");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["src/program/mod.rs", "--crate-name=gpudra_hook", "--edition=2024", "--target", &env::var("TARGET")?]);
    for option in
        ["target-feature=+crt-static", "relocation-model=static", "opt-level=s", "lto", "panic=abort", "strip=symbols"]
    {
        rustc.args(["-C", option]);
    }
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let program = Path::new(&env::var("OUT_DIR")?).join("hook");
    if !rustc.arg("-o").arg(&program).status()?.success() {
        return Err(
            "cannot build the hook; it needs the static C library, which Red Hat packages as glibc-static".into()
        );
    }
    io::copy(
        &mut GzEncoder::new(File::open(&program)?, Compression::best()),
        &mut File::create(program.with_extension("gz"))?,
    )?;
    Ok(())
}
