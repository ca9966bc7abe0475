//! The one GEMM beneath linear layers, attention and convolution.

use std::hint::black_box;

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::simd::{Widen, prefetch, prefetch_to_l1};
use super::{Isa, LANES};

/// Rows in a register tile. Six rows of one vector fill AVX2's and NEON's registers.
pub(super) const TILE_ROWS: usize = 6;

/// Strips in a register tile with AVX-512: 24 accumulators, four weights and a broadcast make 29 of 32.
pub(super) const PANEL_STRIPS: usize = 4;

/// With AVX-512, a panel of two strips has taller tiles, which widen each weight less often.
const TALL_TILE_ROWS: usize = 8;

/// How far ahead a lone tile asks for weights: in each strip with AVX-512, and otherwise in all.
const STREAM_AHEAD_BYTES: usize = 2048;

/// One step of a sum, on each lane.
pub(super) trait MultiplyAdd<S: Simd>: Copy {
    /// Takes an input, a weight and the sum so far.
    fn multiply_add(self, operands: [f32x16<S>; 3]) -> f32x16<S>;
}

#[derive(Clone, Copy)]
pub(super) struct Fused;

impl<S: Simd> MultiplyAdd<S> for Fused {
    #[inline(always)]
    fn multiply_add(self, [x, weight, sum]: [f32x16<S>; 3]) -> f32x16<S> {
        // Not `fma`, whose call would slow the portable GEMM down.
        x.mul_add_precise(weight, sum)
    }
}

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
    /// Whether 16-bit strips are read in the order 1, 0, 3, 2 and so on. `k` must then be even.
    pub swaps_neighbours: bool,
    /// The `k` at which the strips end, if the caller will go on to that and then to the next strips.
    pub strip_end: usize,
}

impl<W> Gemm<'_, W> {
    pub const EMPTY: Self = Self {
        a: &[],
        lda: 0,
        m: 0,
        k: 0,
        strips: &[],
        strip_stride: 0,
        strip_count: 0,
        accumulate: false,
        prefetch_next: None,
        swaps_neighbours: false,
        strip_end: usize::MAX,
    };
}

#[cfg(target_arch = "x86_64")]
impl<'a> Gemm<'a, half::bf16> {
    /// Takes two of the strips' inputs for each `k`.
    pub fn paired(self) -> Gemm<'a, [half::bf16; 2]> {
        let Self { a, lda, m, k, strip_count, accumulate, .. } = self;
        let (strips, strip_stride) = (self.strips.as_chunks().0, self.strip_stride / 2);
        let strip_end = self.strip_end / 2;
        Gemm {
            a,
            lda,
            m,
            k,
            strips,
            strip_stride,
            strip_count,
            accumulate,
            strip_end,
            ..Gemm::EMPTY
        }
    }
}

/// Whether a tile's sums and weights fit the registers, and it is worth compiling. With four lanes a
/// register, one strip already has enough sums to hide an FMA's latency.
const fn fits<S: Simd>(rows: usize, strips: usize) -> bool {
    strips == 1 || S::f32s::LEN == LANES || (S::f32s::LEN == LANES / 2 && rows * strips <= 4)
}

const fn tile_rows<S: Simd>(strips: usize) -> usize {
    if S::f32s::LEN == LANES && strips == 2 { TALL_TILE_ROWS } else { TILE_ROWS }
}

/// The strips that a GEMM of this many rows should take at once, as they stream from memory.
pub(super) fn streamed_strips(isa: Isa, rows: usize) -> usize {
    let widest = vectorized!(isa, simd => widest_panel(simd, rows));
    if rows > TILE_ROWS { widest.min(2) } else { widest }
}

fn widest_panel<S: Simd>(_: S, rows: usize) -> usize {
    [PANEL_STRIPS, 2]
        .into_iter()
        .find(|&strips| fits::<S>(rows.min(TILE_ROWS), strips))
        .unwrap_or(1)
}

