//! Group norm, reduced to a scale and a shift for each channel.

use candle_core::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::Isa;
use super::simd::{Fma, load, store, vectors};
use crate::operand::Floats;
use crate::{GroupNorm, Tensor};

/// Pixels are summed in f32 in runs of this many, then the runs in order in f64. Threads take
/// whole runs, so their number cannot show.
const RUN_PIXELS: usize = 128;

pub(super) struct Affine {
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
}

pub(crate) fn run(isa: Isa, x: &Tensor, op: GroupNorm) -> Result<Tensor> {
    let channels = x.dim(1)?;
    let mut values = Floats::dense(x)?.values().to_vec();
    let Affine { scale, shift } = affine(isa, &values, op)?;
    values.par_chunks_mut(RUN_PIXELS * channels).for_each(|run| {
        vectorized!(isa, simd => for pixel in run.chunks_mut(channels) {
            for i in vectors(channels) {
                let x = load(simd, pixel, i);
                store(x.fma(load(simd, &scale, i), load(simd, &shift, i)), pixel, i);
            }
        })
    });
    Tensor::from_vec(values, x.shape())
}

pub(super) fn affine(isa: Isa, image: &[f32], op: GroupNorm) -> Result<Affine> {
    let (weight, bias) = (Floats::dense(op.weight)?, Floats::dense(op.bias)?);
    let channels = op.weight.elem_count();
    let group_width = channels / op.groups;
    let runs: Vec<Vec<(f64, f64)>> = image
        .par_chunks(RUN_PIXELS * channels)
        .map(|run| vectorized!(isa, simd => moments(simd, run, channels, group_width)))
        .collect();

    let count = (image.len() / op.groups) as f64;
    let mut affine = Affine { scale: Vec::new(), shift: Vec::new() };
    for group in 0..op.groups {
        let mean = runs.iter().map(|run| run[group].0).sum::<f64>() / count;
        let variance = runs.iter().map(|run| run[group].1).sum::<f64>() / count - mean * mean;
        let factor = match variance.is_finite() {
            true => (variance.max(0.0) + f64::from(op.eps)).sqrt().recip(),
            false => f64::NAN,
        };
        for channel in group * group_width..(group + 1) * group_width {
            let scale = f64::from(weight.values()[channel]) * factor;
            affine.scale.push(scale as f32);
            affine.shift.push((f64::from(bias.values()[channel]) - mean * scale) as f32);
        }
    }
    Ok(affine)
}

/// Each group's sum and sum of squares over a run of pixels.
#[inline(always)]
fn moments<S: Simd>(simd: S, run: &[f32], channels: usize, group_width: usize) -> Vec<(f64, f64)> {
    let pixels = (run.len() / channels) as f64;
    let mut groups = vec![(0.0, 0.0); channels / group_width];
    for i in vectors(channels) {
        // Measured from the first pixel, a small spread survives a large mean.
        let origin = load(simd, &run[..channels], i);
        let (mut sums, mut squares) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 0.0));
        for pixel in run.chunks_exact(channels) {
            let offset = load(simd, pixel, i) - origin;
            sums += offset;
            squares = offset.fma(offset, squares);
        }
        let lanes = origin.to_array().into_iter().zip(sums.to_array()).zip(squares.to_array());
        for (channel, ((origin, sum), square)) in (i..channels).zip(lanes) {
            let (origin, sum) = (f64::from(origin), f64::from(sum));
            let group = &mut groups[channel / group_width];
            group.0 += sum + pixels * origin;
            group.1 += f64::from(square) + origin * (2.0 * sum + pixels * origin);
        }
    }
    groups
}
