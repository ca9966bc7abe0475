//! The running softmax of a block of queries, which meets its keys a block at a time.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::buffer::Aligned;
use super::gemm::Product;
use super::{Isa, LANES, math};

pub(super) struct Running {
    width: usize,
    scores: Aligned,
    /// A vector more than a block of keys, so that rows of scores fall in different cache sets.
    score_stride: usize,
    mixed: Aligned,
    mixed_stride: usize,
    peaks: Vec<f32>,
    totals: Vec<f32>,
}

impl Running {
    pub fn new(rows: usize, keys: usize, width: usize) -> Self {
        let (score_stride, mixed_stride) = (keys + LANES, width.next_multiple_of(LANES));
        let (scores, mixed) =
            (Aligned::zeros(rows * score_stride), Aligned::zeros(rows * mixed_stride));
        Self {
            width,
            scores,
            score_stride,
            mixed,
            mixed_stride,
            peaks: vec![f32::MIN; rows],
            totals: vec![0.0; rows],
        }
    }

    pub fn reset(&mut self) {
        self.peaks.fill(f32::MIN);
        self.totals.fill(0.0);
        self.mixed.fill(0.0);
    }

    pub fn score(&mut self, isa: Isa, product: &Product<f32>) {
        product.write(isa, &mut self.scores, self.score_stride);
    }

    /// Turns the `visible` of a row's `count` scores into weights and the others into zeros, and
    /// rescales what the row has mixed so far to match. `offsets` gives what is added to sixteen.
    #[inline(always)]
    pub fn weigh<S: Simd>(
        &mut self,
        simd: S,
        row: usize,
        [visible, count]: [usize; 2],
        scale: f32,
        offsets: impl Fn(usize) -> Option<f32x16<S>>,
    ) {
        let scores = &mut self.scores[row * self.score_stride..][..count.next_multiple_of(LANES)];
        scores[visible..].fill(f32::NEG_INFINITY);
        let scores = scores.as_chunks_mut().0;
        let mut peaks = f32x16::splat(simd, self.peaks[row]);
        for (vector, lanes) in scores.iter_mut().enumerate() {
            let offsets = offsets(vector * LANES).unwrap_or(f32x16::splat(simd, 0.0));
            let score = f32x16::load_array_ref(simd, lanes).mul_add_precise(scale, offsets);
            peaks = peaks.max(score);
            score.store_array(lanes);
        }
        let peak = peaks.reduce_max();
        let mut total = f32x16::splat(simd, 0.0);
        for lanes in scores {
            let weight = math::exp(f32x16::load_array_ref(simd, lanes) - peak);
            total += weight;
            weight.store_array(lanes);
        }
        let decay = math::exp(f32x16::splat(simd, self.peaks[row] - peak));
        self.peaks[row] = peak;
        self.totals[row] = self.totals[row] * decay[0] + total.reduce_sum();
        let mixed = &mut self.mixed[row * self.mixed_stride..][..self.mixed_stride];
        for lanes in mixed.as_chunks_mut().0 {
            (f32x16::load_array_ref(simd, lanes) * decay).store_array(lanes);
        }
    }

    /// Adds `count` keys' values, by their weights.
    pub fn mix(
        &mut self,
        isa: Isa,
        rows: usize,
        count: usize,
        strips: &[f32],
        strip_stride: usize,
    ) {
        let mixing = Product {
            left: &self.scores,
            left_stride: self.score_stride,
            rows,
            depth: count,
            strips,
            strip_stride,
            strip_count: self.mixed_stride / LANES,
            accumulate: true,
            upcoming: None,
        };
        mixing.write(isa, &mut self.mixed, self.mixed_stride);
    }

    pub fn finish(&mut self, row: usize) -> &[f32] {
        let factor = self.totals[row].recip();
        let mixed = &mut self.mixed[row * self.mixed_stride..][..self.width];
        mixed.iter_mut().for_each(|value| *value *= factor);
        mixed
    }
}