impl<W: Widen> Gemm<'_, W> {
    pub fn write(&self, isa: Isa, c: &mut [f32], ldc: usize) {
        vectorized!(isa, simd => self.panels(simd, Fused, c, ldc))
    }

    pub fn write_with<S: Simd>(
        &self,
        simd: S,
        step: impl MultiplyAdd<S>,
        c: &mut [f32],
        ldc: usize,
    ) {
        vectorized!(@on simd => self.panels(simd, step, c, ldc))
    }

    #[inline(always)]
    fn panels<S: Simd>(&self, simd: S, step: impl MultiplyAdd<S>, c: &mut [f32], ldc: usize) {
        if self.m == 0 || self.strip_count == 0 {
            return;
        }
        // The tiles read these two without further checks.
        assert!((self.m - 1) * self.lda + self.k <= self.a.len());
        assert!((self.strip_count - 1) * self.strip_stride + self.k * LANES <= self.strips.len());
        assert!(!self.swaps_neighbours || self.k.is_multiple_of(2));
        let widest = widest_panel(simd, self.m);
        let mut strip = 0;
        while strip < self.strip_count {
            // `const` keeps the wide tiles from being compiled for narrow registers.
            strip += match widest.min(self.strip_count - strip) {
                PANEL_STRIPS.. if const { fits::<S>(1, PANEL_STRIPS) } => {
                    self.panel::<S, PANEL_STRIPS>(simd, step, strip, c, ldc)
                }
                2.. if const { fits::<S>(1, 2) } => self.panel::<S, 2>(simd, step, strip, c, ldc),
                _ => self.panel::<S, 1>(simd, step, strip, c, ldc),
            };
        }
    }

    #[inline(always)]
    fn panel<S: Simd, const STRIPS: usize>(
        &self,
        simd: S,
        step: impl MultiplyAdd<S>,
        strip: usize,
        c: &mut [f32],
        ldc: usize,
    ) -> usize {
        let mut row = 0;
        while row < self.m {
            let c = &mut c[row * ldc + strip * LANES..];
            row += match self.m - row {
                TALL_TILE_ROWS.. if const { tile_rows::<S>(STRIPS) == TALL_TILE_ROWS } => {
                    self.tile::<S, TALL_TILE_ROWS, STRIPS>(simd, step, row, strip, c, ldc)
                }
                TILE_ROWS.. if const { fits::<S>(TILE_ROWS, STRIPS) } => {
                    self.tile::<S, TILE_ROWS, STRIPS>(simd, step, row, strip, c, ldc)
                }
                4.. if const { fits::<S>(4, STRIPS) } => {
                    self.tile::<S, 4, STRIPS>(simd, step, row, strip, c, ldc)
                }
                3.. if const { fits::<S>(3, STRIPS) && S::f32s::LEN > 4 } => {
                    self.tile::<S, 3, STRIPS>(simd, step, row, strip, c, ldc)
                }
                2.. if const { fits::<S>(2, STRIPS) } => {
                    self.tile::<S, 2, STRIPS>(simd, step, row, strip, c, ldc)
                }
                _ => self.tile::<S, 1, STRIPS>(simd, step, row, strip, c, ldc),
            };
        }
        STRIPS
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant loops unroll into registers")]
    fn tile<S: Simd, const ROWS: usize, const STRIPS: usize>(
        &self,
        simd: S,
        step: impl MultiplyAdd<S>,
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
        // Weights that need widening come straight from memory, and so do those that few rows use.
        // One tile asks for its own strips a little ahead, and near their end for the next panel's.
        // Several share out the next panel, so that memory is busy for as long as they are.
        let is_streamed = W::IS_NARROW || ROWS < TILE_ROWS;
        let has_wide_registers = S::f32s::LEN == LANES;
        let tile_rows = tile_rows::<S>(STRIPS);
        let tiles = self.m.div_ceil(tile_rows);
        let ahead =
            STREAM_AHEAD_BYTES / size_of::<W>() / if has_wide_registers { 1 } else { STRIPS };
        let next_panel_from = match tiles {
            1 => self.strip_end.saturating_sub(ahead / LANES),
            _ => usize::MAX,
        };
        let mut fetch_step = LANES.div_ceil(tiles);
        let mut fetch = strips.wrapping_add(match tiles {
            1 => ahead,
            _ => STRIPS * self.strip_stride + row / tile_rows * self.k * LANES / tiles,
        });
        let swap = if size_of::<W>() == 2 && self.swaps_neighbours { LANES } else { 0 };
        let mut rows: [_; ROWS] = std::array::from_fn(|r| a.wrapping_add(r * self.lda));
        if STRIPS == 1 {
            // The compiler would otherwise work these out inside the loop. A narrow tile has
            // registers to spare for them, and no instruction slots.
            (rows, fetch_step) = black_box((rows, fetch_step));
        }
        let zero = f32x16::splat(simd, 0.0);
        let mut acc = [[zero; STRIPS]; ROWS];
        for k in 0..self.k {
            // Hardware is slow to pick up six short streams, so the next tile's rows are asked
            // for now. Narrower tiles have no spare instruction slots for it.
            if !is_streamed && STRIPS == PANEL_STRIPS && ROWS == TILE_ROWS {
                prefetch(a.wrapping_add((ROWS + k % 8) * self.lda + k));
                prefetch(prefetch_next.wrapping_add(k * LANES));
            }
            if is_streamed && has_wide_registers && k == next_panel_from {
                fetch = fetch.wrapping_add((STRIPS - 1) * self.strip_stride);
            }
            let mut weights = [zero; STRIPS];
            for s in 0..STRIPS {
                if is_streamed && has_wide_registers && STRIPS == PANEL_STRIPS {
                    prefetch_to_l1(fetch.wrapping_add(s * self.strip_stride));
                } else if is_streamed {
                    prefetch(fetch.wrapping_add(s * self.strip_stride));
                }
                let offset = s * self.strip_stride + ((k * LANES) ^ swap);
                // SAFETY: `strip + s < strip_count` and `k` and its neighbour are below `self.k`,
                // which `panels` checked.
                weights[s] = W::widen_shuffled(simd, unsafe { &*strips.add(offset).cast() });
            }
            fetch = fetch.wrapping_add(fetch_step);
            for r in 0..ROWS {
                // SAFETY: `row + r < m` and `k < self.k`, which `panels` checked.
                let x = f32x16::splat(simd, unsafe { *rows[r].add(k) });
                for s in 0..STRIPS {
                    acc[r][s] = step.multiply_add([x, weights[s], acc[r][s]]);
                }
            }
        }
        assert!((ROWS - 1) * ldc + STRIPS * LANES <= c.len());
        for r in 0..ROWS {
            for s in 0..STRIPS {
                // SAFETY: the assertion above covers the last vector of the last row.
                let lanes = unsafe { &mut *c.as_mut_ptr().add(r * ldc + s * LANES).cast() };
                let mut sum = W::unshuffle(acc[r][s]);
                if self.accumulate {
                    sum += f32x16::load_array_ref(simd, lanes);
                }
                sum.store_array(lanes);
            }
        }
        ROWS
    }
}
