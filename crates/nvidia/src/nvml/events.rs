//! XID events.

use std::time::Duration;

use nvml_wrapper::{EventSet, bitmasks::event::EventTypes, enums::event::XidError};

use super::{
    device::NvmlDevice,
    error::{NvmlError, Result},
};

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
    /// Blocks for the next XID. It gives `TIMEOUT` if none comes within `limit`.
    pub(crate) fn next_xid(&self, limit: Duration) -> Result<u32> {
        let milliseconds = limit.as_millis().try_into().unwrap_or(u32::MAX);
        match self.0.wait(milliseconds)?.event_data {
            Some(XidError::Value(xid)) => xid.try_into().map_err(|_| NvmlError::Nonsense),
            Some(XidError::Unknown) | None => Err(NvmlError::Nonsense),
        }
    }
}
