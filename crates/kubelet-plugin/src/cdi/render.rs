//! The bytes of a claim's spec.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
    sync::{Arc, Mutex},
};

use gpudra_model::{Access, Mount, Vendor, lock};

use super::{
    format::{self, Device, KIND, Rendered},
    names::{LIMITS_SUFFIX, driver_name, grant_name, marker, record_name, variable},
    recovery::record_variable,
};
use crate::claim::{Claim, ClaimRef, ClaimUid, Grant};

/// Stops NVIDIA's runtime, where it is the default, from adding every GPU because the image asks for them.
const NO_OTHER_GPUS: &str = "NVIDIA_VISIBLE_DEVICES=void";

/// A grant with what it takes to use its device today.
pub(crate) struct GrantAccess<'a> {
    pub(crate) grant: &'a Grant,
    pub(crate) vendor: Vendor,
    pub(crate) access: Access,
    pub(crate) driver_files: Arc<[Mount]>,
}

impl GrantAccess<'_> {
    /// What the kubelet passes to the runtime for this grant.
    pub(crate) fn ids(&self, uid: &ClaimUid) -> Vec<String> {
        let mut ids = vec![format!("{KIND}={}", grant_name(uid, self.grant))];
        if !self.driver_files.is_empty() {
            ids.push(format!("{KIND}={}", driver_name(uid, self.vendor)));
        }
        ids
    }
}

/// Only of the vendors that have any.
pub(super) type DriverFiles = BTreeMap<Vendor, Arc<[Mount]>>;

pub(super) fn driver_files_of(grants: &[GrantAccess]) -> DriverFiles {
    let with_files = grants.iter().filter(|grant| !grant.driver_files.is_empty());
    with_files.map(|grant| (grant.vendor, Arc::clone(&grant.driver_files))).collect()
}

/// What goes into one spec.
pub(super) struct Content<'a> {
    pub(super) id: &'a ClaimRef,
    pub(super) grants: &'a [GrantAccess<'a>],
    pub(super) driver_files: DriverFiles,
    pub(super) hook: Option<&'a Path>,
    /// The claim as the checkpoint has it, with the grants that are not usable today.
    pub(super) record: Option<&'a Claim>,
}

/// A driver's files are nearly all of a spec, and the same in each, so this keeps them rendered.
#[derive(Default)]
pub(super) struct Renderer(Mutex<BTreeMap<Vendor, RenderedDriver>>);

struct RenderedDriver {
    files: Arc<[Mount]>,
    has_hook: bool,
    edits: Arc<Rendered>,
}

impl Renderer {
    pub(super) fn render(&self, content: &Content) -> serde_json::Result<Vec<u8>> {
        let uid = &content.id.uid;
        let mut parts = Vec::new();
        for grant in content.grants {
            let edits = format::device_edits(variables(content.id, grant)?, &grant.access)?;
            parts.push((grant_name(uid, grant.grant), Arc::new(edits)));
        }
        // Not in the file's common edits, which would also reach a container that has only another vendor's request.
        for (&vendor, files) in &content.driver_files {
            parts.push((driver_name(uid, vendor), self.driver_edits(vendor, files, content.hook)?));
        }
        if let Some(claim) = content.record {
            let edits = format::device_edits(vec![record_variable(claim)?], &Access::default())?;
            parts.push((record_name(uid), Arc::new(edits)));
        }

        // A request can get two shares of one device, and a name that stands twice voids the file.
        let mut names = HashSet::new();
        let unique = parts.iter().filter(|(name, _)| names.insert(name));
        format::write(unique.map(|(name, edits)| Device { name: name.clone(), edits: &***edits }).collect())
    }

    fn driver_edits(
        &self,
        vendor: Vendor,
        files: &Arc<[Mount]>,
        hook: Option<&Path>,
    ) -> serde_json::Result<Arc<Rendered>> {
        let mut drivers = lock(&self.0);
        let has_hook = hook.is_some();
        let edits = match drivers.get(&vendor) {
            Some(old) if old.has_hook == has_hook && (Arc::ptr_eq(&old.files, files) || old.files == *files) => {
                Arc::clone(&old.edits)
            }
            _ => Arc::new(format::driver_edits(files, hook)?),
        };
        drivers.insert(vendor, RenderedDriver { files: Arc::clone(files), has_hook, edits: Arc::clone(&edits) });
        Ok(edits)
    }
}

fn variables(id: &ClaimRef, GrantAccess { grant, access, .. }: &GrantAccess) -> serde_json::Result<Vec<String>> {
    let mut variables = vec![marker(id, grant), NO_OTHER_GPUS.into()];
    if !grant.limits.is_empty() {
        variables.push(format!("{}{LIMITS_SUFFIX}={}", variable(grant), serde_json::to_string(&grant.limits)?));
    }
    variables.extend(access.env.iter().cloned());
    Ok(variables)
}
