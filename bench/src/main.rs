//! The benchmarks behind `docs/performance.md`. Each prints Markdown tables, and judges no time.
//!
//! Each runs inside `scripts/with-cluster`, as the Makefile has it.

mod api;
mod faults;
mod figures;
mod fleet;
mod isolation;
mod jobs;
mod kubelet;
mod memory;
mod node;
mod nodes;
mod packing;
mod pods;
mod processes;
mod scheduler;
mod soak;
mod workloads;

use std::time::Duration;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    benchmark: Benchmark,
    /// Only enough to show that it still runs
    #[arg(long)]
    short: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// One node's prepares, start and idle requests, beside the floor
    Node,
    /// One node's memory, also with NVIDIA's real NVML
    Memory,
    /// What a MIG claim pays for a hung GPU beside its own, and for many GPUs
    Isolation,
    /// How soon a fault, and its end, show in the slices
    Faults,
    /// Memory, descriptors and the checkpoint's size over many prepares
    Soak,
    /// What many nodes cost the API server
    Fleet,
    /// How long the scheduler takes over many nodes' devices
    Scheduler,
    /// How much of a node a stream of partition claims can use
    Packing,
    /// A pod's start with a GPU and without, and that of a pod which waits for gpudra
    Pods,
    /// A pod's start with an IMEX channel beside its GPU, and without
    Channels,
    /// How the time for a job with a channel grows with its pods
    Jobs,
}

fn main() {
    let Arguments { benchmark, short } = Arguments::parse();
    let size = |full: usize, brief: usize| if short { brief } else { full };
    let seconds = |full: u64, brief: u64| Duration::from_secs(if short { brief } else { full });
    match benchmark {
        Benchmark::Node => {
            node::run(node::Sizes { samples: size(200, 5), most_held: size(1000, 20), idle: seconds(30, 1) })
        }
        Benchmark::Memory => memory::run(seconds(25, 0), size(4000, 8)),
        Benchmark::Isolation => {
            isolation::run(isolation::Sizes { hang: seconds(30, 1), many_gpus: size(128, 16), cycles: size(50, 1) })
        }
        Benchmark::Faults => faults::run(size(3, 1), size(10, 1)),
        Benchmark::Soak => soak::run(size(100_000, 400)),
        Benchmark::Fleet => fleet::run([size(20, 1), size(200, 2)], seconds(15, 1)),
        Benchmark::Scheduler => scheduler::run(size(200, 2), size(1000, 10)),
        Benchmark::Packing => packing::run(size(100, 1)),
        Benchmark::Pods => pods::run(size(20, 1)),
        Benchmark::Channels => pods::with_channels(size(20, 1)),
        Benchmark::Jobs => jobs::run([size(18, 2), size(180, 4)], size(5, 1)),
    }
}
