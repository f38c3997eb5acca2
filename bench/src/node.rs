//! One node beside the floor: one empty gRPC call, one API GET, and one small write with its fsync and rename.

use std::{
    fs::{self, File},
    io::Write,
    ops::Range,
    thread,
    time::Duration,
};

use gpudra_tests::{Driver, binary};
use hyper::Method;
use serde_json::Value;

use crate::{
    api::{self, Api, DRA},
    figures::{cpu_seconds, header, median, memory, millis},
    kubelet::{Kubelet, path_of},
};

const ROUNDS: usize = 5;
/// Before each of the timings that follow a rest.
const REST: Duration = Duration::from_millis(50);
const TMPFS: i64 = 0x0102_1994;

pub(crate) fn run(samples: usize, most_held: usize, idle_seconds: usize) {
    let (api, slices) = (Api::new(), format!("{DRA}/resourceslices"));
    let until_a_slice = |work: &mut dyn FnMut()| {
        let mut changes = api.watch(&slices);
        // The watch has taken the open connection, and opening another is not to be timed.
        api.get("/version");
        thread::sleep(REST);
        millis(|| {
            work();
            changes.find(|change| change["type"] == "ADDED").unwrap();
        })
    };
    // A new node each time, with no checkpoint. The last one stays.
    let (mut driver, mut starts) = (None, Vec::new());
    for _ in 0..ROUNDS {
        let driver = driver.insert(api::node(""));
        starts.push(until_a_slice(&mut || driver.spawn()));
    }
    let mut driver = driver.unwrap();
    driver.register(&[]);
    driver.wait_ready();

    let (before, cpu_before) = (api::requests().len(), cpu_seconds(&driver));
    thread::sleep(Duration::from_secs(idle_seconds as u64));
    let (idle_requests, idle_memory) = (api::requests().len() - before, memory(&driver, "Pss"));
    let idle_millicores = 1e3 * (cpu_seconds(&driver) - cpu_before) / idle_seconds as f64;
    let slice = format!("{slices}/000-gpudra-{}", driver.node);
    let back = median((0..ROUNDS).map(|_| until_a_slice(&mut || api.delete(&slice))));

    let kubelet = Kubelet::new(&api, &driver);
    let (parts, after_allocation) = floor(&api, &kubelet, &driver, samples);
    let at_once = median((0..samples).map(|number| prepare(&kubelet, number..number + 1, Duration::ZERO)));
    let eight = median((0..ROUNDS * 3).map(|_| prepare(&kubelet, 0..8, REST)));
    let [beside_one, beside_some, beside_many] = beside(&api, [1, most_held / 10, most_held], samples);

    let floor: f64 = parts.iter().sum();
    println!("The floor is {floor:.2} ms: gRPC {:.2}, GET {:.2}, fsync {:.2}.", parts[0], parts[1], parts[2]);
    println!("Its parts one after another, just after an allocation as a prepare is, take {after_allocation:.2} ms.");
    header(&["", "Measured", "Target"]);
    let row = |what: &str, time: f64, target| {
        println!("| {what} | {:.2} × floor ({time:.2} ms) | {target} × |", time / floor)
    };
    row("Prepare, median, called at once", at_once, 1.25);
    row("Eight prepares at once", eight, 6.0);
    println!(
        "| Prepare beside {} claims, over beside 1 | {:.2} × | 1.25 × |",
        most_held / 10,
        beside_some / beside_one
    );
    println!("| Prepare beside {most_held} claims, over beside 1 | {:.2} × | 1.5 × |", beside_many / beside_one);
    row("Start to first slice", median(starts), 50.0);
    row("A deleted slice is back after", back, 50.0);
    println!("| Idle memory, PSS of both processes | {idle_memory:.1} MiB | 15 MiB |");
    println!("| Idle CPU | {idle_millicores:.1} millicores | |");
    println!("| Binary | {:.1} MB | 15 MB |", fs::metadata(binary("gpudra").get_program()).unwrap().len() as f64 / 1e6);
    println!("| API requests in {idle_seconds} idle seconds | {idle_requests} | 0 |");
}

/// New claims for the GPUs of these numbers, all at once.
fn prepare(kubelet: &Kubelet, numbers: Range<usize>, rest: Duration) -> f64 {
    let claims: Vec<_> = numbers.map(|number| kubelet.claim(number, false)).collect();
    thread::sleep(rest);
    let time = millis(|| kubelet.prepare(&claims));
    kubelet.release(&claims);
    time
}

/// A prepare on nodes that hold so many claims. They take turns, so that the machine's drift falls on all alike.
fn beside(api: &Api, held: [usize; 3], samples: usize) -> [f64; 3] {
    let mut drivers = held.map(|_| api::node(""));
    drivers.iter_mut().for_each(Driver::start);
    let kubelets = drivers.each_ref().map(|driver| Kubelet::new(api, driver));
    for (kubelet, count) in kubelets.iter().zip(held) {
        (0..count).for_each(|number| kubelet.prepare(&[kubelet.claim(number, true)]));
    }
    let round = |number| kubelets.each_ref().map(|kubelet| prepare(kubelet, number..number + 1, REST));
    let rounds: Vec<_> = (0..samples).map(round).collect();
    [0, 1, 2].map(|node| median(rounds.iter().map(|times| times[node])))
}

/// Each part repeated on its own, and all three in a prepare's place.
fn floor(api: &Api, kubelet: &Kubelet, driver: &Driver, samples: usize) -> ([f64; 3], f64) {
    let (claim, file) = (path_of(&kubelet.claim(0, true)), driver.checkpoint().with_file_name("floor"));
    assert_ne!(rustix::fs::statfs(file.parent().unwrap()).unwrap().f_type, TMPFS, "set TMPDIR to a folder on a disk");
    let write = || {
        let mut next = File::create(file.with_extension("next")).unwrap();
        next.write_all(&[0; 1024]).and_then(|()| next.sync_all()).unwrap();
        fs::rename(file.with_extension("next"), &file).unwrap();
    };
    let probes: [&dyn Fn(); 3] =
        [&|| kubelet.prepare(&[]), &|| drop(api.text(Method::GET, &claim, &Value::Null)), &write];
    let in_its_place = |number| {
        let claim = path_of(&kubelet.claim(number, false));
        let time = millis(|| {
            kubelet.prepare(&[]);
            api.text(Method::GET, &claim, &Value::Null);
            write();
        });
        api.delete(&claim);
        time
    };
    (probes.map(|probe| median((0..samples).map(|_| millis(probe)))), median((0..samples).map(in_its_place)))
}
