//! The real scheduler's first fit on one node, beside the best packing of the same claims known in advance.

use std::{array, collections::HashSet};

use gpudra_sim_machine::{Geometry, Profile};

use crate::{
    api::Api,
    figures::header,
    nodes::{self, Plan},
    workloads::{self, WHOLE, by_class, profiles},
};

const GPUS: u32 = 8;
const MEMORY_SLICES: u32 = 8;

/// How many instances of each profile, in the geometry's order.
type Counts = [u8; 7];

pub(crate) fn run(streams: usize) {
    let api = Api::new();
    let mut node = nodes::fleet(1, Plan::OnDemand);
    nodes::start_all(&api, &mut node);
    let shapes: Vec<_> = Geometry::H100.profiles().collect();
    let packable = packable(&shapes);

    let mut by_scheduler = Vec::new();
    let mut at_best = Vec::new();
    for seed in 1..=streams as u64 {
        let placed = claims_placed(&api, seed);
        let best = claims_that_could_fit(&shapes, &packable, seed);
        assert!(placed <= best, "the scheduler has placed what the hardware cannot hold");
        by_scheduler.push(percent_of_memory(&shapes, seed, placed));
        at_best.push(percent_of_memory(&shapes, seed, best));
        workloads::delete_all(&api);
    }

    header(&["Memory in use at the first refusal", &format!("Mean of {streams} streams"), "Worst"]);
    row("The scheduler, on gpudra's slices", &by_scheduler);
    row("The best packing", &at_best);
    let ratio = by_scheduler.iter().sum::<f64>() / at_best.iter().sum::<f64>();
    println!("| The first over the second; the target is 0.96 | {ratio:.3} | |");
}

fn row(what: &str, percents: &[f64]) {
    let mean = percents.iter().sum::<f64>() / percents.len() as f64;
    let least = percents.iter().copied().fold(100.0, f64::min);
    println!("| {what} | {mean:.1} % | {least:.1} % |");
}

/// How many claims of a stream the scheduler places before its first refusal.
fn claims_placed(api: &Api, seed: u64) -> usize {
    let mut verdicts = workloads::verdicts(api);
    let mut placed = 0;
    for profile in profiles(seed) {
        let name = format!("stream-{seed}-{placed}");
        if !workloads::try_to_place(api, &mut verdicts, &name, &by_class(profile)) {
            break;
        }
        placed += 1;
    }
    placed
}

fn claims_that_could_fit(shapes: &[Profile], packable: &HashSet<Counts>, seed: u64) -> usize {
    let mut counts = Counts::default();
    let mut fitting = 0;
    for profile in profiles(seed) {
        counts[index_of(shapes, profile)] += 1;
        if !packable.contains(&counts) {
            break;
        }
        fitting += 1;
    }
    fitting
}

/// How much of the node's memory the first claims of a stream take.
fn percent_of_memory(shapes: &[Profile], seed: u64, claims: usize) -> f64 {
    let slices: u32 = profiles(seed).take(claims).map(|profile| shapes[index_of(shapes, profile)].memory_slices).sum();
    100.0 * f64::from(slices) / f64::from(GPUS * MEMORY_SLICES)
}

fn index_of(shapes: &[Profile], profile: &str) -> usize {
    // A whole GPU takes the same room as the instance that has all of it.
    let is_it = |shape: &Profile| if profile == WHOLE { shape.compute_slices == 7 } else { shape.name == profile };
    shapes.iter().position(is_it).unwrap()
}

/// Every set of instances that a node can hold.
fn packable(shapes: &[Profile]) -> HashSet<Counts> {
    let mut on_one_gpu = HashSet::new();
    fill(shapes, 0, Counts::default(), &mut on_one_gpu);

    let mut on_node = HashSet::from([Counts::default()]);
    for _ in 0..GPUS {
        let mut with_one_more_gpu = HashSet::new();
        for counts in &on_node {
            for more in &on_one_gpu {
                with_one_more_gpu.insert(array::from_fn(|index| counts[index] + more[index]));
            }
        }
        on_node = with_one_more_gpu;
    }
    on_node
}

/// Adds to `found` every way to go on filling a GPU that has `counts`, and is free from the slice `first_free` on.
fn fill(shapes: &[Profile], first_free: u32, counts: Counts, found: &mut HashSet<Counts>) {
    found.insert(counts);
    for (index, shape) in shapes.iter().enumerate() {
        // The streams have no claim for media engines.
        if shape.name.ends_with("+me") {
            continue;
        }
        for &start in shape.starts.iter().filter(|&&start| start >= first_free) {
            let mut more = counts;
            more[index] += 1;
            fill(shapes, shape.slices_at(start).end, more, found);
        }
    }
}
