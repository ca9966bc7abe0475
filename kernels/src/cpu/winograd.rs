//! The transforms of Winograd's F(4×4, 3×3), at the points 0, ±1, ±2 and ∞ (Lavin and Gray,
//! "Fast Algorithms for Convolutional Neural Networks"). A 4×4 tile of outputs then costs 36
//! multiplications for each pair of channels instead of 144.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::simd::Fma;

/// Output pixels along a tile's side.
pub(super) const TILE: usize = 4;

/// Input pixels, and transformed points, along a tile's side.
pub(super) const SIDE: usize = 6;

pub(super) const POINTS: usize = SIDE * SIDE;

/// Whether a point is zero for every tile of an image whose pixels were doubled. Its inputs
/// come in equal pairs, d₁ = d₂ and d₃ = d₄, which cancel at −1: 11 of the 36 points vanish.
pub(super) fn vanishes_when_upsampled(point: usize) -> bool {
    point / SIDE == 2 || point % SIDE == 2
}

/// Applies a one-dimensional transform down the columns of a square, then along its rows.
macro_rules! both_axes {
    ($name:ident, $line:ident, $from:expr, $to:expr) => {
        #[inline(always)]
        pub(super) fn $name<S: Simd>(
            square: &[[f32x16<S>; $from]; $from],
        ) -> [[f32x16<S>; $to]; $to] {
            let mut half = [[square[0][0]; $from]; $to];
            for x in 0..$from {
                let mut column = square[0];
                for y in 0..$from {
                    column[y] = square[y][x];
                }
                let column = $line(column);
                for y in 0..$to {
                    half[y][x] = column[y];
                }
            }
            let mut whole = [[square[0][0]; $to]; $to];
            for y in 0..$to {
                whole[y] = $line(half[y]);
            }
            whole
        }
    };
}

both_axes!(transform_input, input_line, SIDE, SIDE);
both_axes!(transform_filter, filter_line, 3, SIDE);
both_axes!(transform_output, output_line, SIDE, TILE);

#[inline(always)]
fn input_line<S: Simd>(d: [f32x16<S>; SIDE]) -> [f32x16<S>; SIDE] {
    let (even_1, odd_1) = (d[2].fma(-4.0, d[4]), d[1].fma(-4.0, d[3]));
    let (even_2, odd_2) = (d[4] - d[2], d[3] - d[1]);
    [
        (d[0] - d[2]).fma(4.0, even_2),
        even_1 + odd_1,
        even_1 - odd_1,
        odd_2.fma(2.0, even_2),
        odd_2.fma(-2.0, even_2),
        odd_2.fma(-4.0, d[5] - d[3]),
    ]
}

#[inline(always)]
fn filter_line<S: Simd>(g: [f32x16<S>; 3]) -> [f32x16<S>; SIDE] {
    let (even_1, even_2) = (g[0] + g[2], g[2].fma(4.0, g[0]));
    [
        g[0] * 0.25,
        (even_1 + g[1]) * (-1.0 / 6.0),
        (even_1 - g[1]) * (-1.0 / 6.0),
        g[1].fma(2.0, even_2) * (1.0 / 24.0),
        g[1].fma(-2.0, even_2) * (1.0 / 24.0),
        g[2],
    ]
}

#[inline(always)]
fn output_line<S: Simd>(m: [f32x16<S>; SIDE]) -> [f32x16<S>; TILE] {
    let (even_1, odd_1, even_2, odd_2) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
    [
        m[0] + even_1 + even_2,
        odd_2.fma(2.0, odd_1),
        even_2.fma(4.0, even_1),
        odd_2.fma(8.0, odd_1) + m[5],
    ]
}
