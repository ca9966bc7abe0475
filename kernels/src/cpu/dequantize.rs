//! Widening quantized weights to f32, sixteen rows at a time.
//!
//! A quantized strip is `[row_bytes][16]`, so each byte of the format is one vector, and a lane
//! follows the formula for one row. Every product with a GGUF scale is exact, so the values are those
//! of `gguf.dequantize`.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u32x16};

use super::simd::{Fma, prefetch_to_l1, widen_f16_bits};
use super::{Isa, LANES};
use crate::{BlockType, ByteType, QuantType, Scaled};

/// One byte of each of sixteen rows.
type LaneBytes = [u8; LANES];

/// In every block type, this many neighbouring weights have one scale and lie in neighbouring bytes.
const RUN: usize = 16;

/// How far ahead in each row its bytes are asked for, since they come from memory.
const PREFETCH_BYTES: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    quantization: QuantType,
    bytes: &'a [LaneBytes],
    inputs: usize,
}

impl<'a> Strip<'a> {
    pub fn new(quantization: QuantType, bytes: &'a [u8], inputs: usize) -> Self {
        Self { quantization, bytes: bytes.as_chunks().0, inputs }
    }

    /// Writes `[inputs][16]`. The range starts and ends at a multiple of 256, or at the row's end.
    pub fn write(self, isa: Isa, inputs: Range<usize>, wide: &mut [f32]) {
        let wide = &mut wide.as_chunks_mut().0[..inputs.len()];
        let rotation = self.quantization.rotation();
        vectorized!(isa, simd => {
            decode(simd, [self], inputs.clone(), &mut Store { wide, first: inputs.start });
            if let Some(size) = rotation {
                rotate(simd, wide, size, self.scale(simd, 0));
            }
        })
    }

    /// Each strip's sums with one row of inputs, in the GEMM's order. There is no rotation.
    pub fn dot(isa: Isa, strips: [Self; 2], x: &[f32], inputs: Range<usize>) -> [[f32; LANES]; 2] {
        vectorized!(isa, simd => {
            let mut dot = Dot { x, sums: [f32x16::splat(simd, 0.0); 2] };
            decode(simd, strips, inputs, &mut dot);
            [dot.sums[0].to_array(), dot.sums[1].to_array()]
        })
    }

    #[inline(always)]
    fn scale<S: Simd>(self, simd: S, group: usize) -> f32x16<S> {
        let bytes = &self.bytes[Scaled::scales_offset(self.inputs) + 4 * group..];
        (word(simd, bytes) | word(simd, &bytes[2..]) << 16).bitcast()
    }
}

/// Takes each input's weights, in order.
trait Sink<S: Simd, const STRIPS: usize> {
    fn take(&mut self, input: usize, weights: [f32x16<S>; STRIPS]);
}

struct Store<'a> {
    wide: &'a mut [[f32; LANES]],
    first: usize,
}

impl<S: Simd> Sink<S, 1> for Store<'_> {
    #[inline(always)]
    fn take(&mut self, input: usize, [weights]: [f32x16<S>; 1]) {
        weights.store_array(&mut self.wide[input - self.first]);
    }
}

struct Dot<'a, S: Simd> {
    x: &'a [f32],
    sums: [f32x16<S>; 2],
}

impl<S: Simd> Sink<S, 2> for Dot<'_, S> {
    #[inline(always)]
    fn take(&mut self, input: usize, weights: [f32x16<S>; 2]) {
        let x = f32x16::splat(weights[0].simd, self.x[input]);
        self.sums = [x.fma(weights[0], self.sums[0]), x.fma(weights[1], self.sums[1])];
    }
}

/// `[$value; STRIPS]`, for each strip's index. A closure would not inherit the instruction set.
macro_rules! each {
    ($empty:expr, $strip:ident => $value:expr) => {{
        let mut values = [$empty; STRIPS];
        for ($strip, value) in values.iter_mut().enumerate() {
            *value = $value;
        }
        values
    }};
}

