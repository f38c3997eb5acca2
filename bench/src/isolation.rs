//! What a claim for a MIG instance on demand pays for the node's other GPUs: for one that hangs, and for their number.

use std::{
    thread,
    time::{Duration, Instant},
};

use gpudra_sim_machine::CpuLog;
use gpudra_tests::{Driver, Machine, eventually};

use crate::{
    api::Api,
    figures::{header, median, millis, worst},
    kubelet::Kubelet,
    nodes::{self, ON_DEMAND},
    processes::{children_cpu, own_cpu},
};

const USUAL_GPUS: usize = 8;
/// The first GPU's bus. Each further GPU has the next one.
const FIRST_BUS: usize = 0x10;
/// Every claim gets this partition of the first GPU.
const DEVICE: &str = "gpu-0000-10-00-0-1g-10gb-0";
const HUNG_CARD: &str = "0000:17:00.0";
/// The pause before each timed prepare, and the span over which a process is judged to be idle.
const REST: Duration = Duration::from_millis(50);
/// A process that takes less CPU than this during `REST` has finished its work.
const IDLE_CPU: Duration = Duration::from_micros(500);

pub(crate) struct Sizes {
    /// How long prepares are timed beside the hung GPU.
    pub(crate) hang: Duration,
    pub(crate) many_gpus: usize,
    pub(crate) cycles: usize,
}

/// CPU time in milliseconds.
#[derive(Default)]
struct Cpu {
    daemon: f64,
    /// Without the simulator's part.
    worker: f64,
    /// The simulated NVML runs inside the worker, and loads and writes the whole machine at each change.
    simulator: f64,
}

pub(crate) fn run(Sizes { hang, many_gpus, cycles }: Sizes) {
    let api = Api::new();
    let [usual, beside_hung] = prepare_times(&api, hang);
    let [few, many] = cpu_per_cycle(&api, [USUAL_GPUS, many_gpus], cycles);

    header(&["", "Usual", "Measured", "Ratio", "Target"]);
    let what = format!("MIG prepare with one of {USUAL_GPUS} GPUs hung");
    row(&format!("{what}, median of {}", usual.len()), median(usual.clone()), median(beside_hung.clone()), "1.2 ×");
    row(&format!("{what}, worst"), worst(usual), worst(beside_hung), "");
    let what = format!("CPU for a MIG cycle at {many_gpus} GPUs, over that at {USUAL_GPUS}");
    row(&format!("{what}, mean of {cycles}"), few.daemon + few.worker, many.daemon + many.worker, "1.5 ×");
    row("Of that, gpudra's own process", few.daemon, many.daemon, "");
    row("Of that, its NVML worker", few.worker, many.worker, "");
    row("Left out: the simulator inside the worker", few.simulator, many.simulator, "");
    println!("\nThe CPU figures leave out the periodic rescan.");
}

fn row(what: &str, usual: f64, measured: f64, target: &str) {
    println!("| {what} | {usual:.1} ms | {measured:.1} ms | {:.2} × | {target} |", measured / usual);
}

/// A node with so many H100 on demand, not started yet.
fn node_with(gpus: usize) -> Driver {
    let addresses: Vec<_> = (FIRST_BUS..FIRST_BUS + gpus).map(|bus| format!("0000:{bus:02x}:00.0")).collect();
    let description = format!(
        r#"
nvidiaDriver: {{version: "580.65.06", cudaVersion: "13.0"}}
gpus:
  - addresses: {addresses:?}
    pciId: "10de:2330"
    name: NVIDIA H100 80GB HBM3
    memoryMiB: 81920
    nvidia: {{computeCapability: "9.0", cudaCores: 16896, ecc: true, mig: {{geometry: h100-80gb}}}}
"#
    );
    nodes::on(Machine::new(&description), ON_DEMAND)
}

/// The milliseconds of each prepare on a healthy node, and on one with a hung GPU.
fn prepare_times(api: &Api, duration: Duration) -> [Vec<f64>; 2] {
    let mut drivers = [node_with(USUAL_GPUS), node_with(USUAL_GPUS)];
    for driver in &mut drivers {
        driver.start();
    }
    let kubelets = drivers.each_ref().map(|driver| Kubelet::new(api, driver));
    let [_, with_hung_gpu] = &drivers;
    with_hung_gpu.machine.sim("fault", &[HUNG_CARD, "hang"]);
    with_hung_gpu.wait_for_readyz(200, &["GpuUnresponsive"]);

    // The nodes take turns, so that the machine's drift falls on both alike.
    let mut times = [Vec::new(), Vec::new()];
    let start = Instant::now();
    while start.elapsed() < duration {
        for (kubelet, times) in kubelets.iter().zip(&mut times) {
            let claims = [kubelet.claim_device(DEVICE)];
            thread::sleep(REST);
            times.push(millis(|| kubelet.prepare(&claims)));
            kubelet.release(&claims);
        }
    }
    with_hung_gpu.wait_for_readyz(200, &["GpuUnresponsive"]);
    times
}

/// The mean CPU time of a prepare and its unprepare, on nodes with so many GPUs.
fn cpu_per_cycle(api: &Api, gpus: [usize; 2], cycles: usize) -> [Cpu; 2] {
    let mut drivers = gpus.map(node_with);
    for driver in &mut drivers {
        nodes::set_rescan_period(driver, "1h");
        driver.start();
    }
    let kubelets = drivers.each_ref().map(|driver| Kubelet::new(api, driver));
    let logs = drivers.each_ref().map(|driver| CpuLog::start(&driver.machine.root).unwrap());
    let measure = |node: usize| cycle(&kubelets[node], &drivers[node], &logs[node]);

    // The first cycle also pays for what is done once, such as opening connections, and is not counted.
    measure(0);
    measure(1);
    let mut means = [Cpu::default(), Cpu::default()];
    for _ in 0..cycles {
        for (node, mean) in means.iter_mut().enumerate() {
            let cpu = measure(node);
            mean.daemon += cpu.daemon / cycles as f64;
            mean.worker += cpu.worker / cycles as f64;
            mean.simulator += cpu.simulator / cycles as f64;
        }
    }
    means
}

/// One prepare and its unprepare, with the work that gpudra goes on with after its answers.
fn cycle(kubelet: &Kubelet, driver: &Driver, simulator_log: &CpuLog) -> Cpu {
    let claims = [kubelet.claim_device(DEVICE)];
    let simulator_before = simulator_log.total().unwrap();
    let children_before = children_cpu(driver);
    let daemon_before = own_cpu(driver);
    kubelet.prepare(&claims);
    kubelet.release(&claims);
    wait_until_idle(driver);
    let daemon = own_cpu(driver) - daemon_before;
    let children = children_cpu(driver).saturating_sub(children_before);
    let simulator = simulator_log.total().unwrap() - simulator_before;

    let in_millis = |time: Duration| time.as_secs_f64() * 1e3;
    Cpu {
        daemon: in_millis(daemon),
        worker: in_millis(children) - in_millis(simulator),
        simulator: in_millis(simulator),
    }
}

/// The worker counts too, because gpudra itself takes no CPU while it waits for a survey.
fn wait_until_idle(driver: &Driver) {
    let cpu = || own_cpu(driver) + children_cpu(driver);
    eventually("gpudra to be idle", || {
        let before = cpu();
        thread::sleep(REST);
        let taken = cpu().saturating_sub(before);
        if taken < IDLE_CPU { Ok(()) } else { Err(taken) }
    });
}
