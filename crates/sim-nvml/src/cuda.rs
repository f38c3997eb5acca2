//! Enough of CUDA's driver interface to make a context, copy memory and run a small kernel. The codes are cuda.h's.
//!
//! The GPU's memory is one buffer of ours, and it holds one module.

use std::{
    env,
    ffi::{CStr, c_char},
    sync::Mutex,
};

use gpudra_model::lock;
use gpudra_sim_machine::{Card, Fault};

use crate::{
    ffi::{Code, Out, Result},
    ptx::Kernel,
    session,
};

const INVALID_VALUE: Code = 1;
const DEVICE_UNAVAILABLE: Code = 46;
const NO_DEVICE: Code = 100;
const ECC_UNCORRECTABLE: Code = 214;
const INVALID_PTX: Code = 218;
const JIT_COMPILER_NOT_FOUND: Code = 221;
const NOT_FOUND: Code = 500;
const LAUNCH_FAILED: Code = 719;
const SYSTEM_NOT_READY: Code = 802;
const NAMES: [(Code, &CStr); 9] = [
    (INVALID_VALUE, c"CUDA_ERROR_INVALID_VALUE"),
    (DEVICE_UNAVAILABLE, c"CUDA_ERROR_DEVICE_UNAVAILABLE"),
    (NO_DEVICE, c"CUDA_ERROR_NO_DEVICE"),
    (ECC_UNCORRECTABLE, c"CUDA_ERROR_ECC_UNCORRECTABLE"),
    (INVALID_PTX, c"CUDA_ERROR_INVALID_PTX"),
    (JIT_COMPILER_NOT_FOUND, c"CUDA_ERROR_JIT_COMPILER_NOT_FOUND"),
    (NOT_FOUND, c"CUDA_ERROR_NOT_FOUND"),
    (LAUNCH_FAILED, c"CUDA_ERROR_LAUNCH_FAILED"),
    (SYSTEM_NOT_READY, c"CUDA_ERROR_SYSTEM_NOT_READY"),
];
const MEMORY_ADDRESS: u64 = 1 << 32;

static MEMORY: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static MODULE: Mutex<Option<Kernel>> = Mutex::new(None);

fn fail_on(fault: Fault, code: Code) -> Result {
    let uuid = env::var("CUDA_VISIBLE_DEVICES").ok();
    let simulation = session::machine()?.now()?;
    let is_visible = |card: &&Card| {
        let mut uuids = card.instances.iter().copied().map(Some).chain([None]).map(|instance| card.uuid(instance));
        card.spec.nvidia.is_some() && uuid.as_ref().is_none_or(|uuid| uuids.any(|own| own == *uuid))
    };
    if simulation.state.cards.iter().find(is_visible).ok_or(NO_DEVICE)?.has(fault) { Err(code) } else { Ok(()) }
}

fn text(pointer: *const c_char) -> Result<String> {
    if pointer.is_null() {
        return Err(INVALID_VALUE);
    }
    // SAFETY: by CUDA's contract it is a C string.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// The real libcuda loads its compiler by this name. Only a copy that is loaded already counts, so that a real
/// driver on the machine that runs the simulator cannot stand in.
fn has_jit_compiler() -> bool {
    // SAFETY: the name is a C string, and with RTLD_NOLOAD no code runs.
    !unsafe { libc::dlopen(c"libnvidia-ptxjitcompiler.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null()
}

nvml! {
    fn cuGetErrorName([code: Code, name: Out<*const c_char>]) {
        name.set(NAMES.iter().find(|(known, _)| *known == code).ok_or(INVALID_VALUE)?.1.as_ptr())
    }

    fn cuInit([_flags: u32]) {
        session::init(0).map_err(|_| NO_DEVICE)?;
        fail_on(Fault::FabricDown, SYSTEM_NOT_READY)
    }

    fn cuDeviceGet([device: Out<i32>, ordinal: i32]) { device.set(ordinal) }

    fn cuCtxCreate_v2([context: Out<usize>, _flags: u32, _device: i32]) {
        fail_on(Fault::Busy, DEVICE_UNAVAILABLE).and_then(|()| context.set(1))
    }

    fn cuCtxSynchronize() { Ok(()) }

    fn cuMemAlloc_v2([address: Out<u64>, bytes: usize]) {
        *lock(&MEMORY) = vec![0; bytes];
        address.set(MEMORY_ADDRESS)
    }

    fn cuMemcpyHtoD_v2([_to: u64, from: Out<u8>, bytes: usize]) {
        let mut memory = lock(&MEMORY);
        let mut memory = memory.get_mut(..bytes).ok_or(INVALID_VALUE)?.iter_mut().enumerate();
        memory.try_for_each(|(index, byte)| from.at(index).edit(|source| *byte = *source))
    }

    fn cuMemcpyDtoH_v2([to: Out<u8>, _from: u64, bytes: usize]) {
        fail_on(Fault::Ecc, ECC_UNCORRECTABLE)?;
        lock(&MEMORY).get(..bytes).ok_or(INVALID_VALUE)?.iter().enumerate().try_for_each(|(index, &byte)| to.at(index).set(byte))
    }

    fn cuModuleLoadData([module: Out<usize>, source: *const c_char]) {
        if !has_jit_compiler() {
            return Err(JIT_COMPILER_NOT_FOUND);
        }
        *lock(&MODULE) = Some(Kernel::parse(&text(source)?).ok_or(INVALID_PTX)?);
        module.set(1)
    }

    fn cuModuleGetFunction([function: Out<usize>, _module: usize, name: *const c_char]) {
        let name = text(name)?;
        lock(&MODULE).as_ref().filter(|kernel| kernel.name == name).ok_or(NOT_FOUND)?;
        function.set(1)
    }

    fn cuLaunchKernel([
        _function: usize, _grid_x: u32, _grid_y: u32, _grid_z: u32, block_x: u32, _block_y: u32, _block_z: u32,
        _shared_bytes: u32, _stream: usize, parameters: Out<Out<u64>>, _extra: usize
    ]) {
        let parameter = parameters.edit(|first| first.edit(|value| *value))??;
        let module = lock(&MODULE);
        let kernel = module.as_ref().ok_or(INVALID_VALUE)?;
        let mut memory = lock(&MEMORY);
        (0..block_x).try_for_each(|thread| kernel.run(thread, parameter, MEMORY_ADDRESS, &mut memory).ok_or(LAUNCH_FAILED))
    }
}
