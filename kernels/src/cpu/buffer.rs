//! Working memory, and outputs that several threads fill at once.

use std::ops::{Deref, DerefMut, Range};

use super::LANES;
use super::simd::prefetch;

/// Zeroed floats that start on a cache line, so that no vector straddles two.
pub(super) struct Aligned {
    values: Vec<f32>,
    range: Range<usize>,
}

impl Aligned {
    pub fn zeros(length: usize) -> Self {
        let values = vec![0.0; length + LANES];
        let start = values.as_ptr().align_offset(LANES * size_of::<f32>()).min(LANES);
        Self { values, range: start..start + length }
    }
}

impl Deref for Aligned {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.values[self.range.clone()]
    }
}

impl DerefMut for Aligned {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.range.clone()]
    }
}

/// An output whose tasks own interleaved parts, such as columns, which no safe split expresses.
/// It starts uninitialised, since clearing it would be a whole pass through memory on one thread.
pub(super) struct Output {
    values: Vec<f32>,
    start: *mut f32,
    length: usize,
}

// SAFETY: the only shared access is through `write`, whose callers promise not to overlap.
unsafe impl Sync for Output {}

impl Output {
    pub fn new(length: usize) -> Self {
        let mut values = Vec::with_capacity(length);
        Self { start: values.as_mut_ptr(), values, length }
    }

    /// # Safety
    /// No other thread may write any of the same elements.
    #[inline(always)]
    pub unsafe fn write(&self, offset: usize, values: &[f32]) {
        assert!(offset <= self.length && values.len() <= self.length - offset);
        // SAFETY: the range lies in the allocation, and the caller has it alone.
        unsafe { self.start.add(offset).copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }

    pub fn prefetch(&self, offset: usize) {
        prefetch(self.start.wrapping_add(offset));
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn into_values(mut self) -> Vec<f32> {
        // SAFETY: the capacity is at least `length`, and the caller has initialised that much.
        unsafe { self.values.set_len(self.length) };
        self.values
    }
}
