//! CDI specs: what the container runtime adds to a container for each device of a claim.
//!
//! A claim has one file. It names the claim and its grants in full, so it is also a second copy of the checkpoint.

mod example;
mod format;
mod presence;

use std::{
    collections::{BTreeMap, HashSet},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use gpudra_model::{Access, Dialect, Inventory, Mount, Problem, Reason, Vendor, lock};

pub use self::example::example_spec;
use self::format::{Device, KIND, Rendered, Variables};
pub(crate) use self::presence::Presence;
use crate::{
    claim::{Claim, ClaimRef, ClaimUid, Grant},
    disk::Disk,
    hook::Hook,
};

pub(crate) const FILE_PREFIX: &str = "gpudra.dev-claim-";
const LIMITS_SUFFIX: &str = "_LIMITS";
/// Stops NVIDIA's runtime, where it is the default, from adding every GPU because the image asks for them.
const NO_OTHER_GPUS: &str = "NVIDIA_VISIBLE_DEVICES=void";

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
    presence: Option<Arc<Presence>>,
    drivers: Mutex<BTreeMap<Vendor, Driver>>,
}

type DriverFiles = BTreeMap<Vendor, Arc<[Mount]>>;

/// A driver's files are nearly all of a spec, and the same in each, so they are rendered once.
struct Driver {
    files: Arc<[Mount]>,
    has_hook: bool,
    edits: Rendered,
}

impl CdiDir {
    pub(crate) fn new(disk: Arc<dyn Disk>, dir: PathBuf, hook: Option<Hook>) -> Self {
        Self { disk, dir, hook, presence: None, drivers: Mutex::default() }
    }

    /// Leaves out of each spec the driver's files that have gone since the last survey.
    pub(crate) fn checked_by(self, presence: Arc<Presence>) -> Self {
        Self { presence: Some(presence), ..self }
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
        let files = self.driver_files(grants, inventory)?;
        let hook = if files.is_empty() { None } else { self.hook(inventory).and_then(Result::ok) };
        let write = || {
            let bytes = self.spec(id, grants, &files, hook)?;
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

    /// For each vendor of `grants` that has any.
    fn driver_files(&self, grants: &[Usable], inventory: &Inventory) -> Result<DriverFiles, Problem> {
        let mut by_vendor = DriverFiles::new();
        for vendor in Vendor::ALL.into_iter().filter(|&vendor| grants.iter().any(|grant| grant.vendor == vendor)) {
            let files = inventory.driver_files(vendor);
            if files.is_empty() {
                continue;
            }
            match &self.presence {
                Some(presence) => by_vendor.insert(vendor, presence.of(files)?),
                None => by_vendor.insert(vendor, files),
            };
        }
        Ok(by_vendor)
    }

    fn spec(
        &self,
        id: &ClaimRef,
        grants: &[Usable],
        driver_files: &DriverFiles,
        hook: Option<&Path>,
    ) -> serde_json::Result<Vec<u8>> {
        let mut drivers = lock(&self.drivers);
        for (&vendor, files) in driver_files {
            let has_hook = hook.is_some();
            match drivers.get_mut(&vendor) {
                Some(old) if old.has_hook == has_hook && (Arc::ptr_eq(&old.files, files) || old.files == *files) => {
                    old.files = Arc::clone(files);
                }
                _ => {
                    let edits = format::driver_edits(files, hook)?;
                    drivers.insert(vendor, Driver { files: Arc::clone(files), has_hook, edits });
                }
            }
        }

        let own = grants
            .iter()
            .map(|usable| format::device_edits(variables(id, usable), &usable.access))
            .collect::<Result<Vec<_>, _>>()?;
        let of_grants = grants
            .iter()
            .zip(&own)
            .map(|(usable, edits)| Device { name: grant_name(&id.uid, usable.grant), edits: &**edits });
        // Not in the file's common edits, which would also reach a container that has only another vendor's request.
        let of_drivers = driver_files.keys().filter_map(|&vendor| {
            Some(Device { name: driver_name(&id.uid, vendor), edits: &*drivers.get(&vendor)?.edits })
        });
        // A request can get two shares of one device, and a name that stands twice voids the file.
        let mut names = HashSet::new();
        format::write(of_grants.chain(of_drivers).filter(|device| names.insert(device.name.clone())).collect())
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
    format!("{}={}/{}", variable(grant), id.path(), grant.request)
}

fn variables(id: &ClaimRef, Usable { grant, access, .. }: &Usable) -> Vec<String> {
    let limits =
        Some(&grant.limits).filter(|limits| !limits.is_empty()).and_then(|limits| serde_json::to_string(limits).ok());
    let limits = limits.map(|limits| format!("{}{LIMITS_SUFFIX}={limits}", variable(grant)));
    [marker(id, grant), NO_OTHER_GPUS.into()].into_iter().chain(limits).chain(access.env.iter().cloned()).collect()
}

fn claim_in(uid: ClaimUid, bytes: &[u8]) -> Option<Claim> {
    let devices = format::read(bytes)?;
    let (_, origin) = devices.first()?.edits.env.first()?.split_once('=')?;
    let mut origin = origin.split('/').map(str::to_owned);
    let grant = |device: &Device<Variables>| {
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
        let limits = device.edits.env.iter().find_map(|line| serde_json::from_str(line.strip_prefix(&prefix)?).ok());
        grant.limits = limits.unwrap_or_default();
        Some(grant)
    };
    let id = ClaimRef { uid, namespace: origin.next()?, name: origin.next()? };
    Some(Claim { id, grants: devices.iter().filter_map(grant).collect() })
}
