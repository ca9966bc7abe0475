//! The most arithmetic that this machine can do, and how much the kernels have done, to judge them by.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use fearless_simd::prelude::*;

use super::Isa;

/// Independent accumulators, enough to hide the latency of two FMA units.
const CHAINS: usize = 12;
const ROUNDS: usize = 20_000_000;

static MULTIPLY_ADDS: AtomicU64 = AtomicU64::new(0);

pub(super) fn count(multiply_adds: usize) {
    MULTIPLY_ADDS.fetch_add(multiply_adds as u64, Relaxed);
}

/// The FLOPs of this process's linear layers and unmasked attention so far, without skipped work.
pub fn counted_flops() -> u64 {
    2 * MULTIPLY_ADDS.load(Relaxed)
}

/// The f32 FLOP/s of all the pool's threads doing nothing but fused multiply-adds.
pub fn fma_peak(isa: Isa) -> f64 {
    let attempt = |_| {
        let start = Instant::now();
        let operations = rayon::broadcast(|_| vectorized!(isa, simd => spin(simd)));
        operations.iter().sum::<f64>() / start.elapsed().as_secs_f64()
    };
    (0..10).map(attempt).fold(0.0, f64::max)
}

#[inline(always)]
fn spin<S: Simd>(simd: S) -> f64 {
    let (factor, term) = black_box((S::f32s::splat(simd, 0.5), S::f32s::splat(simd, 1.0)));
    let mut sums = black_box([term; CHAINS]);
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = sum.mul_add_precise(factor, term);
        }
    }
    black_box(sums);
    (2 * ROUNDS * CHAINS * S::f32s::LEN) as f64
}
