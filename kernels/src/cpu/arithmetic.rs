//! How a GEMM's operands are laid out and multiplied, for a compute dtype on an instruction set.
//!
//! In bf16 each sum takes its inputs in the order 1, 0, 3, 2 and so on, as `vdpbf16ps` does. Arm's
//! `BFDOT` and Intel's AMX round differently, so they are not used.

use fearless_simd::prelude::*;
use fearless_simd::{Fallback, f32x16, u32x16};
use half::bf16;
use rayon::prelude::*;

#[cfg(target_arch = "x86_64")]
use super::bf16_dot::HardwareDot;
use super::bf16_dot::SoftwareDot;
use super::gemm::Gemm;
use super::simd::{Token, Widen, load, prefetch, vectors, widen_into};
use super::{Isa, LANES};
use crate::ComputeDtype;

/// The biased exponent of 2⁻⁵⁶, below which a bf16 operand is taken as zero. Every product and sum is
/// then a multiple of 2⁻¹²⁶, so none is subnormal. `vdpbf16ps` flushes those, and an FMA does not.
pub(super) const MIN_EXPONENT: u32 = 127 - 56;

/// How far ahead in a strip its weights are asked for, since they come from memory.
const PREFETCH_INPUTS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub isa: Isa,
    layout: Layout,
}

/// What each 32-bit *slot* of a row or a strip holds.
#[derive(Clone, Copy)]
enum Layout {
    F32,
    /// One rounded input. Neighbours are swapped, so that the f32 GEMM sums them in bf16's order.
    Swapped,
    /// Two rounded inputs.
    SoftwarePairs(Fallback),
    #[cfg(target_arch = "x86_64")]
    HardwarePairs(HardwareDot),
}

impl Arithmetic {
    pub fn new(isa: Isa, dtype: ComputeDtype) -> Self {
        let layout = match (dtype, isa.0) {
            (ComputeDtype::F32, _) => Layout::F32,
            (_, Token::Portable(simd)) => Layout::SoftwarePairs(simd),
            #[cfg(target_arch = "x86_64")]
            (_, Token::Avx512(simd)) => {
                HardwareDot::if_worthwhile(simd).map_or(Layout::Swapped, Layout::HardwarePairs)
            }
            _ => Layout::Swapped,
        };
        Self { isa, layout }
    }

    /// The same results in a layout that [`multiply_bf16`](Self::multiply_bf16) takes.
    pub fn for_streaming(self) -> Self {
        match self.layout {
            Layout::SoftwarePairs(_) => Self { layout: Layout::Swapped, ..self },
            _ => self,
        }
    }

