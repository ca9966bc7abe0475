//! Box–Muller from series of exactly rounded f64 operations. `cuda/noise.cu` has the same ones in
//! the same order, so that no maths library can show in a seed's noise.

use std::f64::consts::{LN_2, TAU};

/// Takes two 24-bit words.
pub(crate) fn normal_pair(radial: u32, angular: u32) -> [f32; 2] {
    // The angle is whole quarter turns, and an x within an eighth of a turn.
    let quarters = (angular + (1 << 21)) >> 22;
    let x = f64::from(angular as i32 - (quarters << 22) as i32) * (TAU / f64::from(1 << 24));
    let (mut cosine, mut sine) = (1.0, 1.0);
    for k in (1..=7).rev() {
        cosine = 1.0 - cosine * (x * x) * (1.0 / f64::from(2 * k * (2 * k - 1)));
        sine = 1.0 - sine * (x * x) * (1.0 / f64::from(2 * k * (2 * k + 1)));
    }
    sine *= x;
    let radius = if quarters & 2 == 0 { radius(radial) } else { -radius(radial) };
    let pair = if quarters & 1 == 0 { [cosine, sine] } else { [-sine, cosine] };
    pair.map(|side| (radius * side) as f32)
}

/// `√(−2·ln(1 − word/2²⁴))`, by `ln m = 2·atanh((m − 1)/(m + 1))` on a mantissa near 1.
fn radius(word: u32) -> f64 {
    let numerator = (1 << 24) - word;
    let exponent = (numerator + numerator / 2).ilog2();
    let mantissa = f64::from(numerator) / f64::from(1 << exponent);
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let series = (0..=7).rev().fold(0.0, |series, k| series * (z * z) + 1.0 / f64::from(2 * k + 1));
    (2.0 * (f64::from(24 - exponent) * LN_2 - 2.0 * z * series)).sqrt()
}
