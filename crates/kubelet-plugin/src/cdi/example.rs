//! A spec for people to read and to check, written by the same code as a claim's.

use std::{io, path::PathBuf, sync::Arc};

use gpudra_model::{Access, Device, Inventory};
use serde_json::Value;

use super::{CdiDir, Usable};
use crate::{
    claim::{ClaimRef, ClaimUid, Grant},
    disk::RealDisk,
};

const NAME: &str = "example";

/// The spec that a claim for all these devices would get, but for the hook. No file is written.
pub fn example_spec(devices: Vec<(&Device, Access)>, inventory: &Inventory) -> io::Result<Value> {
    let uid = ClaimUid::try_from(NAME.to_owned()).map_err(io::Error::other)?;
    let id = ClaimRef { uid, namespace: "default".into(), name: NAME.into() };
    let grant = |device: &Device| Grant { request: "gpu".into(), device: device.name.clone(), ..Grant::default() };
    let grants: Vec<_> = devices.iter().map(|(device, _)| grant(device)).collect();
    let usable =
        grants.iter().zip(devices).map(|(grant, (device, access))| Usable { grant, vendor: device.vendor, access });
    let usable: Vec<_> = usable.collect();

    let nowhere = CdiDir::new(Arc::new(RealDisk), PathBuf::new(), None);
    let driver_files = nowhere.driver_files(&usable, inventory).map_err(io::Error::other)?;
    Ok(serde_json::from_slice(&nowhere.spec(&id, &usable, &driver_files, None)?)?)
}
