//! From a whole GPU to a 1g.20gb and back, with each step also tried too early, too late and twice.

use std::ptr;

use nvml_wrapper_sys::bindings::{self as sys, NvmlLib, nvmlDevice_t, nvmlGpuInstance_t};

use crate::{
    readings,
    transcript::{struct_version, text},
};

/// The ids of 1g.20gb, 1g.10gb+me and 4g.40gb.
const DOUBLE_MEMORY: u32 = 15;
const WITH_MEDIA: u32 = 20;
const HALF: u32 = 5;

pub(crate) fn cycle(nvml: &NvmlLib, gpu: nvmlDevice_t) {
    println!("# MIG is off");
    layout(nvml, gpu);
    profiles(nvml, gpu);
    create(nvml, gpu, DOUBLE_MEMORY, 2, 2);

    println!("# MIG is on");
    switch(nvml, gpu, 1);
    switch(nvml, gpu, 1);
    switch(nvml, gpu, 7);
    layout(nvml, gpu);
    profiles(nvml, gpu);
    create(nvml, gpu, 99, 0, 1);

    println!("# It has a GPU instance");
    let instance = create(nvml, gpu, DOUBLE_MEMORY, 2, 2).expect("1g.20gb fits an empty GPU");
    create(nvml, gpu, DOUBLE_MEMORY, 2, 2);
    create(nvml, gpu, HALF, 0, 4);
    let media = create(nvml, gpu, WITH_MEDIA, 0, 1).expect("1g.10gb+me fits beside it");
    create(nvml, gpu, WITH_MEDIA, 1, 1);
    compute_profiles(nvml, media);
    call!(nvml.nvmlGpuInstanceDestroy(media)).done();
    layout(nvml, gpu);
    switch(nvml, gpu, 0);
    compute_profiles(nvml, instance);

    for profile in [0, 7] {
        println!("# It has a compute instance of profile {profile}");
        fill_and_empty(nvml, gpu, instance, profile);
    }
    call!(nvml.nvmlGpuInstanceDestroy(instance)).done();

    println!("# The largest instance");
    let whole = create(nvml, gpu, 0, 0, 8).expect("7g.80gb fits an empty GPU");
    compute_profiles(nvml, whole);
    call!(nvml.nvmlGpuInstanceDestroy(whole)).done();

    println!("# MIG is off again");
    switch(nvml, gpu, 0);
    layout(nvml, gpu);
}

fn switch(nvml: &NvmlLib, gpu: nvmlDevice_t, mode: u32) {
    let mut activation = 0;
    call!(nvml.nvmlDeviceSetMigMode(gpu, mode, &raw mut activation)).about(mode).show(activation);
}

fn create(nvml: &NvmlLib, gpu: nvmlDevice_t, profile: u32, start: u32, size: u32) -> Option<nvmlGpuInstance_t> {
    let placement = sys::nvmlGpuInstancePlacement_t { start, size };
    let mut instance = ptr::null_mut();
    let created =
        call!(nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile, &raw const placement, &raw mut instance));
    let instance = created.succeeded().then_some(instance);
    created.about(format!("profile {profile} at {start}+{size}")).done();
    instance
}

fn layout(nvml: &NvmlLib, gpu: nvmlDevice_t) {
    let mut current = 0;
    let mut pending = 0;
    let mut count = 0;
    call!(nvml.nvmlDeviceGetMigMode(gpu, &raw mut current, &raw mut pending)).show((current, pending));
    call!(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu, &raw mut count)).show(count);
    let mut device = ptr::null_mut();
    for index in [0, 6, 7] {
        call!(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index, &raw mut device)).about(index).done();
    }
    let mut instances = [ptr::null_mut(); 8];
    call!(nvml.nvmlDeviceGetGpuInstances(gpu, DOUBLE_MEMORY, instances.as_mut_ptr(), &raw mut count)).show(count);
    call!(nvml.nvmlDeviceGetGpuInstanceById(gpu, 0, instances.as_mut_ptr())).about("that no instance has").done();
}

