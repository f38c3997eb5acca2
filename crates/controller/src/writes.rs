//! The writes that take the API server from the slices it has to the ones it should have.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::{ResourceSlice, ResourceSliceSpec};
use kube::ResourceExt;

use crate::slices::{own_devices, own_pool};

pub(crate) type SlicesByName = BTreeMap<String, ResourceSlice>;

#[derive(Debug)]
pub(crate) enum Write {
    Create(ResourceSlice),
    Replace(ResourceSlice),
    Delete(String),
}

/// Whether `have` offers exactly what `want` does, at any one generation.
pub(crate) fn in_sync(have: &SlicesByName, want: &[ResourceSlice]) -> bool {
    let generation = newest_generation(have);
    ours(have).count() == want.len() && want.iter().all(|wanted| is_written(have, wanted, generation))
}

fn is_written(have: &SlicesByName, wanted: &ResourceSlice, generation: i64) -> bool {
    let Some(slice) = have.get(&wanted.name_any()) else { return false };
    slice.owner_references() == wanted.owner_references()
        && as_sent(&slice.spec) == at_generation(&wanted.spec, generation)
}

/// Brings the whole pool to `generation`, so that the scheduler never mixes old slices with new ones.
/// Deletions come last, so that the pool is never absent.
pub(crate) fn writes_for(have: &SlicesByName, want: &[ResourceSlice], generation: i64) -> Vec<Write> {
    let mut writes = Vec::new();
    for wanted in want {
        if is_written(have, wanted, generation) {
            continue;
        }
        let mut slice =
            ResourceSlice { metadata: wanted.metadata.clone(), spec: at_generation(&wanted.spec, generation) };
        keep_taint_times(have, &mut slice.spec);
        match have.get(&wanted.name_any()) {
            Some(old) if old.spec.pool.name == wanted.spec.pool.name => {
                let mut metadata = old.metadata.clone();
                metadata.owner_references = slice.metadata.owner_references;
                writes.push(Write::Replace(ResourceSlice { metadata, spec: slice.spec }));
            }
            // A slice's pool name cannot change.
            Some(old) => {
                writes.push(Write::Delete(old.name_any()));
                writes.push(Write::Create(slice));
            }
            None => writes.push(Write::Create(slice)),
        }
    }
    for name in ours(have).map(ResourceExt::name_any) {
        if !want.iter().any(|wanted| wanted.name_any() == name) {
            writes.push(Write::Delete(name));
        }
    }
    writes
}

/// Whether one replacement brings the slices in line. The scheduler then never sees half a change, so the pool can keep
/// its generation. With a new one, the node would offer nothing until all of its slices had been rewritten.
pub(crate) fn is_one_write_away(have: &SlicesByName, want: &[ResourceSlice]) -> bool {
    let writes = writes_for(have, want, newest_generation(have));
    let [Write::Replace(new)] = &writes[..] else { return false };
    have.get(&new.name_any()).is_some_and(|old| old.spec.pool == new.spec.pool)
}

/// A claim's `tolerationSeconds` count from a taint's time, which the API server sets anew if a write leaves it out.
fn keep_taint_times(have: &SlicesByName, spec: &mut ResourceSliceSpec) {
    for device in spec.devices.iter_mut().flatten() {
        let Some(taints) = &mut device.taints else { continue };
        let Some(old_device) = own_devices(have.values()).find(|old| old.name == device.name) else { continue };
        for taint in taints {
            let mut old_taints = old_device.taints.iter().flatten();
            let old_taint = old_taints.find(|old| old.key == taint.key && old.effect == taint.effect);
            taint.time_added = old_taint.and_then(|old| old.time_added.clone());
        }
    }
}

pub(crate) fn newest_generation(slices: &SlicesByName) -> i64 {
    ours(slices).map(|slice| slice.spec.pool.generation).max().unwrap_or(0)
}

fn ours(slices: &SlicesByName) -> impl Iterator<Item = &ResourceSlice> {
    slices.values().filter(|slice| own_pool(slice).is_some())
}

/// `spec` without what the API server adds to it.
fn as_sent(spec: &ResourceSliceSpec) -> ResourceSliceSpec {
    let mut spec = spec.clone();
    for device in spec.devices.iter_mut().flatten() {
        for taint in device.taints.iter_mut().flatten() {
            taint.time_added = None;
        }
    }
    spec
}

fn at_generation(spec: &ResourceSliceSpec, generation: i64) -> ResourceSliceSpec {
    let mut spec = spec.clone();
    spec.pool.generation = generation;
    spec
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slices::{resource_slices, tests::inventory};

    fn wanted(gpus: u8) -> Vec<ResourceSlice> {
        resource_slices("n", &inventory(gpus))
    }

    fn published(gpus: u8, generations: &[i64]) -> SlicesByName {
        let publish = |(mut slice, &generation): (ResourceSlice, _)| {
            slice.spec.pool.generation = generation;
            (slice.name_any(), slice)
        };
        wanted(gpus).into_iter().zip(generations).map(publish).collect()
    }

    #[test]
    fn only_a_whole_pool_at_one_generation_is_in_sync() {
        assert!(in_sync(&published(200, &[7, 7]), &wanted(200)));
        assert!(!in_sync(&published(200, &[7, 6]), &wanted(200)), "an interrupted update");
        assert!(!in_sync(&published(200, &[7]), &wanted(200)), "a deleted slice");
        assert!(!in_sync(&published(200, &[7, 7]), &wanted(199)), "a lost GPU");
    }

    #[test]
    fn only_a_change_within_one_slice_keeps_the_generation() {
        assert!(is_one_write_away(&published(200, &[7, 7]), &wanted(199)));
        assert!(!is_one_write_away(&published(200, &[7, 7]), &wanted(128)), "a slice goes");
        assert!(!is_one_write_away(&published(128, &[7]), &wanted(200)), "a slice comes");
        assert!(!is_one_write_away(&published(200, &[7]), &wanted(128)), "the count of slices changes");
    }

    #[test]
    fn an_interrupted_update_needs_only_the_writes_that_are_left() {
        let writes = writes_for(&published(200, &[8, 7]), &wanted(200), 8);
        assert!(matches!(&writes[..], [Write::Replace(slice)] if slice.name_any() == "001-gpudra-n"), "{writes:?}");
    }

    #[test]
    fn a_shrinking_pool_is_rewritten_before_its_spare_slice_goes() {
        let writes = writes_for(&published(200, &[7, 7]), &wanted(1), 8);
        assert!(
            matches!(&writes[..], [Write::Replace(first), Write::Delete(second)]
                if first.spec.pool.generation == 8 && second == "001-gpudra-n"),
            "{writes:?}"
        );
    }
}
