//! The one matrix product beneath linear layers, attention and convolution.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::simd::{Widen, prefetch};
use super::{Isa, LANES};

/// Rows in a register tile. Six rows of one vector fill AVX2's and NEON's registers.
pub(super) const TILE_ROWS: usize = 6;

/// Strips in a register tile with AVX-512: 24 sums, four weights and a broadcast make 29 of 32.
pub(super) const PANEL_STRIPS: usize = 4;

/// `sums[r][16s + l] (+)= Σₖ left[r][k] · strips[s][k][l]`.
///
/// Each sum starts at zero and takes one fused multiply-add for each `k` in turn, so the shape
/// of the register tiles cannot show in it.
pub(super) struct Product<'a, W> {
    pub left: &'a [f32],
    pub left_stride: usize,
    pub rows: usize,
    pub depth: usize,
    pub strips: &'a [W],
    pub strip_stride: usize,
    pub strip_count: usize,
    /// Add the finished sums to what is there, instead of replacing it.
    pub accumulate: bool,
    /// Strips that the caller will use next, laid out like these, to be fetched meanwhile.
    pub upcoming: Option<&'a [W]>,
}

impl<W: Widen> Product<'_, W> {
    pub fn write(&self, isa: Isa, sums: &mut [f32], stride: usize) {
        if self.rows == 0 || self.strip_count == 0 {
            return;
        }
        // The tiles read these two without further checks.
        assert!((self.rows - 1) * self.left_stride + self.depth <= self.left.len());
        assert!(
            (self.strip_count - 1) * self.strip_stride + self.depth * LANES <= self.strips.len()
        );
        vectorized!(isa, simd => self.panels(simd, sums, stride))
    }

    #[inline(always)]
    fn panels<S: Simd>(&self, simd: S, sums: &mut [f32], stride: usize) {
        let wide = S::f32s::LEN == LANES;
        let mut strip = 0;
        while strip < self.strip_count {
            strip += match self.strip_count - strip {
                PANEL_STRIPS.. if wide => self.panel::<S, PANEL_STRIPS>(simd, strip, sums, stride),
                2.. if wide => self.panel::<S, 2>(simd, strip, sums, stride),
                _ => self.panel::<S, 1>(simd, strip, sums, stride),
            };
        }
    }

    #[inline(always)]
    fn panel<S: Simd, const STRIPS: usize>(
        &self,
        simd: S,
        strip: usize,
        sums: &mut [f32],
        stride: usize,
    ) -> usize {
        let mut row = 0;
        while row < self.rows {
            let sums = &mut sums[row * stride + strip * LANES..];
            row += match self.rows - row {
                TILE_ROWS.. => self.tile::<S, TILE_ROWS, STRIPS>(simd, row, strip, sums, stride),
                4.. => self.tile::<S, 4, STRIPS>(simd, row, strip, sums, stride),
                2.. => self.tile::<S, 2, STRIPS>(simd, row, strip, sums, stride),
                _ => self.tile::<S, 1, STRIPS>(simd, row, strip, sums, stride),
            };
        }
        STRIPS
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant loops unroll into registers")]
    fn tile<S: Simd, const ROWS: usize, const STRIPS: usize>(
        &self,
        simd: S,
        row: usize,
        strip: usize,
        sums: &mut [f32],
        stride: usize,
    ) -> usize {
        let left = self.left[row * self.left_stride..].as_ptr();
        let strips = self.strips[strip * self.strip_stride..].as_ptr();
        // The first tiles each fetch one upcoming strip; the rest ask for lines that they have.
        let upcoming = match self.upcoming {
            Some(upcoming) if row / TILE_ROWS < STRIPS => {
                upcoming.as_ptr().wrapping_add((strip + row / TILE_ROWS) * self.strip_stride)
            }
            _ => strips,
        };
        let zero = f32x16::splat(simd, 0.0);
        let mut tile = [[zero; STRIPS]; ROWS];
        for k in 0..self.depth {
            // Hardware is slow to pick up six short streams, so the next tile's rows are asked
            // for now. Narrower tiles have no spare instruction slots for it.
            if STRIPS == PANEL_STRIPS && ROWS == TILE_ROWS {
                prefetch(left.wrapping_add((ROWS + k % 8) * self.left_stride + k));
                prefetch(upcoming.wrapping_add(k * LANES));
            }
            let mut weights = [zero; STRIPS];
            for s in 0..STRIPS {
                // SAFETY: `strip + s < strip_count` and `k < depth`, which `write` checked.
                let lanes = unsafe { &*strips.add(s * self.strip_stride + k * LANES).cast() };
                weights[s] = W::widen(simd, lanes);
            }
            for r in 0..ROWS {
                // SAFETY: `row + r < rows` and `k < depth`, which `write` checked.
                let x = f32x16::splat(simd, unsafe { *left.add(r * self.left_stride + k) });
                for s in 0..STRIPS {
                    tile[r][s] = x.mul_add_precise(weights[s], tile[r][s]);
                }
            }
        }
        assert!((ROWS - 1) * stride + STRIPS * LANES <= sums.len());
        for r in 0..ROWS {
            for s in 0..STRIPS {
                // SAFETY: the assertion above covers the last vector of the last row.
                let lanes = unsafe { &mut *sums.as_mut_ptr().add(r * stride + s * LANES).cast() };
                let mut sum = tile[r][s];
                if self.accumulate {
                    sum += f32x16::load_array_ref(simd, lanes);
                }
                sum.store_array(lanes);
            }
        }
        ROWS
    }
}
