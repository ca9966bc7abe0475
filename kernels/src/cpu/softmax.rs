//! FlashAttention's online softmax for a block of queries, over one block of keys at a time.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::buffer::Aligned;
use super::gemm::Gemm;
use super::simd::Fma;
use super::{Isa, LANES, math};

pub(super) struct OnlineSoftmax {
    head_dim: usize,
    scores: Aligned,
    /// A vector more than a block of keys, so that rows of scores fall in different cache sets.
    score_stride: usize,
    acc: Aligned,
    acc_stride: usize,
    row_max: Vec<f32>,
    row_sum: Vec<f32>,
}

impl OnlineSoftmax {
    pub fn new(rows: usize, keys: usize, head_dim: usize) -> Self {
        let score_stride = keys + LANES;
        let acc_stride = head_dim.next_multiple_of(LANES);
        let scores = Aligned::zeros(rows * score_stride);
        let acc = Aligned::zeros(rows * acc_stride);
        Self {
            head_dim,
            scores,
            score_stride,
            acc,
            acc_stride,
            row_max: vec![f32::MIN; rows],
            row_sum: vec![0.0; rows],
        }
    }

    pub fn reset(&mut self) {
        self.row_max.fill(f32::MIN);
        self.row_sum.fill(0.0);
        self.acc.fill(0.0);
    }

    pub fn score(&mut self, isa: Isa, gemm: &Gemm<f32>) {
        gemm.write(isa, &mut self.scores, self.score_stride);
    }

    /// Turns the `visible` of a row's `count` scores into weights and the others into zeros, and
    /// rescales the row's accumulator to match. `offsets` gives the bias of sixteen scores.
    #[inline(always)]
    pub fn update<S: Simd>(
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
        let mut maxima = f32x16::splat(simd, self.row_max[row]);
        for (vector, lanes) in scores.iter_mut().enumerate() {
            let offsets = offsets(vector * LANES).unwrap_or(f32x16::splat(simd, 0.0));
            let score = f32x16::load_array_ref(simd, lanes).fma(scale, offsets);
            maxima = maxima.max(score);
            score.store_array(lanes);
        }
        let max = maxima.reduce_max();
        let mut total = f32x16::splat(simd, 0.0);
        for lanes in scores {
            let weight = math::exp(f32x16::load_array_ref(simd, lanes) - max);
            total += weight;
            weight.store_array(lanes);
        }
        let rescale = math::exp(f32x16::splat(simd, self.row_max[row] - max));
        self.row_max[row] = max;
        self.row_sum[row] = self.row_sum[row] * rescale[0] + total.reduce_sum();
        let acc = &mut self.acc[row * self.acc_stride..][..self.acc_stride];
        for lanes in acc.as_chunks_mut().0 {
            (f32x16::load_array_ref(simd, lanes) * rescale).store_array(lanes);
        }
    }

    /// Adds `P·V` for `count` keys to the accumulators.
    pub fn accumulate_values(
        &mut self,
        isa: Isa,
        rows: usize,
        count: usize,
        strips: &[f32],
        strip_stride: usize,
    ) {
        let pv = Gemm {
            a: &self.scores,
            lda: self.score_stride,
            m: rows,
            k: count,
            strips,
            strip_stride,
            strip_count: self.acc_stride / LANES,
            accumulate: true,
            prefetch_next: None,
        };
        pv.write(isa, &mut self.acc, self.acc_stride);
    }

    pub fn finish(&mut self, row: usize) -> &[f32] {
        let factor = self.row_sum[row].recip();
        let acc = &mut self.acc[row * self.acc_stride..][..self.head_dim];
        acc.iter_mut().for_each(|value| *value *= factor);
        acc
    }
}
