//! XID events.

use nvml_wrapper::{EventSet, bitmasks::event::EventTypes, enums::event::XidError};

use super::{NvmlDevice, NvmlError, Result};

const WAIT_MS: u32 = 60_000;

/// The XIDs of one GPU. GPUs share no set, because a wait overlooks those that are registered after it has begun.
pub(crate) struct XidWatch<'nvml>(EventSet<'nvml>);

impl<'nvml> NvmlDevice<'nvml> {
    pub(crate) fn watch_xids(&self) -> Result<XidWatch<'nvml>> {
        let set = self.0.nvml().create_event_set()?;
        let set = self.0.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|failure| failure.error)?;
        Ok(XidWatch(set))
    }
}

impl XidWatch<'_> {
    /// Blocks for the next XID, or until it gives `TIMEOUT`.
    pub(crate) fn next_xid(&self) -> Result<u32> {
        match self.0.wait(WAIT_MS)?.event_data {
            Some(XidError::Value(xid)) => xid.try_into().map_err(|_| NvmlError::Nonsense),
            Some(XidError::Unknown) | None => Err(NvmlError::Nonsense),
        }
    }
}
