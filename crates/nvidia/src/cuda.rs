//! A small real workload, through CUDA's driver interface. The end of its process frees what it makes.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem::ManuallyDrop,
    path::Path,
    ptr,
};

use libloading::{Library, Symbol};

/// It is PTX, so the driver has to compile it, as it does for any program that has no code for the GPU at hand.
const KERNEL: &str = concat!(include_str!("cuda/check.ptx"), "\0");
const KERNEL_NAME: &CStr = c"triple_and_add_index";
const THREADS: u32 = 256;
/// One MiB.
const NUMBERS: u32 = 1 << 18;

type Handle = *mut c_void;
type Result<T> = std::result::Result<T, CudaError>;

/// Why the workload failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CudaError {
    /// libcuda cannot be loaded, or lacks a function.
    #[error(transparent)]
    Library(#[from] libloading::Error),
    #[error("{function} gave CUDA error {code}, {}", .name.as_deref().unwrap_or("which has no name"))]
    Call { function: &'static str, code: i32, name: Option<String> },
    #[error("the bytes came back changed")]
    ChangedBytes,
    #[error("a kernel ran, and its results are wrong")]
    WrongResults,
}

/// Makes a context on the first visible GPU, and copies a pattern there and back.
pub(crate) fn copy_pattern(libcuda: &Path) -> Result<()> {
    Cuda::start(libcuda)?.store_pattern().map(drop)
}

/// Copies a pattern to the first visible GPU and back, then runs a kernel on it and checks the results.
pub fn run_kernel(libcuda: &Path) -> Result<()> {
    let cuda = Cuda::start(libcuda)?;
    let address = cuda.store_pattern()?;
    cuda.launch(cuda.compile()?, address)?;
    let expected =
        (0..).zip(pattern()).map(|(index, number)| if index < THREADS { number * 3 + index } else { number });
    if expected.eq(cuda.read(address)?) { Ok(()) } else { Err(CudaError::WrongResults) }
}

fn pattern() -> Vec<u32> {
    (1..=251).cycle().take(NUMBERS as usize).collect()
}

/// libcuda starts threads of its own, which must not lose their code, so it is never unloaded.
struct Cuda(ManuallyDrop<Library>);

impl Cuda {
    fn start(libcuda: &Path) -> Result<Self> {
        // SAFETY: loading runs the library's initialisers. It is the host's own driver, which we have to trust.
        let cuda = Self(ManuallyDrop::new(unsafe { Library::new(libcuda) }?));
        let mut device = 0;
        let mut context = ptr::null_mut();
        // SAFETY: the signatures are cuda.h's, and each pointer is to a live value of its type.
        unsafe {
            cuda.call("cuInit", |init: &unsafe extern "C" fn(c_uint) -> c_int| init(0))?;
            cuda.call("cuDeviceGet", |get: &unsafe extern "C" fn(*mut c_int, c_int) -> c_int| get(&raw mut device, 0))?;
            cuda.call("cuCtxCreate_v2", |create: &unsafe extern "C" fn(*mut Handle, c_uint, c_int) -> c_int| {
                create(&raw mut context, 0, device)
            })?;
        }
        Ok(cuda)
    }

    /// Gives the pattern's address on the GPU, once it has come back from there unchanged.
    fn store_pattern(&self) -> Result<u64> {
        let sent = pattern();
        let bytes = size_of_val(&sent[..]);
        let mut address = 0;
        // SAFETY: the signatures are cuda.h's, `address` is live, and both buffers have `bytes` bytes.
        unsafe {
            self.call("cuMemAlloc_v2", |allocate: &unsafe extern "C" fn(*mut u64, usize) -> c_int| {
                allocate(&raw mut address, bytes)
            })?;
            self.call("cuMemcpyHtoD_v2", |copy: &unsafe extern "C" fn(u64, *const u32, usize) -> c_int| {
                copy(address, sent.as_ptr(), bytes)
            })?;
        }
        if self.read(address)? == sent { Ok(address) } else { Err(CudaError::ChangedBytes) }
    }

    fn read(&self, address: u64) -> Result<Vec<u32>> {
        let mut numbers = vec![0; NUMBERS as usize];
        let bytes = size_of_val(&numbers[..]);
        // SAFETY: the signature is cuda.h's, and both buffers have `bytes` bytes.
        unsafe {
            self.call("cuMemcpyDtoH_v2", |copy: &unsafe extern "C" fn(*mut u32, u64, usize) -> c_int| {
                copy(numbers.as_mut_ptr(), address, bytes)
            })?;
        }
        Ok(numbers)
    }

    fn compile(&self) -> Result<Handle> {
        let mut module = ptr::null_mut();
        let mut kernel = ptr::null_mut();
        // SAFETY: the signatures are cuda.h's, both texts end with a zero, and both handles are live.
        unsafe {
            self.call("cuModuleLoadData", |load: &unsafe extern "C" fn(*mut Handle, *const u8) -> c_int| {
                load(&raw mut module, KERNEL.as_ptr())
            })?;
            self.call(
                "cuModuleGetFunction",
                |get: &unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int| {
                    get(&raw mut kernel, module, KERNEL_NAME.as_ptr())
                },
            )?;
        }
        Ok(kernel)
    }

    fn launch(&self, kernel: Handle, mut address: u64) -> Result<()> {
        /// The kernel, the grid, the block, the shared memory, the stream, the parameters, and extra options.
        type Launch = unsafe extern "C" fn(
            Handle,
            c_uint,
            c_uint,
            c_uint,
            c_uint,
            c_uint,
            c_uint,
            c_uint,
            Handle,
            *mut *mut u64,
            Handle,
        ) -> c_int;
        let mut parameters = [&raw mut address];
        // SAFETY: the signatures are cuda.h's. The kernel has one parameter, and its threads stay within the pattern.
        unsafe {
            self.call("cuLaunchKernel", |launch: &Launch| {
                launch(kernel, 1, 1, 1, THREADS, 1, 1, 0, ptr::null_mut(), parameters.as_mut_ptr(), ptr::null_mut())
            })?;
            self.call("cuCtxSynchronize", |wait: &unsafe extern "C" fn() -> c_int| wait())
        }
    }

    /// # Safety
    /// `F` must be the signature of the function with that name.
    unsafe fn call<F>(&self, name: &'static str, call: impl FnOnce(&F) -> c_int) -> Result<()> {
        // SAFETY: the caller vouches for the signature.
        let function: Symbol<F> = unsafe { self.0.get(name.as_bytes()) }?;
        match call(&function) {
            0 => Ok(()),
            code => Err(CudaError::Call { function: name, code, name: self.error_name(code) }),
        }
    }

    fn error_name(&self, code: c_int) -> Option<String> {
        let mut name = ptr::null();
        // SAFETY: the signature is cuda.h's. When the call succeeds, it points `name` at a static C string.
        unsafe {
            let get: Symbol<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int> =
                self.0.get(b"cuGetErrorName").ok()?;
            (get(code, &raw mut name) == 0 && !name.is_null())
                .then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }
}
