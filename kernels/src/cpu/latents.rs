//! Weighted sums, rescaled guidance and TeaCache's distance.

use candle_core::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::Isa;
use super::simd::{load, vectors};
use crate::operand::Floats;
use crate::{Rescaled, Tensor};

pub(crate) fn mix(terms: &[(&Tensor, f32)]) -> Result<Tensor> {
    let like = terms[0].0;
    let mut sum = vec![0.0; like.elem_count()];
    for &(x, weight) in terms {
        sum.iter_mut().zip(Floats::dense(x)?.values()).for_each(|(sum, x)| *sum += x * weight);
    }
    Tensor::from_vec(sum, like.shape())
}

pub(crate) fn rescaled_guidance(op: Rescaled) -> Result<Tensor> {
    let (channels, height, width) = op.conditional.dims3()?;
    let patch = op.patch;
    let (c, u) = (Floats::dense(op.conditional)?, Floats::dense(op.unconditional)?);
    let (c, u) = (c.values(), u.values());
    let mut guided: Vec<f32> = c.iter().zip(u).map(|(c, u)| u + op.weight * (c - u)).collect();
    let offset = |i: usize| (i / (patch * patch) * height + i / patch % patch) * width + i % patch;
    let offsets: Vec<usize> = (0..channels * patch * patch).map(offset).collect();
    for top in (0..height).step_by(patch) {
        for corner in (top * width..(top + 1) * width).step_by(patch) {
            let length =
                |x: &[f32]| offsets.iter().map(|i| x[corner + i].powi(2)).sum::<f32>().sqrt();
            let factor = length(c) / length(&guided);
            offsets.iter().for_each(|i| guided[corner + i] *= factor);
        }
    }
    Tensor::from_vec(guided, op.conditional.shape())
}

/// Returns `[rows, 2]`: the sums of `|now − before|` and of `|before|`.
pub(crate) fn row_changes(isa: Isa, now: &Tensor, before: &Tensor) -> Result<Tensor> {
    let (rows, width) = now.dims2()?;
    let (new, old, mut sums) = (Floats::of(now)?, Floats::of(before)?, Vec::new());
    vectorized!(isa, simd => for row in 0..rows {
        let (mut change, mut size) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 0.0));
        for i in vectors(width) {
            let old = load(simd, old.row(row), i);
            change += (load(simd, new.row(row), i) - old).abs();
            size += old.abs();
        }
        sums.extend([change.reduce_sum(), size.reduce_sum()]);
    });
    Tensor::from_vec(sums, (rows, 2))
}
