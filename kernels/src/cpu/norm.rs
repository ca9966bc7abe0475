//! Layer and RMS norm with modulation or RoPE, a row at a time while it is in L1.

use candle_core::Result;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::elementwise::by_rows;
use super::simd::{Fma, load, store, vectors};
use super::{Isa, math};
use crate::operand::Floats;
use crate::{Norm, NormKind, Tensor};

pub(crate) fn run(isa: Isa, x: &Tensor, op: Norm) -> Result<Tensor> {
    let width = x.dim(1)?.max(1);
    let input = Floats::of(x)?;
    let weight = op.weight.map(Floats::dense).transpose()?;
    let bias = op.bias.map(Floats::dense).transpose()?;
    let (weight, bias) = (weight.as_ref().map(Floats::values), bias.as_ref().map(Floats::values));
    let modulation = match op.modulation {
        Some(modulation) => Some((modulation.shift.borrow()?, modulation.scale.borrow()?)),
        None => None,
    };
    let cos_sin = op.rope.map(Floats::dense).transpose()?;
    let rows_per_token = op.rope.map_or(1, |cos_sin| x.dims()[0] / cos_sin.dims()[0]);
    by_rows(x, |first, rows| {
        vectorized!(isa, simd => for (row, y) in (first..).zip(rows.chunks_mut(width)) {
            let factor = centre(simd, input.row(row), y, op);
            let modulation = modulation.as_ref().map(|(shift, scale)| (shift.row(row), scale.row(row)));
            for i in vectors(width) {
                let mut value = load(simd, y, i) * factor;
                if let Some(weight) = weight {
                    value *= load(simd, weight, i);
                }
                if let Some(bias) = bias {
                    value += load(simd, bias, i);
                }
                if let Some((shift, scale)) = modulation {
                    value = value.fma(load(simd, scale, i) + 1.0, load(simd, shift, i));
                }
                if let Some(activation) = op.activation {
                    value = math::activate(value, activation);
                }
                store(value, y, i);
            }
            if let Some(cos_sin) = &cos_sin {
                rotate(y, cos_sin.row(row / rows_per_token));
            }
        })
    })
}

#[inline(always)]
fn rotate(heads: &mut [f32], cos_sin: &[f32]) {
    for head in heads.chunks_mut(cos_sin.len()) {
        for ([x, y], [cosine, sine]) in head.as_chunks_mut().0.iter_mut().zip(cos_sin.as_chunks().0)
        {
            (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
        }
    }
}

/// Writes `x` less its mean to `centred`, and returns the factor that gives it unit variance.
#[inline(always)]
fn centre<S: Simd>(simd: S, x: &[f32], centred: &mut [f32], op: Norm) -> f32 {
    let mut sum = f32x16::splat(simd, 0.0);
    if op.kind == NormKind::Layer {
        for i in vectors(x.len()) {
            sum += load(simd, x, i);
        }
    }
    let mean = sum.reduce_sum() / x.len() as f32;
    let mut squares = f32x16::splat(simd, 0.0);
    for i in vectors(x.len()) {
        store(load(simd, x, i) - mean, centred, i);
        // Loaded again so that lanes past the row's end are zero, not minus the mean.
        let value = load(simd, centred, i);
        squares = value.fma(value, squares);
    }
    let variance = squares.reduce_sum() / x.len() as f32;
    // An overflowed variance would turn the row into zeros and hide the fault.
    if variance.is_finite() { (variance + op.eps).sqrt().recip() } else { f32::NAN }
}
