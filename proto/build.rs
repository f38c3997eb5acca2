fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files =
        ["registration", "dra", "health_v1alpha1", "health_v1", "pod_resources"].map(|name| format!("{name}.proto"));
    Ok(tonic_prost_build::configure().compile_fds(protox::compile(files, ["proto"])?)?)
}
