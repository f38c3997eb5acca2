//! CDI specs: what the container runtime adds to a container for each device of a claim.
//!
//! A claim has one file. It names the claim and its grants in full, so it is also a second copy of the checkpoint.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use gpudra_model::{Access, DeviceNode, Dialect, Inventory, Mount, Problem, Reason, Vendor};
use serde::{Deserialize, Serialize};

use crate::{
    claim::{Claim, ClaimRef, ClaimUid, Grant},
    disk::Disk,
    hook::Hook,
};

/// The newest version that every usable runtime reads.
const CDI_VERSION: &str = "0.5.0";
const KIND: &str = "gpudra.dev/claim";
pub(crate) const FILE_PREFIX: &str = "gpudra.dev-claim-";
const LIMITS_SUFFIX: &str = "_LIMITS";
/// The runtime makes the container's own copy of each node, so a user needs none of the host's groups.
const NODE_MODE: u32 = 0o666;
const READ_ONLY: &[&str] = &["ro", "nosuid", "nodev", "bind", "rprivate"];
const WRITABLE: &[&str] = &["rw", "nosuid", "nodev", "noexec", "bind", "rprivate"];
/// Stops NVIDIA's runtime, where it is the default, from adding every GPU because the image asks for them.
const NO_OTHER_GPUS: &str = "NVIDIA_VISIBLE_DEVICES=void";

/// It runs outside the container, in the runtime's own namespaces and before the container's root is read-only.
const HOOK_STAGE: &str = "createRuntime";
const HOOK_SECONDS: u32 = 30;
/// Libraries are mounted elsewhere too, and the cache lists them here.
const CACHED_LIBRARIES: &str = "/usr/lib";

/// A grant with what it takes to use its device today.
pub(crate) struct Usable<'a> {
    pub(crate) grant: &'a Grant,
    pub(crate) vendor: Vendor,
    pub(crate) access: Access,
}

impl Usable<'_> {
    /// What the kubelet passes to the runtime for this grant.
    pub(crate) fn ids(&self, uid: &ClaimUid, inventory: &Inventory) -> Vec<String> {
        let driver = (!inventory.driver_files(self.vendor).is_empty()).then(|| driver_name(uid, self.vendor));
        [grant_name(uid, self.grant)].into_iter().chain(driver).map(|name| format!("{KIND}={name}")).collect()
    }
}

pub(crate) struct CdiDir {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    hook: Option<Hook>,
}

impl CdiDir {
    pub(crate) fn new(disk: Arc<dyn Disk>, dir: PathBuf, hook: Option<Hook>) -> Self {
        Self { disk, dir, hook }
    }

    /// `None` on a node that has no libraries for it to list.
    pub(crate) fn hook(&self, inventory: &Inventory) -> Option<Result<&Path, Problem>> {
        let is_needed = Vendor::ALL.into_iter().any(|vendor| !inventory.driver_files(vendor).is_empty());
        self.hook.as_ref().filter(|_| is_needed).map(Hook::installed)
    }

    /// Makes the claim's file say exactly this. It is not synced: the checkpoint can make it again.
    pub(crate) fn put(&self, id: &ClaimRef, grants: &[Usable], inventory: &Inventory) -> Result<(), Problem> {
        if grants.is_empty() {
            return self.remove(&id.uid);
        }
        let path = self.path(&id.uid);
        let write = || {
            let bytes = serde_json::to_vec(&spec(id, grants, inventory, self.hook(inventory).and_then(Result::ok)))?;
            if self.disk.read(&path)?.as_ref() == Some(&bytes) {
                return Ok(());
            }
            // Runtimes notice a rename within their folder, and ignore this extension.
            let partial = path.with_extension("tmp");
            let written = self.disk.write(&partial, &bytes).and_then(|()| self.disk.rename(&partial, &path));
            written.inspect_err(|_| drop(self.disk.remove(&partial)))
        };
        write().map_err(|error| unwritable(&path, &error))
    }

    pub(crate) fn has(&self, uid: &ClaimUid) -> bool {
        matches!(self.disk.stamp(&self.path(uid)), Ok(Some(_)))
    }

    pub(crate) fn remove(&self, uid: &ClaimUid) -> Result<(), Problem> {
        let path = self.path(uid);
        self.disk.remove(&path).map_err(|error| unwritable(&path, &error))
    }

    /// The claims that have a file here, other than the `known` ones. Clears away what a crash left half written.
    pub(crate) fn other_claims(&self, known: impl Fn(&ClaimUid) -> bool) -> Vec<Claim> {
        let claim = |path: PathBuf| {
            let uid = ClaimUid::try_from(path.file_stem()?.to_str()?.strip_prefix(FILE_PREFIX)?.to_owned()).ok()?;
            if path.extension()? == "tmp" {
                let _ = self.disk.remove(&path);
            }
            if path != self.path(&uid) || known(&uid) {
                return None;
            }
            claim_in(uid, &self.disk.read(&path).ok()??)
        };
        self.disk.list(&self.dir).unwrap_or_default().into_iter().filter_map(claim).collect()
    }

