//! The allocator of the binary and of its benchmarks. The library leaves that choice to its user.

use std::alloc::{GlobalAlloc, Layout, System};

use mimalloc::MiMalloc;

/// Large blocks go to mimalloc, because the system's allocator unmaps them at once, and faulting
/// them in again for every activation costs a tenth of a step. Small blocks go to the system's,
/// because in mimalloc each could keep a 2 MB huge page resident while the engine sleeps.
struct BySize;

/// mimalloc gives anything larger pages of its own.
const MAX_SMALL_BYTES: usize = 512 << 10;

fn allocator(size: usize) -> &'static dyn GlobalAlloc {
    if size > MAX_SMALL_BYTES { &MiMalloc } else { &System }
}

// SAFETY: a block is always freed with the size that it has, so by the allocator that made it.
unsafe impl GlobalAlloc for BySize {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        unsafe { allocator(layout.size()).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { allocator(layout.size()).alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { allocator(layout.size()).dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: BySize = BySize;

/// To be called first. Each arena keeps some huge pages resident while the engine sleeps, so there
/// are few and large ones. Only address space is reserved.
pub fn configure() {
    /// `mi_option_arena_reserve`, in KiB.
    const ARENA_RESERVE: libmimalloc_sys::mi_option_t = 23;
    /// `mi_option_purge_delay`, in ms. Its default of a second is less than a large model's block
    /// takes, so each block's activations would be given back and faulted in again.
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    // SAFETY: no other thread is running yet.
    unsafe {
        libmimalloc_sys::mi_option_set(ARENA_RESERVE, 8 << 20);
        libmimalloc_sys::mi_option_set_default(PURGE_DELAY, 30_000);
    }
}
