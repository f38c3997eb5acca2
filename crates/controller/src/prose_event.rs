//! Reads the Events of gpudra 0.1.0, which have their problem only in the message. A cluster has such Events while
//! some of its nodes still run that version, and for an hour after.

use gpudra_model::{PciAddress, Problem, Reason};
use k8s_openapi::api::core::v1::Event;

/// The problem, and whether it is over. The message is `[GPU: ]CAUSE. CURE`, or `[GPU: ]REASON is over`.
pub(crate) fn read(event: &Event) -> Option<(Problem, bool)> {
    let (gpu, text) = split_off_gpu(event.message.as_deref()?);
    let event_reason = event.reason.as_deref()?;
    let is_over = event_reason == "Resolved";
    let name = if is_over { text.strip_suffix(" is over")? } else { event_reason };
    let reason = Reason::ALL.iter().copied().find(|reason| reason.name() == name)?;
    let cause = text.trim_end_matches(reason.cure()).trim_end_matches(['.', ' ']);
    Some((Problem { reason, gpu, cause: cause.into() }, is_over))
}

fn split_off_gpu(message: &str) -> (Option<PciAddress>, &str) {
    if let Some((name, rest)) = message.split_once(": ")
        && let Some(gpu) = PciAddress::from_device_name(name)
    {
        return (Some(gpu), rest);
    }
    (None, message)
}