    fn path(&self, uid: &ClaimUid) -> PathBuf {
        self.dir.join(format!("{FILE_PREFIX}{uid}.json"))
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Problem {
    Problem::new(Reason::CdiSpecsUnwritable, format!("cannot write {}: {error}", path.display()))
}

/// No part can hold an underscore, so the name can be taken apart again.
fn grant_name(uid: &ClaimUid, grant: &Grant) -> String {
    let marks =
        grant.admin.then(|| "admin".into()).into_iter().chain(grant.dialect.vendor().map(|vendor| vendor.to_string()));
    [uid.to_string(), grant.request.clone(), grant.device.clone()]
        .into_iter()
        .chain(marks)
        .collect::<Vec<_>>()
        .join("_")
}

fn driver_name(uid: &ClaimUid, vendor: Vendor) -> String {
    format!("{uid}_{vendor}")
}

/// One for each device: the runtime keeps only the last value of a name that two claims set.
fn variable(grant: &Grant) -> String {
    format!("GPUDRA_{}", grant.device.to_uppercase().replace('-', "_"))
}

/// What every process that was given this grant starts with in its environment.
pub(crate) fn marker(id: &ClaimRef, grant: &Grant) -> String {
    format!("{}={}/{}/{}", variable(grant), id.namespace, id.name, grant.request)
}

fn spec(id: &ClaimRef, grants: &[Usable], inventory: &Inventory, hook: Option<&Path>) -> Spec {
    let for_grant = |Usable { grant, access, .. }: &Usable| {
        let limits = Some(&grant.limits)
            .filter(|limits| !limits.is_empty())
            .and_then(|limits| serde_json::to_string(limits).ok());
        let mut env = vec![marker(id, grant), NO_OTHER_GPUS.into()];
        env.extend(limits.map(|limits| format!("{}{LIMITS_SUFFIX}={limits}", variable(grant))));
        env.extend(access.env.iter().cloned());
        let mounts = access.shared_dirs.iter().map(|mount| Bind::new(mount, WRITABLE)).collect();
        let edits =
            Edits { env, device_nodes: access.nodes.iter().map(Node::from).collect(), mounts, hooks: Vec::new() };
        SpecDevice { name: grant_name(&id.uid, grant), container_edits: edits }
    };
    // Not in the file's common edits, which would also reach a container that has only another vendor's request.
    let for_driver = |vendor: Vendor| {
        let files = inventory.driver_files(vendor);
        (!files.is_empty() && grants.iter().any(|grant| grant.vendor == vendor)).then(|| {
            let mounts = files.iter().map(|mount| Bind::new(mount, READ_ONLY)).collect();
            let hooks = hook.iter().map(|path| HookCall::new(path, files)).collect();
            SpecDevice {
                name: driver_name(&id.uid, vendor),
                container_edits: Edits { mounts, hooks, ..Edits::default() },
            }
        })
    };
    let mut devices: Vec<_> =
        grants.iter().map(for_grant).chain(Vendor::ALL.into_iter().filter_map(for_driver)).collect();
    // A request can get two shares of one device, and a name that stands twice voids the file.
    let mut names = HashSet::new();
    devices.retain(|device| names.insert(device.name.clone()));
    Spec { cdi_version: CDI_VERSION.into(), kind: KIND.into(), devices }
}

fn claim_in(uid: ClaimUid, bytes: &[u8]) -> Option<Claim> {
    let spec: Spec = serde_json::from_slice(bytes).ok()?;
    let (_, origin) = spec.devices.first()?.container_edits.env.first()?.split_once('=')?;
    let mut origin = origin.split('/').map(str::to_owned);
    let grant = |device: &SpecDevice| {
        let mut parts = device.name.split('_').skip(1).map(str::to_owned);
        let (request, name, marks) = (parts.next()?, parts.next()?, parts.collect::<Vec<_>>());
        let dialect = Dialect::from(marks.last().and_then(|mark| mark.parse().ok()));
        let mut grant = Grant {
            request,
            device: name,
            admin: marks.iter().any(|mark| mark == "admin"),
            dialect,
            ..Grant::default()
        };
        let prefix = format!("{}{LIMITS_SUFFIX}=", variable(&grant));
        let limits =
            device.container_edits.env.iter().find_map(|line| serde_json::from_str(line.strip_prefix(&prefix)?).ok());
        grant.limits = limits.unwrap_or_default();
        Some(grant)
    };
    let id = ClaimRef { uid, namespace: origin.next()?, name: origin.next()? };
    Some(Claim { id, grants: spec.devices.iter().filter_map(grant).collect() })
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    cdi_version: String,
    kind: String,
    devices: Vec<SpecDevice>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpecDevice {
    name: String,
    container_edits: Edits,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edits {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    env: Vec<String>,
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    device_nodes: Vec<Node>,
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    mounts: Vec<Bind>,
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    hooks: Vec<HookCall>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct HookCall {
    hook_name: &'static str,
    path: PathBuf,
    args: Vec<PathBuf>,
    env: [&'static str; 1],
    timeout: u32,
}

impl HookCall {
    fn new(path: &Path, files: &[Mount]) -> Self {
        let libraries = files
            .iter()
            .map(|file| &file.container_path)
            .filter(|path| path.parent() == Some(CACHED_LIBRARIES.as_ref()));
        let args = ["gpudra-hook".into()].into_iter().chain(libraries.cloned()).collect();
        // A hook that is given no variable inherits them all.
        Self { hook_name: HOOK_STAGE, path: path.into(), args, env: ["LANG=C"], timeout: HOOK_SECONDS }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    path: PathBuf,
    host_path: PathBuf,
    r#type: &'static str,
    major: u32,
    minor: u32,
    file_mode: u32,
    permissions: &'static str,
}

impl From<&DeviceNode> for Node {
    fn from(node: &DeviceNode) -> Self {
        let DeviceNode { container_path: path, host_path, major, minor } = node.clone();
        Self { path, host_path, r#type: "c", major, minor, file_mode: NODE_MODE, permissions: "rw" }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Bind {
    host_path: PathBuf,
    container_path: PathBuf,
    options: &'static [&'static str],
}

impl Bind {
    fn new(mount: &Mount, options: &'static [&'static str]) -> Self {
        let Mount { host_path, container_path } = mount.clone();
        Self { host_path, container_path, options }
    }
}
