//! Vector `exp` and the activations built on it. They are our own polynomials, so that no
//! platform's maths library can show in a result.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16};

use super::simd::Fma;
use crate::Activation;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: f32x16<S>, highest_first: [f32; N]) -> f32x16<S> {
    let mut sum = f32x16::splat(x.simd, highest_first[0]);
    for &coefficient in &highest_first[1..] {
        sum = sum.fma(x, coefficient);
    }
    sum
}

/// `eˣ` for `x ≤ 88`, within two units in the last place. Below 1e-30 it is zero, which keeps
/// slow subnormal numbers out of the GEMMs that follow. NaN stays NaN.
#[inline(always)]
pub(super) fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding 1.5·2²³ leaves a rounded integer in the low bits; 127 more makes it an exponent.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 8] =
        [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let shifted = x.fma(LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    let rest = power.fma(-LN_2_LOW, power.fma(-LN_2_HIGH, x));
    let two_to_power: f32x16<S> = (shifted.bitcast::<u32x16<S>>() << 23).bitcast();
    x.simd_lt(-69.0).select(f32x16::splat(x.simd, 0.0), polynomial(rest, TAYLOR) * two_to_power)
}

/// `x / (1 + e^minus_gate)`.
#[inline(always)]
fn gated<S: Simd>(x: f32x16<S>, minus_gate: f32x16<S>) -> f32x16<S> {
    let shut = minus_gate.simd_gt(69.0);
    shut.select(x * 0.0, x / (exp(minus_gate) + 1.0))
}

#[inline(always)]
pub(super) fn silu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    gated(x, -x)
}

#[inline(always)]
fn gelu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Abramowitz and Stegun 7.1.26 gives erfc within 1.5e-7.
    const ERFC: [f32; 6] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
    let one = f32x16::splat(x.simd, 1.0);
    let z = x.abs() * FRAC_1_SQRT_2;
    let tail = polynomial(one / z.fma(0.327_591_1, one), ERFC) * exp(-z * z) * 0.5;
    x * x.simd_lt(0.0).select(tail, one - tail)
}

#[inline(always)]
pub(super) fn activate<S: Simd>(x: f32x16<S>, activation: Activation) -> f32x16<S> {
    // (1 + tanh u)/2 is sigmoid(2u), and u = √(2/π)·(x + 0.044715x³).
    const SLOPE: f32 = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    match activation {
        Activation::Relu => x.simd_lt(0.0).select(f32x16::splat(x.simd, 0.0), x),
        Activation::Silu => silu(x),
        Activation::Gelu => gelu(x),
        Activation::GeluTanh => gated(x, x * (x * x).fma(0.044715 * SLOPE, SLOPE)),
        Activation::QuickGelu => gated(x, x * -1.702),
        Activation::Tanh => gated(f32x16::splat(x.simd, 2.0), x * -2.0) - 1.0,
    }
}