#[inline(always)]
fn decode<S: Simd, const STRIPS: usize>(
    simd: S,
    strips: [Strip; STRIPS],
    inputs: Range<usize>,
    sink: &mut impl Sink<S, STRIPS>,
) {
    let zero = f32x16::splat(simd, 0.0);
    match strips[0].quantization {
        QuantType::Blocks(BlockType::Q8_0) => {
            for first in inputs.step_by(32) {
                let blocks =
                    each!(&[][..], s => fetched(&strips[s].bytes[first / 32 * 34..][..34]));
                let scales = each!(zero, s => widen_f16_bits(word(simd, blocks[s])));
                for index in 0..32 {
                    let weights =
                        each!(zero, s => integer(simd, &blocks[s][2 + index]) * scales[s]);
                    sink.take(first + index, weights);
                }
            }
        }
        QuantType::Blocks(kind) => {
            let (block_weights, block_bytes) = (kind.weights(), kind.bytes());
            for first in inputs.step_by(block_weights) {
                let start = first / block_weights * block_bytes;
                let blocks = each!(&[][..], s => fetched(&strips[s].bytes[start..][..block_bytes]));
                for within in (0..block_weights).step_by(RUN) {
                    let affine =
                        each!([zero; 2], s => scale_and_offset(simd, kind, blocks[s], within));
                    let (low, high) = fields(kind, within);
                    for index in 0..RUN {
                        let weights = each!(zero, s => {
                            let mut code = low.read(simd, blocks[s], index);
                            if let Some(high) = high {
                                code |= high.read(simd, blocks[s], index) << low.bits;
                            }
                            float(code) * affine[s][0] + affine[s][1]
                        });
                        sink.take(first + within + index, weights);
                    }
                }
            }
        }
        QuantType::Scaled(Scaled { byte, group_size, rotation }) => {
            let size = group_size.unwrap_or(strips[0].inputs);
            for group in inputs.start / size..inputs.end.div_ceil(size) {
                let scales = match rotation {
                    Some(_) => [zero + 1.0; STRIPS],
                    None => each!(zero, s => strips[s].scale(simd, group)),
                };
                let end = inputs.end.min((group + 1) * size);
                for first in (inputs.start.max(group * size)..end).step_by(2 * RUN) {
                    let count = (end - first).min(2 * RUN);
                    let bytes = each!(&[][..], s => fetched(&strips[s].bytes[first..][..count]));
                    for input in first..first + count {
                        let weights = each!(zero, s => scales[s] * match byte {
                            ByteType::Int8 => integer(simd, &bytes[s][input - first]),
                            _ => fp8(simd, &bytes[s][input - first], byte),
                        });
                        sink.take(input, weights);
                    }
                }
            }
        }
    }
}

/// Asks for as many bytes again, further on.
#[inline(always)]
fn fetched(bytes: &[LaneBytes]) -> &[LaneBytes] {
    const BYTES_PER_LINE: usize = 64 / LANES;
    for line in 0..bytes.len().div_ceil(BYTES_PER_LINE) {
        prefetch_to_l1(bytes.as_ptr().wrapping_add(PREFETCH_BYTES + line * BYTES_PER_LINE));
    }
    bytes
}

/// Where a run of weights keeps some of their bits.
#[derive(Clone, Copy)]
struct Field {
    first_bit: usize,
    /// The distance in bits from one weight to the next.
    stride: usize,
    bits: u32,
}

impl Field {
    #[inline(always)]
    fn read<S: Simd>(self, simd: S, block: &[LaneBytes], index: usize) -> u32x16<S> {
        let bit = self.first_bit + index * self.stride;
        unsigned(simd, &block[bit / 8]) >> (bit % 8) as u32 & ((1 << self.bits) - 1)
    }
}

/// The low bits of the run that starts at weight `at` of a block, and any high bits.
fn fields(kind: BlockType, at: usize) -> (Field, Option<Field>) {
    // Each `span` bytes hold `8 / bits` times as many weights, from their low bits up.
    let packed = |start: usize, span: usize, bits: usize| {
        let weights = span * 8 / bits;
        let byte = start + at / weights * span + at % span;
        Field { first_bit: 8 * byte + at % weights / span * bits, stride: 8, bits: bits as u32 }
    };
    let bit_string = |start: usize| Field { first_bit: 8 * start + at, stride: 1, bits: 1 };
    match kind {
        BlockType::Q4_0 => (packed(2, 16, 4), None),
        BlockType::Q4_1 => (packed(4, 16, 4), None),
        BlockType::Q5_0 => (packed(6, 16, 4), Some(bit_string(2))),
        BlockType::Q5_1 => (packed(8, 16, 4), Some(bit_string(4))),
        BlockType::Q2_K => (packed(16, 32, 2), None),
        BlockType::Q3_K => (packed(32, 32, 2), Some(packed(0, 32, 1))),
        BlockType::Q4_K => (packed(16, 32, 4), None),
        BlockType::Q5_K => (packed(48, 32, 4), Some(packed(16, 32, 1))),
        BlockType::Q6_K => (packed(0, 64, 4), Some(packed(128, 32, 2))),
        BlockType::Q8_0 => unreachable!("its bytes are signed, so it has a loop of its own"),
    }
}

