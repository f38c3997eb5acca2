//! When an XID reaches a waiter.

use std::{fs, process::Command, ptr, thread};

use nvml_wrapper_sys::bindings::{self as sys, NvmlLib, nvmlDevice_t, nvmlEventSet_t};

const XIDS: u64 = sys::nvmlEventTypeXidCriticalError as u64;
/// Only a wait that must find nothing is this short.
const SHORT_MS: u32 = 200;
const LONG_MS: u32 = 60_000;
/// Long enough to register a GPU and raise an XID on it meanwhile.
const OVERLAP_MS: u32 = 3_000;

/// `raise_xid` is a command that takes a GPU's index and an XID.
pub(crate) fn delivery(nvml: &NvmlLib, gpus: [nvmlDevice_t; 2], raise_xid: &[&str]) {
    let raise = |gpu: &str, xid: &str| {
        assert!(Command::new(raise_xid[0]).args(&raise_xid[1..]).args([gpu, xid]).status().unwrap().success());
    };
    let mut set = ptr::null_mut();
    call!(nvml.nvmlEventSetCreate(&raw mut set)).done();
    // Another thread uses these, and may share numbers where it may not share pointers.
    let set = set as usize;
    let handles = gpus.map(|gpu| gpu as usize);
    let wait = |about: &str, timeout_ms| {
        let mut event = zeroed!(sys::nvmlEventData_t);
        let waited = call!(nvml.nvmlEventSetWait_v2(set as nvmlEventSet_t, &raw mut event, timeout_ms));
        let source = handles.iter().position(|&gpu| gpu == event.device as usize);
        (waited.about(about), (source, event.eventType, event.eventData))
    };
    let report = |(call, event): (crate::transcript::Call, _)| call.show(event);

    report(wait("on an empty set", SHORT_MS));
    raise("0", "13");
    call!(nvml.nvmlDeviceRegisterEvents(gpus[0], XIDS, set as nvmlEventSet_t)).done();
    report(wait("for an XID from before the registration", SHORT_MS));
    raise("0", "31");
    report(wait("for an XID from after it", LONG_MS));

    thread::scope(|scope| {
        let waiter = thread::Builder::new().name("waiter".into());
        let waiter = waiter.spawn_scoped(scope, || wait("that began before a GPU was registered", OVERLAP_MS)).unwrap();
        while !is_asleep("waiter") && !waiter.is_finished() {
            thread::yield_now();
        }
        call!(nvml.nvmlDeviceRegisterEvents(gpus[1], XIDS, set as nvmlEventSet_t)).about("during a wait").done();
        raise("1", "43");
        report(waiter.join().unwrap());
    });
    report(wait("that comes next", LONG_MS));
    call!(nvml.nvmlEventSetFree(set as nvmlEventSet_t)).done();
}

/// A thread sleeps only once its wait has begun.
fn is_asleep(name: &str) -> bool {
    let asleep = format!("({name}) S");
    let mut threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.any(|thread| fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(&asleep)))
}