    pub fn name(self) -> &'static str {
        match self.layout {
            Layout::F32 | Layout::Swapped => "fused multiply-adds",
            Layout::SoftwarePairs(_) => "multiplications and additions",
            #[cfg(target_arch = "x86_64")]
            Layout::HardwarePairs(_) => "vdpbf16ps",
        }
    }

    /// Whether operands must be packed. If not, f32 values are their own slots.
    pub fn rounds(self) -> bool {
        !matches!(self.layout, Layout::F32)
    }

    fn is_paired(self) -> bool {
        !matches!(self.layout, Layout::F32 | Layout::Swapped)
    }

    /// The slots that this many inputs take. An odd one is paired with a zero.
    pub fn slots(self, inputs: usize) -> usize {
        match self.layout {
            Layout::F32 => inputs,
            Layout::Swapped => inputs.next_multiple_of(2),
            _ => inputs.div_ceil(2),
        }
    }

    /// The distance between packed rows, which are written in whole vectors.
    pub fn row_stride(self, inputs: usize) -> usize {
        self.slots(inputs.next_multiple_of(LANES))
    }

    /// Rounds and packs each row of a GEMM's left side.
    pub fn pack_rows<'a>(self, rows: impl Iterator<Item = &'a [f32]>, packed: &mut [f32]) {
        for (index, row) in rows.enumerate() {
            self.pack_row(row, &mut packed[index * self.row_stride(row.len())..]);
        }
    }

    fn pack_row(self, row: &[f32], slots: &mut [f32]) {
        vectorized!(self.isa, simd => if self.is_paired() {
            for (i, slots) in vectors(row.len()).zip(slots.as_chunks_mut::<{ LANES / 2 }>().0) {
                let lanes = rounded(load(simd, row, i)).to_array();
                *slots = std::array::from_fn(|j| f32::from_bits(lanes[2 * j] >> 16 | lanes[2 * j + 1]));
            }
        } else {
            for (i, slots) in vectors(row.len()).zip(slots.as_chunks_mut::<LANES>().0) {
                let lanes = rounded(load(simd, row, i)).to_array();
                *slots = std::array::from_fn(|j| f32::from_bits(lanes[j ^ 1]));
            }
        })
    }

    /// Widens or rounds one strip, `[inputs][16]`, into `[slots][16]`.
    pub fn pack_strip<W: Widen>(self, strip: &[W], packed: &mut [f32]) {
        if !self.rounds() {
            return widen_into(self.isa, strip, packed);
        }
        let (strip, slots) = (strip.as_chunks::<LANES>().0, packed.as_chunks_mut::<LANES>().0);
        vectorized!(self.isa, simd => for (index, pair) in strip.chunks(2).enumerate() {
            prefetch(pair.as_ptr().wrapping_add(PREFETCH_INPUTS));
            let even = rounded(W::widen(simd, &pair[0]));
            let odd = match pair.get(1) {
                Some(lanes) => rounded(W::widen(simd, lanes)),
                None => u32x16::splat(simd, 0),
            };
            if self.is_paired() {
                (even >> 16 | odd).store_array(bytemuck::cast_mut(&mut slots[index]));
            } else {
                odd.store_array(bytemuck::cast_mut(&mut slots[2 * index]));
                even.store_array(bytemuck::cast_mut(&mut slots[2 * index + 1]));
            }
        })
    }

    /// The same for a strip that [needs no rounding](is_rounded), with an even number of inputs.
    pub fn pack_rounded_strip(self, strip: &[bf16], packed: &mut [f32]) {
        match self.is_paired() {
            true => widen_into::<[bf16; 2]>(self.isa, strip.as_chunks().0, packed),
            false => self.pack_strip(strip, packed),
        }
    }

    /// Runs a GEMM whose operands are packed, and whose `k` counts slots.
    pub fn multiply(self, gemm: &Gemm<f32>, c: &mut [f32], ldc: usize) {
        match self.layout {
            Layout::F32 | Layout::Swapped => gemm.write(self.isa, c, ldc),
            Layout::SoftwarePairs(simd) => gemm.write_with(simd, SoftwareDot, c, ldc),
            #[cfg(target_arch = "x86_64")]
            Layout::HardwarePairs(dot) => gemm.write_with(dot.0, dot, c, ldc),
        }
    }

    /// The same with a matrix's own strips, which [need no rounding](is_rounded) and have an even
    /// number of inputs.
    pub fn multiply_bf16(self, gemm: Gemm<bf16>, c: &mut [f32], ldc: usize) {
        match self.layout {
            #[cfg(target_arch = "x86_64")]
            Layout::HardwarePairs(dot) => gemm.paired().write_with(dot.0, dot, c, ldc),
            // The input's neighbours are swapped, and these weights' are not.
            _ => Gemm { swaps_neighbours: true, ..gemm }.write(self.isa, c, ldc),
        }
    }
}

/// Whether rounding leaves all of these as they are.
pub(crate) fn is_rounded(values: &[bf16]) -> bool {
    let is_flushed =
        |value: &bf16| (1..MIN_EXPONENT << 7).contains(&u32::from(value.to_bits() & 0x7fff));
    // Counting vectorises, and a search that stops early does not.
    values.par_chunks(1 << 16).all(|run| run.iter().filter(|value| is_flushed(value)).count() == 0)
}

/// The bits of the nearest bf16 value, as an f32's. Ties go to even.
#[inline(always)]
fn rounded<S: Simd>(x: f32x16<S>) -> u32x16<S> {
    let bits: u32x16<S> = x.bitcast();
    let nearest = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    let kept = x
        .abs()
        .simd_lt(f32::from_bits(MIN_EXPONENT << 23))
        .select(u32x16::splat(x.simd, 0), nearest);
    // Rounding can carry a NaN's bits over into infinity or zero.
    x.simd_eq(x).select(kept, u32x16::splat(x.simd, f32::NAN.to_bits()))
}
