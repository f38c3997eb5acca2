use std::{env, fs, path::Path};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files =
        ["registration", "dra", "health_v1alpha1", "health_v1", "pod_resources"].map(|name| format!("{name}.proto"));
    tonic_prost_build::configure().compile_fds(protox::compile(files, ["proto"])?)?;

    // This is a second view of the service in pod_resources.proto, whose released structs can take no further field.
    let folder = Path::new(&env::var("OUT_DIR")?).join("plugin_devices");
    fs::create_dir_all(&folder)?;
    let client = tonic_prost_build::configure().build_server(false).out_dir(folder);
    Ok(client.compile_fds(protox::compile(["plugin_devices.proto"], ["proto"])?)?)
}
