//! The real scheduler's first fit on one node, beside the best packing of the same claims known in advance.

use std::collections::{BTreeSet, HashSet};

use gpudra_sim_machine::{Geometry, Profile};

use crate::{
    api::{self, Api},
    figures::header,
    fleet::{self, ON_DEMAND},
    scheduler::{create, delete_all, partition, profiles, verdicts},
};

const GPUS: usize = 8;
const MEMORY_SLICES: u32 = 8;

/// How many instances of each profile, in the geometry's order.
type Counts = [u8; 7];

pub(crate) fn run(streams: usize) {
    let (api, mut node) = (Api::new(), [api::node(ON_DEMAND)]);
    fleet::start(&api, &mut node);
    let shapes: Vec<_> = Geometry::H100.profiles().collect();
    let (index_of, packable) =
        (|name: &str| shapes.iter().position(|shape| shape.name == name).unwrap(), packable(&shapes));

    let mut used = Vec::new();
    for seed in 1..=streams as u64 {
        let mut verdicts = verdicts(&api);
        let is_placed = |&(number, profile): &(usize, &str)| {
            let name = format!("stream-{seed}-{number}");
            create(&api, &name, &partition(profile));
            verdicts.find(|verdict| verdict.0 == name).unwrap().1
        };
        let placed = profiles(seed).enumerate().take_while(is_placed).count();
        let mut counts = Counts::default();
        let could_fit = |profile: &&'static str| {
            counts[index_of(profile)] += 1;
            packable.contains(&counts)
        };
        let best = profiles(seed).take_while(could_fit).count();
        assert!(placed <= best, "the scheduler has placed what the hardware cannot hold");
        let memory =
            |count| profiles(seed).take(count).map(|profile| shapes[index_of(profile)].memory_slices).sum::<u32>();
        used.push(
            [placed, best].map(|count| 100.0 * f64::from(memory(count)) / (GPUS as f64 * f64::from(MEMORY_SLICES))),
        );
        delete_all(&api);
    }

    header(&["Memory in use at the first refusal", &format!("Mean of {streams} streams"), "Worst"]);
    for (index, what) in ["The scheduler, on gpudra's slices", "The best packing"].into_iter().enumerate() {
        let percents = || used.iter().map(|both| both[index]);
        println!(
            "| {what} | {:.1} % | {:.1} % |",
            percents().sum::<f64>() / streams as f64,
            percents().fold(100.0, f64::min)
        );
    }
}

/// Every set of instances that a node can hold.
fn packable(shapes: &[Profile]) -> HashSet<Counts> {
    let mut on_one_gpu = BTreeSet::new();
    fill(shapes, 0, Counts::default(), &mut on_one_gpu);
    let with_one_more = |sets: HashSet<Counts>| {
        let sum = |set: &Counts, more: &Counts| std::array::from_fn(|index| set[index] + more[index]);
        sets.iter().flat_map(|set| on_one_gpu.iter().map(move |more| sum(set, more))).collect()
    };
    (0..GPUS).fold(HashSet::from([Counts::default()]), |sets, _| with_one_more(sets))
}

fn fill(shapes: &[Profile], from_slice: u32, counts: Counts, found: &mut BTreeSet<Counts>) {
    found.insert(counts);
    // The streams have no claim for media engines or for all of a GPU.
    for (index, shape) in
        shapes.iter().enumerate().filter(|(_, shape)| !shape.name.ends_with("+me") && shape.compute_slices < 7)
    {
        for &start in shape.starts.iter().filter(|&&start| start >= from_slice) {
            let mut more = counts;
            more[index] += 1;
            fill(shapes, shape.slices_at(start).end, more, found);
        }
    }
}
