//! From a fault, or its end, to the change in the slices. Each round starts just after a rescan, the worst moment.

use gpudra_tests::{Driver, Machine, items};

use crate::{
    api::{Api, DRA},
    figures::{header, millis},
};

/// Fault, card, and how gpudra learns of it.
const FAULTS: [(&str, &str, &str); 4] = [
    ("xid-79", "0000:17:00.0", "NVML event"),
    ("xid-109", "0000:31:00.0", "NVML event"),
    ("ecc", "0000:17:00.0", "rescan"),
    ("lost", "0000:03:00.0", "rescan"),
];

pub(crate) fn run(rounds: usize, period: usize) {
    let mut driver = Driver::new(Machine::new("mixed"));
    driver.arguments.push(format!("--rescan-period={period}s"));
    driver.start();
    driver.wait_ready();

    let (api, all) = (Api::new(), driver.schedulable().len());
    let mut counts =
        api.watch(&format!("{DRA}/resourceslices")).map(|change| items(&change["object"]["spec"]["devices"]).count());
    let mut seconds_until = |command, arguments: &[&str], devices| {
        let change = || {
            driver.machine.sim(command, arguments);
            counts.find(|&count| count == devices).unwrap();
        };
        millis(change) / 1e3
    };

    header(&["Fault", "Seen by", &format!("Out, worst of {rounds}"), &format!("Back, worst of {rounds}")]);
    for (kind, card, seen_by) in FAULTS {
        let (mut out, mut back) = (0f64, 0f64);
        for _ in 0..rounds {
            out = out.max(seconds_until("fault", &[card, kind], all - 1));
            driver.wait_for_survey_after(kind);
            back = back.max(seconds_until("heal", &[card], all));
        }
        let show = |seconds: f64| format!("{seconds:.2} s, {:.2} periods", seconds / period as f64);
        println!("| `{kind}` on {card} | {seen_by} | {} | {} |", show(out), show(back));
    }
}
