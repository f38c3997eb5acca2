//! What a claim's options come to on the device that it was given.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Device, Interval, Quantity, Sharing, Value, Vendor, Version};

const VOLTA: Version = Version::new(7, 0, 0);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    /// Holds for the whole GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_slice: Option<Interval>,
    /// Holds for the whole GPU or partition.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mps: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compute_percent: Option<u32>,
    /// AMD's compute units.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mask: Option<Range<u32>>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// `granted_memory` is what the scheduler set aside, if it did. `neighbours` are the other claims on the same GPU
    /// or partition. The error says what is possible.
    pub fn resolve(
        sharing: Option<Sharing>,
        device: &Device,
        granted_memory: Option<u64>,
        neighbours: &[&Self],
    ) -> Result<Self, String> {
        match (sharing, device.vendor) {
            (None | Some(Sharing::TimeSlicing { interval: Interval::Default }), _) => Ok(Self::default()),
            (Some(Sharing::TimeSlicing { interval }), Vendor::Nvidia) if device.partition.is_none() => {
                Ok(Self { time_slice: Some(interval), ..Self::default() })
            }
            (Some(Sharing::TimeSlicing { .. }), _) => {
                Err("only a whole NVIDIA GPU has a time-slice interval; use Default".into())
            }
            (Some(Sharing::Mps { compute_percent: Some(percent @ (0 | 101..)), .. }), _) => {
                Err(format!("computePercent is {percent}, and can be 1 to 100"))
            }
            (Some(Sharing::Mps { memory_limit, compute_percent }), Vendor::Nvidia) => {
                mps(device, granted_memory, memory_limit, compute_percent)
            }
            (Some(Sharing::Mps { memory_limit: None, compute_percent }), Vendor::Amd) => {
                mask(device, compute_percent, neighbours)
            }
            (Some(Sharing::Mps { .. }), Vendor::Amd) => {
                Err("an AMD GPU takes computePercent, and no memoryLimit".into())
            }
            (Some(Sharing::Mps { .. }), Vendor::Intel) => {
                Err("an Intel GPU takes no limits; use the strategy TimeSlicing".into())
            }
        }
    }

    /// Why two claims cannot be on one GPU or partition together.
    pub fn conflict(&self, other: &Self) -> Option<String> {
        let describe = |limits: &Self| match (limits.mps, limits.time_slice) {
            (true, _) => "MPS".to_owned(),
            (false, Some(interval)) => format!("time-slicing with interval {interval:?}"),
            (false, None) => "time-slicing".to_owned(),
        };
        let intervals_differ = self.time_slice.zip(other.time_slice).is_some_and(|(ours, theirs)| ours != theirs);
        (self.mps != other.mps || intervals_differ)
            .then(|| format!("it asks for {}, and the GPU is set to {}", describe(self), describe(other)))
    }
}

fn mps(
    device: &Device,
    granted: Option<u64>,
    limit: Option<Quantity>,
    compute_percent: Option<u32>,
) -> Result<Limits, String> {
    let can_limit =
        !matches!(device.attributes.get("computeCapability"), Some(Value::Version(version)) if *version < VOLTA);
    if !can_limit && (limit.is_some() || compute_percent.is_some()) {
        return Err("MPS has limits only from Volta on; leave out memoryLimit and computePercent".into());
    }
    let share = device.share.map(|share| granted.unwrap_or(share.memory)).filter(|&memory| memory > 0);
    let most = share.or(device.capacity.get("memory").copied().filter(|&memory| memory > 0)).unwrap_or(u64::MAX);
    if let Some(limit) = limit.filter(|limit| !(1 << 20..=most).contains(&limit.0)) {
        return Err(format!(
            "memoryLimit is {limit}, and can be 1Mi to {}, which is what this claim was given",
            Quantity(most)
        ));
    }
    let memory = limit.map(|limit| limit.0).or(share.filter(|_| can_limit));
    Ok(Limits { mps: true, memory, compute_percent, ..Limits::default() })
}

fn mask(device: &Device, percent: Option<u32>, neighbours: &[&Limits]) -> Result<Limits, String> {
    let total = u16::try_from(device.compute_units()).map_or(0, u32::from);
    let count = percent.map_or(total / device.share.map_or(1, |share| share.count), |percent| total * percent / 100);
    let step = device.mask_step;
    let count = (count - count % step).max(step);
    let taken: Vec<_> = neighbours.iter().filter_map(|limits| limits.mask.as_ref()).collect();
    let free_from =
        |start: u32| (start..total).take_while(|unit| taken.iter().all(|mask| !mask.contains(unit))).count() as u32;
    let starts = || (0..total).step_by(step as usize);
    let start = starts().find(|&start| free_from(start) >= count).ok_or_else(|| {
        let longest = starts().map(free_from).max().unwrap_or(0);
        let cure =
            if count > step { "lower computePercent" } else { "no mask can be smaller, so wait for a claim to end" };
        format!("it needs {count} of the {total} compute units, and only {longest} in a row are free; {cure}")
    })?;
    Ok(Limits { mask: Some(start..start + count), ..Limits::default() })
}
