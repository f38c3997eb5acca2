//! Virtual functions: which a card has, how many it can have, and making them.

use std::path::Path;

use dashmap::DashMap;
use gpudra_host::{Host, PciGpu, sysfs};
use gpudra_model::{PciAddress, Problem, Reason, Vendor};
use rustix::io::Errno;

use super::{ioctl::Driver, time_slice};
use crate::error::QueryError;

#[derive(Default)]
pub(super) struct Sriov {
    /// What the kernel has refused. Nothing but a write tells it.
    refusals: DashMap<PciAddress, Limit>,
}

/// How many usable functions can be made on a card.
#[derive(Clone)]
pub(super) struct Limit {
    pub(super) most: u32,
    /// Set where that is fewer than `sriov_totalvfs`.
    pub(super) cause: Option<String>,
}

pub(super) struct VirtualFunction {
    /// It counts from 1: the link `virtfn0` leads to what Intel's drivers call `vf1`.
    pub(super) number: u32,
    pub(super) pci: PciGpu,
}

/// All that the card has now, with or without a driver.
pub(super) fn virtual_functions(host: &Host, card: &PciGpu) -> Result<Vec<VirtualFunction>, QueryError> {
    let mut functions = Vec::new();
    for (index, link) in sysfs::try_numbered(&card.dir, "virtfn")? {
        let address = sysfs::link_name(link).and_then(|name| name.parse().ok());
        let address = address.ok_or(QueryError::BadFunctionLink(index))?;
        let pci = host.pci_gpu(Vendor::Intel, address).ok_or(QueryError::UnreadableFunction(address))?;
        functions.push(VirtualFunction { number: index.saturating_add(1), pci });
    }
    Ok(functions)
}

impl Limit {
    fn none_because(cause: &str) -> Self {
        Self { most: 0, cause: Some(cause.into()) }
    }
}

impl Sriov {
    /// It goes by `functions`, because a read of `sriov_numvfs` waits for anybody who is writing it.
    pub(super) fn limit(&self, card: &PciGpu, functions: &[VirtualFunction]) -> Result<Limit, QueryError> {
        let total = sysfs::try_value(card.dir.join("sriov_totalvfs"))?.unwrap_or(0);
        if total == 0 {
            return Ok(Limit { most: 0, cause: None });
        }
        // The total is the hardware's, and the PCI core shows it whatever the driver can do.
        if Driver::of(card) == Driver::I915 && functions.is_empty() && time_slice::i915_folders(&card.dir).is_empty() {
            return Ok(Limit::none_because("Linux's i915 has no SR-IOV, which takes xe or Intel's build of i915"));
        }
        if sysfs::try_value(card.dir.join("sriov_drivers_autoprobe"))? == Some(0) {
            return Ok(Limit::none_because(
                "its sriov_drivers_autoprobe is 0, so that virtual functions get no driver",
            ));
        }
        match self.refusals.get(&card.function.address) {
            Some(refusal) => Ok(refusal.clone()),
            None => Ok(Limit { most: total, cause: None }),
        }
    }

    /// A driver that takes a card afresh may allow what the last one refused.
    pub(super) fn forget_all_but(&self, cards: &[PciGpu]) {
        self.refusals.retain(|address, _| cards.iter().any(|pci| pci.function.address == *address));
    }

    pub(super) fn set_count(&self, host: &Host, gpu: PciAddress, count: u32) -> Result<(), Problem> {
        let file = host.pci_dir(gpu).join("sriov_numvfs");
        let current = sysfs::try_value(&file).map_err(QueryError::from)?.unwrap_or(0);
        if current != count {
            // The kernel goes from one count to another only through zero.
            if current > 0 {
                sysfs::write(&file, "0")?;
            }
            if count > 0 {
                self.enable(gpu, &file, count)?;
            }
        }
        for number in 1..=count {
            time_slice::limit_turns(host, gpu, number);
        }
        Ok(())
    }

    fn enable(&self, gpu: PciAddress, file: &Path, count: u32) -> Result<(), Problem> {
        let Err(error) = sysfs::try_write(file, &count.to_string()) else {
            self.refusals.remove_if(&gpu, |_, limit| limit.most < count);
            return Ok(());
        };
        let (most, meaning) = match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::NODEV) => (0, "its driver has no SR-IOV"),
            Some(Errno::NOMEM) => (count - 1, "the firmware has left too little address space"),
            Some(Errno::INVAL | Errno::RANGE | Errno::NOSPC) => (count - 1, "its driver cannot divide it so"),
            _ => return Err(sysfs::write_failure(file, &count.to_string(), &error)),
        };
        let cause = format!("the kernel refused {count} virtual functions ({error}): {meaning}");
        self.refusals.insert(gpu, Limit { most, cause: Some(cause.clone()) });
        Err(Problem::new(Reason::LayoutImpossible, cause))
    }
}