fn profiles(nvml: &NvmlLib, gpu: nvmlDevice_t) {
    for index in (0..12).chain([31]) {
        let mut info = zeroed!(sys::nvmlGpuInstanceProfileInfo_t);
        let found = call!(nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, index, &raw mut info));
        let exists = found.succeeded();
        let size = (info.sliceCount, info.instanceCount, info.multiprocessorCount, info.memorySizeMB);
        let engines = [info.copyEngineCount, info.decoderCount, info.encoderCount, info.jpegCount, info.ofaCount];
        found.about(index).show((info.id, size, engines));
        if !exists {
            continue;
        }
        let mut named = zeroed!(sys::nvmlGpuInstanceProfileInfo_v2_t);
        named.version = struct_version::<sys::nvmlGpuInstanceProfileInfo_v2_t>(2);
        call!(nvml.nvmlDeviceGetGpuInstanceProfileInfoV(gpu, index, &raw mut named))
            .about(index)
            .show(text(&named.name));
        placements(nvml, gpu, info.id);
    }
    placements(nvml, gpu, DOUBLE_MEMORY);
    placements(nvml, gpu, 99);
    let mut unversioned = zeroed!(sys::nvmlGpuInstanceProfileInfo_v2_t);
    call!(nvml.nvmlDeviceGetGpuInstanceProfileInfoV(gpu, 0, &raw mut unversioned)).about("with no version").done();
}

fn placements(nvml: &NvmlLib, gpu: nvmlDevice_t, profile: u32) {
    let mut all = zeroed!([sys::nvmlGpuInstancePlacement_t; 8]);
    let mut count = 8;
    let listed =
        call!(nvml.nvmlDeviceGetGpuInstancePossiblePlacements_v2(gpu, profile, all.as_mut_ptr(), &raw mut count));
    let spans: Vec<_> = all.iter().take(count as usize).map(|placement| (placement.start, placement.size)).collect();
    listed.about(profile).show(spans);
}

fn compute_profiles(nvml: &NvmlLib, instance: nvmlGpuInstance_t) {
    for index in 0..10 {
        let mut info = zeroed!(sys::nvmlComputeInstanceProfileInfo_t);
        call!(nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, 0, &raw mut info))
            .about(index)
            .show((info.id, info.sliceCount, info.multiprocessorCount));
    }
}

fn fill_and_empty(nvml: &NvmlLib, gpu: nvmlDevice_t, instance: nvmlGpuInstance_t, profile: u32) {
    let mut part = ptr::null_mut();
    let mut spare = ptr::null_mut();
    call!(nvml.nvmlGpuInstanceCreateComputeInstance(instance, 2, &raw mut spare)).about("that is too large").done();
    call!(nvml.nvmlGpuInstanceCreateComputeInstance(instance, profile, &raw mut part)).done();
    call!(nvml.nvmlGpuInstanceCreateComputeInstance(instance, profile, &raw mut spare)).about("again").done();
    for listed in [0, 7, 2] {
        let mut parts = [ptr::null_mut(); 8];
        let mut count = 0;
        call!(nvml.nvmlGpuInstanceGetComputeInstances(instance, listed, parts.as_mut_ptr(), &raw mut count))
            .about(listed)
            .show(count);
    }

    let mut device = ptr::null_mut();
    call!(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0, &raw mut device)).about(0).done();
    mig_device(nvml, gpu, device);

    call!(nvml.nvmlGpuInstanceDestroy(instance)).about("before its compute instance").done();
    call!(nvml.nvmlComputeInstanceDestroy(part)).done();
}

fn mig_device(nvml: &NvmlLib, gpu: nvmlDevice_t, device: nvmlDevice_t) {
    readings::name_and_memory(nvml, device);
    let mut attributes = zeroed!(sys::nvmlDeviceAttributes_t);
    call!(nvml.nvmlDeviceGetAttributes_v2(device, &raw mut attributes)).show((
        attributes.multiprocessorCount,
        attributes.gpuInstanceSliceCount,
        attributes.computeInstanceSliceCount,
        attributes.memorySizeMB,
    ));
    call!(nvml.nvmlDeviceGetAttributes_v2(gpu, &raw mut attributes)).about("of the parent").done();

    let mut id = 0;
    call!(nvml.nvmlDeviceGetComputeInstanceId(device, &raw mut id)).show(id);
    call!(nvml.nvmlDeviceGetGpuInstanceId(gpu, &raw mut id)).about("of the parent").done();
    // The kernel picks the id, so only where it leads is compared.
    call!(nvml.nvmlDeviceGetGpuInstanceId(device, &raw mut id)).done();
    let mut instance = ptr::null_mut();
    call!(nvml.nvmlDeviceGetGpuInstanceById(gpu, id, &raw mut instance)).done();
    let mut info = zeroed!(sys::nvmlGpuInstanceInfo_t);
    call!(nvml.nvmlGpuInstanceGetInfo(instance, &raw mut info)).show((
        info.id == id,
        info.device == gpu,
        info.profileId,
        info.placement.start,
        info.placement.size,
    ));
}
