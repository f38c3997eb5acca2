//! Whether the container runtime will read gpudra's CDI specs.

use std::path::{Path, PathBuf};

use gpudra_host::{Host, sysfs};
use gpudra_model::{Reason, Version};
use k8s_openapi::api::core::v1::Node;
use toml::{Table, Value};

use super::{finding::Finding, processes::CommandLine};

const CHECK: &str = "runtime";
/// Those of Talos, k3s, RKE2 and k0s, then the stock one. The first that exists counts.
const CONTAINERD_CONFIGS: [&str; 5] = [
    "/etc/cri/conf.d/cri.toml",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/etc/k0s/containerd.toml",
    "/etc/containerd/config.toml",
];
/// Both count.
const CRIO_CONFIGS: [&str; 2] = ["/etc/crio/crio.conf", "/etc/crio/crio.conf.d"];
const DEFAULT_DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];
const OLDEST_WITH_CDI: Version = Version::new(1, 7, 2);

/// A runtime's configuration.
struct Config {
    /// The files that it was read from, for a person.
    source: String,
    /// Each overrides those before it.
    tables: Vec<Table>,
}

pub(super) fn cdi(host: &Host, cdi_dir: &Path, node: Option<&Node>) -> Finding {
    let info = node.and_then(|node| node.status.as_ref()?.node_info.as_ref());
    let runtime = info.and_then(|info| info.container_runtime_version.split_once("://"));
    let version = runtime.and_then(|(_, version)| Version::from_vendor(version));
    if let Some((name, text)) = runtime
        && version.is_some_and(|version| version < OLDEST_WITH_CDI)
    {
        return Finding::failed(CHECK, Reason::CdiDisabled, format!("{name} {text} has no CDI"));
    }

    let is_crio = runtime.map(|(name, _)| name == "cri-o");
    let config = match Config::find(host, is_crio) {
        Ok(config) => config,
        Err(why) => return Finding::skipped(CHECK, why),
    };
    let source = &config.source;
    let is_on = config.is_cdi_on(is_crio, version);
    if is_on == Some(false) {
        return Finding::failed(CHECK, Reason::CdiDisabled, format!("{source} does not turn enable_cdi on"));
    }

    let dirs = config.spec_dirs();
    let ours = cdi_dir.display();
    if dirs.iter().all(|dir| without_var_run(dir.as_ref()) != without_var_run(cdi_dir)) {
        let cause =
            format!("by {source}, the runtime reads CDI specs from {}, and not from {ours}", dirs.join(" and "));
        return Finding::failed(CHECK, Reason::CdiDirNotRead, cause);
    }
    if is_on.is_none() {
        let why = format!("{source} does not set enable_cdi, and without the Node its default is unknown");
        return Finding::skipped(CHECK, why);
    }
    Finding::ok(CHECK, format!("by {source}, CDI is on and {ours} is read"))
}

impl Config {
    /// `is_crio` is `None` without the Node. The error says in a sentence why the check is skipped.
    fn find(host: &Host, is_crio: Option<bool>) -> Result<Self, String> {
        if let Some(path) = CommandLine::of(host, "containerd").and_then(|containerd| containerd.flag("--config")) {
            return Self::read(&host.node(), &[&path]);
        }
        let exists = |path: &&str| host.resolve(path).is_some();
        if is_crio != Some(true)
            && let Some(path) = CONTAINERD_CONFIGS.into_iter().find(exists)
        {
            return Self::read(host, &[path]);
        }
        let of_crio: Vec<_> = CRIO_CONFIGS.into_iter().filter(exists).collect();
        if is_crio != Some(false) && !of_crio.is_empty() {
            return Self::read(host, &of_crio);
        }
        Err("no configuration of containerd or CRI-O is to be seen from here".into())
    }

    /// Each path is a folder of files, or a file that may import others.
    fn read(tree: &Host, paths: &[&str]) -> Result<Self, String> {
        let mut tables = Vec::new();
        for path in paths.iter().map(Path::new) {
            let further_files = if tree.resolve(path).is_some_and(|path| tree.local(path).is_dir()) {
                files_matching(tree, &path.join("*"))
            } else {
                let table = read_toml(tree, path)?;
                let imported = imports(tree, path, &table);
                tables.push(table);
                imported
            };
            for file in further_files {
                tables.push(read_toml(tree, &file)?);
            }
        }
        Ok(Self { source: paths.join(" and "), tables })
    }

    fn setting(&self, key: &str) -> Option<&Value> {
        self.tables.iter().rev().find_map(|table| find(table, key))
    }

    /// `None` if it depends on a version that is not known.
    fn is_cdi_on(&self, is_crio: Option<bool>, version: Option<Version>) -> Option<bool> {
        if let Some(stated) = self.setting("enable_cdi").and_then(Value::as_bool) {
            return Some(stated);
        }
        if is_crio.unwrap_or(self.source.contains("crio")) {
            return Some(true);
        }
        if let Some(version) = version {
            return Some(version.major >= 2);
        }
        // Only containerd 2 reads format 3.
        let format = self.tables.first()?.get("version")?.as_integer()?;
        (format >= 3).then_some(true)
    }

    fn spec_dirs(&self) -> Vec<&str> {
        match self.setting("cdi_spec_dirs").and_then(Value::as_array) {
            Some(dirs) => dirs.iter().filter_map(Value::as_str).collect(),
            None => DEFAULT_DIRS.into(),
        }
    }
}

/// `/var/run` is a link to `/run`.
fn without_var_run(dir: &Path) -> PathBuf {
    match dir.strip_prefix("/var/run") {
        Ok(rest) => Path::new("/run").join(rest),
        Err(_) => dir.to_owned(),
    }
}

fn read_toml(tree: &Host, path: &Path) -> Result<Table, String> {
    let text = tree.read(path).ok_or_else(|| format!("{} cannot be read", path.display()))?;
    // Only the message is shown, since the line that the error would quote may hold a password.
    text.parse().map_err(|error: toml::de::Error| format!("{} is not TOML: {}", path.display(), error.message()))
}

fn imports(tree: &Host, file: &Path, table: &Table) -> Vec<PathBuf> {
    let patterns = table.get("imports").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    patterns.flat_map(|pattern| files_matching(tree, &file.with_file_name("").join(pattern))).collect()
}

/// The last part of `pattern` may have one `*`.
fn files_matching(tree: &Host, pattern: &Path) -> Vec<PathBuf> {
    let dir = pattern.with_file_name("");
    let wanted = pattern.file_name().unwrap_or_default().to_string_lossy();
    let matches = |name: &String| match wanted.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => *name == wanted,
    };
    let names = tree.resolve(&dir).map(|dir| sysfs::names(tree.local(dir))).unwrap_or_default();
    names.into_iter().filter(matches).map(|name| dir.join(name)).collect()
}

/// The section that holds a key differs between runtimes and their versions.
fn find<'a>(table: &'a Table, key: &str) -> Option<&'a Value> {
    table.get(key).or_else(|| table.values().find_map(|value| find(value.as_table()?, key)))
}