/// A weight of that run is its unsigned code times the first, plus the second.
#[inline(always)]
fn scale_and_offset<S: Simd>(
    simd: S,
    kind: BlockType,
    block: &[LaneBytes],
    at: usize,
) -> [f32x16<S>; 2] {
    let offsets = kind.f16_offsets();
    let scale = widen_f16_bits(word(simd, &block[offsets[0]..]));
    let minimum = widen_f16_bits(word(simd, &block[offsets[offsets.len() - 1]..]));
    let run = at / RUN;
    let (scale, zero_point) = match kind {
        BlockType::Q4_1 | BlockType::Q5_1 => return [scale, minimum],
        BlockType::Q2_K => {
            let both = unsigned(simd, &block[run]);
            return [scale * float(both & 15), -minimum * float(both >> 4)];
        }
        BlockType::Q4_K | BlockType::Q5_K => {
            let index = at / 32;
            let middle = unsigned(simd, &block[4 + index]);
            let last = unsigned(simd, &block[8 + index]);
            let [sub_block_scale, sub_block_minimum] = match index < 4 {
                true => [middle & 63, last & 63],
                false => [
                    last & 15 | unsigned(simd, &block[index]) >> 6 << 4,
                    last >> 4 | middle >> 6 << 4,
                ],
            };
            return [scale * float(sub_block_scale), -minimum * float(sub_block_minimum)];
        }
        BlockType::Q3_K => {
            let low = unsigned(simd, &block[96 + run % 8]) >> (run / 8 * 4) as u32 & 15;
            let high = unsigned(simd, &block[104 + run % 4]) >> (run / 4 * 2) as u32 & 3;
            (scale * (float(low | high << 4) - 32.0), 4.0)
        }
        BlockType::Q6_K => (scale * integer(simd, &block[192 + run]), 32.0),
        BlockType::Q5_0 => (scale, 16.0),
        BlockType::Q4_0 | BlockType::Q8_0 => (scale, 8.0),
    };
    [scale, scale * -zero_point]
}

/// Multiplies each run of `size` by a Kronecker power of the 4 × 4 matrix that is ½ but for −½ on its
/// anti-diagonal, and then by `scale`. The values start as integers, so only the scale rounds.
#[inline(always)]
fn rotate<S: Simd>(simd: S, wide: &mut [[f32; LANES]], size: usize, scale: f32x16<S>) {
    for step in (0..size.ilog2() / 2).map(|digit| 1 << (2 * digit)) {
        for first in (0..wide.len()).filter(|index| index & (3 * step) == 0) {
            let mut four = [scale; 4];
            for (index, value) in four.iter_mut().enumerate() {
                *value = f32x16::load_array_ref(simd, &wide[first + index * step]);
            }
            let half_sum = (four[0] + four[1] + four[2] + four[3]) * 0.5;
            for index in 0..4 {
                (half_sum - four[3 - index]).store_array(&mut wide[first + index * step]);
            }
        }
    }
    for lanes in wide {
        (f32x16::load_array_ref(simd, lanes) * scale).store_array(lanes);
    }
}

#[inline(always)]
fn unsigned<S: Simd>(simd: S, bytes: &LaneBytes) -> u32x16<S> {
    u32x16::from_fn(simd, |lane| bytes[lane].into())
}

#[inline(always)]
fn signed<S: Simd>(simd: S, bytes: &LaneBytes) -> i32x16<S> {
    i32x16::from_fn(simd, |lane| bytes[lane].cast_signed().into())
}

#[inline(always)]
fn word<S: Simd>(simd: S, bytes: &[LaneBytes]) -> u32x16<S> {
    unsigned(simd, &bytes[0]) | unsigned(simd, &bytes[1]) << 8
}

#[inline(always)]
fn integer<S: Simd>(simd: S, bytes: &LaneBytes) -> f32x16<S> {
    f32x16::float_from(signed(simd, bytes))
}

/// By way of signed integers, which x86 converts in one instruction.
#[inline(always)]
fn float<S: Simd>(code: u32x16<S>) -> f32x16<S> {
    f32x16::float_from(code.bitcast::<i32x16<S>>())
}

#[inline(always)]
fn fp8<S: Simd>(simd: S, bytes: &LaneBytes, byte: ByteType) -> f32x16<S> {
    let (fraction, bias) = byte.fraction_and_bias();
    let bits: u32x16<S> = signed(simd, bytes).bitcast();
    let normal: f32x16<S> = (((bits & 0x7f) << (23 - fraction)) + ((127 - bias) << 23)).bitcast();
    // Read as normal, a subnormal gains a leading one and is halved. Only then is this the smaller.
    let subnormal = (normal + normal) - f32::from_bits((128 - bias) << 23);
    (normal.min(subnormal).bitcast::<u32x16<S>>() | bits & 0x8000_0000).bitcast()
}
