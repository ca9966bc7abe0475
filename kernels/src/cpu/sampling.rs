//! Sampling without a sort: the filters come to one cut-off, which is found by bisection.

use std::borrow::Cow;

use candle_core::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::simd::{load, store, vectors};
use super::{Isa, LANES, math};
use crate::operand::Floats;
use crate::{Choice, Filter, SampleRequest, SampledToken, Tensor, TokenMask};

/// Weights are summed in f32 within runs of this many, and the runs in f64.
const RUN: usize = 16 * LANES;

pub(crate) fn run(
    isa: Isa,
    logits: &Tensor,
    requests: &[SampleRequest],
) -> Result<Vec<SampledToken>> {
    let logits = Floats::of(logits)?;
    Ok(requests.par_iter().map(|request| sample(isa, logits.row(request.row), request)).collect())
}

fn sample(isa: Isa, logits: &[f32], request: &SampleRequest) -> SampledToken {
    let mut logits = Cow::Borrowed(logits);
    if let Some(mask) = &request.allowed {
        apply_mask(logits.to_mut(), mask);
    }
    for adjustment in request.adjustments.iter() {
        logits.to_mut()[adjustment.token as usize] =
            adjustment.apply(logits[adjustment.token as usize]);
    }
    let (logits, mut weights) = (&*logits, vec![0.0; logits.len()]);
    let max = vectorized!(isa, simd => {
        let (whole, rest) = logits.as_chunks();
        let mut maxima = f32x16::splat(simd, rest.iter().copied().fold(f32::MIN, f32::max));
        for lanes in whole {
            maxima = maxima.max(f32x16::load_array_ref(simd, lanes));
        }
        let max = maxima.reduce_max();
        for i in vectors(logits.len()) {
            store(math::exp((load(simd, logits, i) - max) / request.temperature), &mut weights, i);
        }
        max
    });
    let total = above(isa, &weights, 0.0).0;
    let argmax = || logits.iter().position(|&logit| logit == max).unwrap_or(0);
    let token = match request.choice {
        Choice::Given(token) => token as usize,
        Choice::Greedy => argmax(),
        Choice::Random(uniform, filter) => {
            pick(isa, &weights, find_threshold(isa, &weights, total, filter), uniform)
                .unwrap_or_else(argmax)
        }
    };
    let log_total = libm::log(total) as f32;
    let log_prob = |token: usize| (logits[token] - max) / request.temperature - log_total;
    let top = top(logits, request.top);
    SampledToken {
        token: token as u32,
        log_prob: log_prob(token),
        asked: request.asked.iter().map(|&token| log_prob(token as usize)).collect(),
        top: top.into_iter().map(|token| (token as u32, log_prob(token))).collect(),
    }
}

fn apply_mask(logits: &mut [f32], mask: &TokenMask) {
    for (logits, &word) in logits.chunks_mut(32).zip(mask.0.iter()) {
        // A grammar mostly allows nearly all tokens, or nearly none.
        if word == 0 {
            logits.fill(f32::NEG_INFINITY);
            continue;
        }
        let mut banned = !word;
        while let Some(logit) = logits.get_mut(banned.trailing_zeros() as usize) {
            *logit = f32::NEG_INFINITY;
            banned &= banned - 1;
        }
    }
}

/// The sum and the number of the weights above `threshold`. A NaN is among them.
fn above(isa: Isa, weights: &[f32], threshold: f32) -> (f64, usize) {
    vectorized!(isa, simd => {
        let [zero, one] = [f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0)];
        let mut total = 0.0;
        let mut count = zero;
        for run in weights.chunks(RUN) {
            let mut sum = zero;
            for i in vectors(run.len()) {
                let weight = load(simd, run, i);
                sum += weight.simd_le(threshold).select(zero, weight);
                count += weight.simd_le(threshold).select(zero, one);
            }
            total += f64::from(sum.reduce_sum());
        }
        (total, count.reduce_sum() as usize)
    })
}

/// The tokens that the filter keeps are those whose weights are above this. The likeliest's is 1.
fn find_threshold(isa: Isa, weights: &[f32], total: f64, filter: Filter) -> f32 {
    let Filter { top_k, top_p, min_p } = filter;
    // Positive floats are in the order of their bits.
    let (mut dropped, mut kept) = (min_p.to_bits().saturating_sub(1), 1f32.to_bits());
    while (top_k < weights.len() || top_p < 1.0) && dropped + 1 < kept {
        let middle = dropped.midpoint(kept);
        let (mass, count) = above(isa, weights, f32::from_bits(middle));
        let is_kept = count < top_k && mass <= f64::from(top_p) * total;
        if is_kept { kept = middle } else { dropped = middle }
    }
    f32::from_bits(dropped)
}

fn pick(isa: Isa, weights: &[f32], threshold: f32, uniform: f64) -> Option<usize> {
    let mut left = uniform * above(isa, weights, threshold).0;
    for (index, run) in weights.chunks(RUN).enumerate() {
        let mass = above(isa, run, threshold).0;
        if left < mass {
            // Summed one by one, the run may fall a rounding short. Its last token is then taken.
            let kept = (index * RUN..).zip(run).filter(|(_, weight)| **weight > threshold);
            let reached = kept.take_while(|(_, weight)| {
                let is_reached = left >= 0.0;
                left -= f64::from(**weight);
                is_reached
            });
            return reached.last().map(|(token, _)| token);
        }
        left -= mass;
    }
    None
}

fn top(logits: &[f32], count: usize) -> Vec<usize> {
    let mut best: Vec<usize> = Vec::with_capacity(count + 1);
    for (token, &logit) in logits.iter().enumerate().take_while(|_| count > 0) {
        if best.len() < count || logit > logits[best[count - 1]] {
            best.insert(best.partition_point(|&other| logits[other] >= logit), token);
            best.truncate(count);
        }
    }
    best
}
