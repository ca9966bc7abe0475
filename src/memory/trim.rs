//! Making the allocators give back what they keep for reuse.

/// Hands what this thread's allocator is only keeping for reuse back to the system. The command
/// has mimalloc; a program that uses the library may have either.
pub fn trim_allocators() {
    // SAFETY: neither call has a precondition.
    unsafe {
        libmimalloc_sys::mi_collect(true);
        #[cfg(target_env = "gnu")]
        libc::malloc_trim(0);
    }
}

/// A huge page is resident whole, but mimalloc gives back only the parts that it handed out, which
/// leaves a thirtieth of the weights' size behind. Allocating and freeing all free space releases the rest.
pub fn release_huge_pages() {
    use libmimalloc_sys::{mi_collect, mi_free, mi_malloc, mi_process_info};
    /// Two of mimalloc's chunks, less a header.
    const BLOCK: usize = (64 << 20) - (128 << 10);
    let mut peak = 0;
    let null = std::ptr::null_mut();
    // SAFETY: outputs may be null, and each block is freed once and never used.
    unsafe {
        mi_process_info(null, null, null, null, &raw mut peak, null, null, null);
        let blocks: Vec<_> = (0..peak.div_ceil(BLOCK)).map(|_| mi_malloc(BLOCK)).collect();
        blocks.into_iter().for_each(|block| mi_free(block));
        mi_collect(true);
    }
}

/// mimalloc keeps freed blocks for a while, since faulting them in again slows every step. Under a tight
/// budget, those of many sizes add up to more than the budget itself.
pub fn purge_eagerly_under(budget: f64) {
    const TIGHT_BYTES: f64 = (2u64 << 30) as f64;
    /// `mi_option_purge_delay`, in ms.
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    if budget < TIGHT_BYTES {
        // SAFETY: the call stores one word, and either value is valid for a thread that reads it meanwhile.
        unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, 0) };
    }
}
