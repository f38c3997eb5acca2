//! Keeps glibc's allocator from holding on to memory.
#![allow(unsafe_code)]

/// glibc's default, which it would raise for good after freeing one large block.
const OWN_MAPPING_FROM: i32 = 128 << 10;

/// Without this each thread keeps a heap of its own, and gpudra's are many and mostly idle.
pub(crate) fn keep_small() {
    for (parameter, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, OWN_MAPPING_FROM)] {
        // SAFETY: it takes two numbers, and no other thread has started yet.
        unsafe { libc::mallopt(parameter, value) };
    }
}
