//! The support archive. It takes only what is listed here: never a kubeconfig, the environment, or the runtime's files.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use gpudra_model::{Dialect, Inventory};
use serde_json::{Value, json};

use super::api::ApiView;
use crate::{cli::DoctorArgs, devices, policy_file};

pub(super) fn write(
    path: &Path,
    args: &DoctorArgs,
    report: &Value,
    inventory: &Inventory,
    state: &[PathBuf],
    view: Option<&ApiView>,
) -> Result<()> {
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut documents = vec![
        ("doctor.json", report.clone()),
        ("devices.json", devices::as_json(inventory)),
        ("versions.json", json!({"gpudra": env!("CARGO_PKG_VERSION"), "kernel": kernel})),
    ];
    if let Some(view) = view {
        let (cluster, status) =
            (view.cluster(), view.node().ok().and_then(|node| node.status.clone()).unwrap_or_default());
        let node = json!({"labels": cluster.labels, "annotations": cluster.annotations, "nodeInfo": status.node_info, "allocatable": status.allocatable});
        let slices: Vec<_> = view
            .slices
            .iter()
            .flatten()
            .map(|slice| &slice.spec)
            .filter(|spec| Dialect::of_driver(&spec.driver).is_some())
            .collect();
        documents.extend([("node.json", node), ("slices.json", json!(slices))]);
    }
    let mut files: Vec<_> =
        documents.into_iter().map(|(name, value)| (PathBuf::from(name), format!("{value:#}\n").into_bytes())).collect();
    // A --config that is no policy could be any file.
    let policy = args.machine.config.as_ref().filter(|path| policy_file::load(path).is_ok());
    files.extend(policy.and_then(|path| Some(("policy.yaml".into(), fs::read(path).ok()?))));
    files.extend(
        state.iter().filter_map(|path| Some((Path::new("state").join(path.file_name()?), fs::read(path).ok()?))),
    );
    files.sort();

    let archive = || {
        let mut archive = tar::Builder::new(GzEncoder::new(File::create(path)?, Compression::default()));
        for (name, bytes) in &files {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, Path::new("gpudra-bundle").join(name), &bytes[..])?;
        }
        archive.into_inner()?.finish().map(drop)
    };
    archive().with_context(|| format!("cannot write the bundle {}", path.display()))
}
