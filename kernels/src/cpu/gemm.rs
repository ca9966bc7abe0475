//! The one GEMM beneath linear layers, attention and convolution.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::simd::{Widen, prefetch};
use super::{Isa, LANES};

/// Rows in a register tile. Six rows of one vector fill AVX2's and NEON's registers.
pub(super) const TILE_ROWS: usize = 6;

/// Strips in a register tile with AVX-512: 24 accumulators, four weights and a broadcast make 29 of 32.
pub(super) const PANEL_STRIPS: usize = 4;

/// `c[r][16s + l] (+)= Σₖ a[r][k] · strips[s][k][l]`.
///
/// Each sum starts at zero and takes one fused multiply-add for each `k` in turn, so the shape
/// of the register tiles cannot show in it.
pub(super) struct Gemm<'a, W> {
    pub a: &'a [f32],
    pub lda: usize,
    pub m: usize,
    pub k: usize,
    pub strips: &'a [W],
    pub strip_stride: usize,
    pub strip_count: usize,
    /// Whether the result is added to `c`, instead of replacing it.
    pub accumulate: bool,
    /// Strips that the caller will use next, laid out like these, to be fetched meanwhile.
    pub prefetch_next: Option<&'a [W]>,
}

impl<W: Widen> Gemm<'_, W> {
    pub fn write(&self, isa: Isa, c: &mut [f32], ldc: usize) {
        if self.m == 0 || self.strip_count == 0 {
            return;
        }
        // The tiles read these two without further checks.
        assert!((self.m - 1) * self.lda + self.k <= self.a.len());
        assert!((self.strip_count - 1) * self.strip_stride + self.k * LANES <= self.strips.len());
        vectorized!(isa, simd => self.panels(simd, c, ldc))
    }

    #[inline(always)]
    fn panels<S: Simd>(&self, simd: S, c: &mut [f32], ldc: usize) {
        let mut strip = 0;
        while strip < self.strip_count {
            // `const` keeps the wide tiles from being compiled for narrow registers.
            strip += match self.strip_count - strip {
                PANEL_STRIPS.. if const { S::f32s::LEN == LANES } => {
                    self.panel::<S, PANEL_STRIPS>(simd, strip, c, ldc)
                }
                2.. if const { S::f32s::LEN == LANES } => self.panel::<S, 2>(simd, strip, c, ldc),
                _ => self.panel::<S, 1>(simd, strip, c, ldc),
            };
        }
    }

    #[inline(always)]
    fn panel<S: Simd, const STRIPS: usize>(
        &self,
        simd: S,
        strip: usize,
        c: &mut [f32],
        ldc: usize,
    ) -> usize {
        let mut row = 0;
        while row < self.m {
            let c = &mut c[row * ldc + strip * LANES..];
            row += match self.m - row {
                TILE_ROWS.. => self.tile::<S, TILE_ROWS, STRIPS>(simd, row, strip, c, ldc),
                4.. => self.tile::<S, 4, STRIPS>(simd, row, strip, c, ldc),
                2.. => self.tile::<S, 2, STRIPS>(simd, row, strip, c, ldc),
                _ => self.tile::<S, 1, STRIPS>(simd, row, strip, c, ldc),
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
        c: &mut [f32],
        ldc: usize,
    ) -> usize {
        let a = self.a[row * self.lda..].as_ptr();
        let strips = self.strips[strip * self.strip_stride..].as_ptr();
        // The first tiles each fetch one of the next strips; the rest ask for lines that they have.
        let prefetch_next = match self.prefetch_next {
            Some(prefetch_next) if row / TILE_ROWS < STRIPS => {
                prefetch_next.as_ptr().wrapping_add((strip + row / TILE_ROWS) * self.strip_stride)
            }
            _ => strips,
        };
        let zero = f32x16::splat(simd, 0.0);
        let mut acc = [[zero; STRIPS]; ROWS];
        for k in 0..self.k {
            // Hardware is slow to pick up six short streams, so the next tile's rows are asked
            // for now. Narrower tiles have no spare instruction slots for it.
            if STRIPS == PANEL_STRIPS && ROWS == TILE_ROWS {
                prefetch(a.wrapping_add((ROWS + k % 8) * self.lda + k));
                prefetch(prefetch_next.wrapping_add(k * LANES));
            }
            let mut weights = [zero; STRIPS];
            for s in 0..STRIPS {
                // SAFETY: `strip + s < strip_count` and `k < self.k`, which `write` checked.
                let lanes = unsafe { &*strips.add(s * self.strip_stride + k * LANES).cast() };
                weights[s] = W::widen(simd, lanes);
            }
            for r in 0..ROWS {
                // SAFETY: `row + r < m` and `k < self.k`, which `write` checked.
                let x = f32x16::splat(simd, unsafe { *a.add(r * self.lda + k) });
                for s in 0..STRIPS {
                    // Not `fma`, whose call would slow the portable GEMM down.
                    acc[r][s] = x.mul_add_precise(weights[s], acc[r][s]);
                }
            }
        }
        assert!((ROWS - 1) * ldc + STRIPS * LANES <= c.len());
        for r in 0..ROWS {
            for s in 0..STRIPS {
                // SAFETY: the assertion above covers the last vector of the last row.
                let lanes = unsafe { &mut *c.as_mut_ptr().add(r * ldc + s * LANES).cast() };
                let mut sum = acc[r][s];
                if self.accumulate {
                    sum += f32x16::load_array_ref(simd, lanes);
                }
                sum.store_array(lanes);
            }
        }
        ROWS
    }
}
