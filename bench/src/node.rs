//! One node beside the floor: one empty gRPC call, one API GET, and one small write with its fsync and rename.

use std::{
    fs::{self, File},
    io::Write,
    ops::Range,
    path::Path,
    thread,
    time::Duration,
};

use gpudra_tests::{Driver, binary};
use hyper::Method;
use serde_json::Value;

use crate::{
    api::{self, Api, DRA},
    figures::{header, median, millis},
    kubelet::{Kubelet, path_of},
    nodes::{self, Plan},
    processes::{children_cpu, own_cpu},
};

const ROUNDS: usize = 5;
/// Eight prepares at once come after one in so many single ones.
const ONE_BURST_IN: usize = 5;
/// The pause before a timing, for the API server to finish with the request before it.
const REST: Duration = Duration::from_millis(50);
/// The type of file system that `statfs` gives for a tmpfs.
const TMPFS: i64 = 0x0102_1994;

pub(crate) struct Sizes {
    pub(crate) samples: usize,
    /// How many claims the fullest node holds.
    pub(crate) most_held: usize,
    pub(crate) idle: Duration,
}

/// Medians in milliseconds. The floor and the prepares take turns, each right after an allocation of its own, so that
/// all meet the same load of the API server and the disk.
struct Paired {
    floor: f64,
    one_prepare: f64,
    eight_prepares: f64,
}

/// What a node takes while nothing happens.
struct Idle {
    requests: usize,
    millicores: f64,
}

pub(crate) fn run(Sizes { samples, most_held, idle: idle_time }: Sizes) {
    let api = Api::new();
    let start = median((0..ROUNDS).map(|_| start_a_new_node(&api)));

    let mut driver = nodes::dgx(Plan::Whole);
    driver.start();
    driver.wait_ready();
    let idle = measure_idle(&driver, idle_time);
    let slice = format!("{DRA}/resourceslices/000-gpudra-{}", driver.node);
    let slice_back = median((0..ROUNDS).map(|_| millis_until_a_new_slice(&api, || api.delete(&slice))));

    let kubelet = Kubelet::new(&api, &driver);
    let Paired { floor, one_prepare, eight_prepares } = measure_paired(&api, &kubelet, &driver, samples);
    let some_held = most_held / 10;
    let [beside_one, beside_some, beside_most] = prepare_beside(&api, [1, some_held, most_held], samples);
    let binary_mb = fs::metadata(binary("gpudra").get_program()).unwrap().len() as f64 / 1e6;

    println!("The floor is {floor:.2} ms.");
    header(&["", "Measured", "Target"]);
    let row_over_floor = |what: &str, time: f64, target: f64| {
        println!("| {what} | {:.2} × floor ({time:.2} ms) | {target} × |", time / floor);
    };
    row_over_floor("Prepare", one_prepare, 1.1);
    row_over_floor("Eight prepares at once", eight_prepares, 4.0);
    println!("| Prepare beside {some_held} claims, over beside 1 | {:.2} × | 1.25 × |", beside_some / beside_one);
    println!("| Prepare beside {most_held} claims, over beside 1 | {:.2} × | 1.5 × |", beside_most / beside_one);
    row_over_floor("Start to first slice", start, 50.0);
    row_over_floor("A deleted slice is back after", slice_back, 50.0);
    println!("| Idle CPU | {:.1} millicores | |", idle.millicores);
    println!("| Binary | {binary_mb:.1} MB | 15 MB |");
    println!("| API requests in {} idle seconds | {} | 0 |", idle_time.as_secs(), idle.requests);
}

/// The milliseconds until the first slice of a node that has no checkpoint yet. They include its registration.
fn start_a_new_node(api: &Api) -> f64 {
    let mut driver = nodes::dgx(Plan::Whole);
    millis_until_a_new_slice(api, || driver.start())
}

fn millis_until_a_new_slice(api: &Api, cause: impl FnOnce()) -> f64 {
    let mut changes = api.watch(&format!("{DRA}/resourceslices"));
    // The watch has taken the open connection, and opening another is not to be timed.
    api.get("/version");
    thread::sleep(REST);
    millis(|| {
        cause();
        changes.find(|change| change["type"] == "ADDED").unwrap();
    })
}

fn measure_idle(driver: &Driver, duration: Duration) -> Idle {
    let cpu_so_far = || own_cpu(driver) + children_cpu(driver);
    let requests_before = api::requests().len();
    let cpu_before = cpu_so_far();
    thread::sleep(duration);
    let cpu = cpu_so_far().saturating_sub(cpu_before);
    Idle { requests: api::requests().len() - requests_before, millicores: 1e3 * cpu.div_duration_f64(duration) }
}

/// The milliseconds to prepare new claims for the GPUs of these numbers, all at once, `rest` after their allocation.
fn time_prepares(kubelet: &Kubelet, numbers: Range<usize>, rest: Duration) -> f64 {
    let claims: Vec<_> = numbers.map(|number| kubelet.claim(number)).collect();
    thread::sleep(rest);
    let time = millis(|| kubelet.prepare(&claims));
    kubelet.release(&claims);
    time
}

/// The median prepare on each of three nodes, which hold so many claims.
fn prepare_beside(api: &Api, held: [usize; 3], samples: usize) -> [f64; 3] {
    let mut drivers = held.map(|_| nodes::dgx(Plan::Whole));
    drivers.iter_mut().for_each(Driver::start);
    let kubelets = drivers.each_ref().map(|driver| Kubelet::new(api, driver));
    for (kubelet, count) in kubelets.iter().zip(held) {
        for number in 0..count {
            kubelet.prepare(&[kubelet.admin_claim(number)]);
        }
    }

    // The nodes take turns, so that the machine's drift falls on all alike.
    let mut times = held.map(|_| Vec::new());
    for number in 0..samples {
        for (kubelet, times) in kubelets.iter().zip(&mut times) {
            times.push(time_prepares(kubelet, number..number + 1, REST));
        }
    }
    times.map(median)
}

fn measure_paired(api: &Api, kubelet: &Kubelet, driver: &Driver, samples: usize) -> Paired {
    let file = driver.checkpoint().with_file_name("floor");
    let file_system = rustix::fs::statfs(file.parent().unwrap()).unwrap();
    assert_ne!(file_system.f_type, TMPFS, "set TMPDIR to a folder on a disk");
    let time_floor = |number| {
        let claim = path_of(&kubelet.claim(number));
        let time = millis(|| {
            kubelet.prepare_nothing();
            api.text(Method::GET, &claim, &Value::Null);
            write_durably(&file);
        });
        api.delete(&claim);
        time
    };

    let (mut floors, mut single, mut bursts) = (Vec::new(), Vec::new(), Vec::new());
    for number in 0..samples {
        floors.push(time_floor(number));
        single.push(time_prepares(kubelet, number..number + 1, Duration::ZERO));
        if number % ONE_BURST_IN == 0 {
            bursts.push(time_prepares(kubelet, 0..8, Duration::ZERO));
        }
    }
    Paired { floor: median(floors), one_prepare: median(single), eight_prepares: median(bursts) }
}

fn write_durably(path: &Path) {
    let next = path.with_extension("next");
    let mut file = File::create(&next).unwrap();
    file.write_all(&[0; 1024]).unwrap();
    file.sync_all().unwrap();
    fs::rename(next, path).unwrap();
}
