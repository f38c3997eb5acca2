//! What the runtime says about the container that it is making.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::error::Error;

pub(super) struct Container {
    /// The path of its root file system on the node.
    pub(super) root: PathBuf,
    /// The paths of its device nodes, as it will see them.
    pub(super) devices: Vec<String>,
}

impl Container {
    /// `state` is what the runtime writes to a hook's input.
    pub(super) fn read(state: &str) -> Result<Self, Error> {
        let state: Value = serde_json::from_str(state)?;
        let bundle = Path::new(state["bundle"].as_str().ok_or(Error::NotNamed("bundle"))?);
        let path = bundle.join("config.json");
        let config = fs::read(&path).map_err(|source| Error::UnreadableConfig { path, source })?;
        Self::from_config(bundle, &config)
    }

    fn from_config(bundle: &Path, config: &[u8]) -> Result<Self, Error> {
        let config: Value = serde_json::from_slice(config)?;
        let root = config["root"]["path"].as_str().ok_or(Error::NotNamed("root file system"))?;
        let mut devices = Vec::new();
        for device in config["linux"]["devices"].as_array().into_iter().flatten() {
            if let Some(path) = device["path"].as_str() {
                devices.push(path.to_owned());
            }
        }
        Ok(Self { root: bundle.join(root), devices })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &[u8] = br#"{
        "process": {"env": ["A=\"}},\"root\":{\"path\":\"/\"}\\"], "args": ["/dev/nvidia0"]},
        "annotations": {"root": {"path": "/"}}, "path": "/",
        "linux": {"devices": [{"path": "/dev/nvidia1"}]},
        "root": {"readonly": true, "path": "a\u0026b\/c"}
    }"#;

    #[test]
    fn a_pods_own_strings_are_neither_its_root_nor_its_devices() {
        let container = Container::from_config("/bundle".as_ref(), CONFIG).unwrap();
        assert_eq!(container.root, Path::new("/bundle/a&b/c"));
        assert_eq!(container.devices, ["/dev/nvidia1"]);
    }

    #[test]
    fn a_config_that_is_cut_short_or_has_no_root_is_refused() {
        let read = |config| Container::from_config("/bundle".as_ref(), config);
        assert!(matches!(read(&CONFIG[..CONFIG.len() - 1]), Err(Error::InvalidJson(_))));
        assert!(matches!(read(b"[]"), Err(Error::NotNamed(_))));
    }
}
