//! The types that quantized weights stay in, and how a row of each lies in memory.
//!
//! A row holds its own scales, so sharding, sleep and transfers move it as plain bytes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cpu::{Isa, LANES};
use crate::{Matrix, cpu};

/// A GPU copies rows in chunks of this size, so they are padded to it.
const ROW_ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QuantType {
    /// A row is its blocks, as GGUF stores them.
    Blocks(BlockType),
    /// A row is a byte for each weight, padding, and then an f32 scale for each group.
    Scaled(Scaled),
}

/// GGUF's types, by their ids there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(non_camel_case_types, reason = "these are the names that users know")]
pub enum BlockType {
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scaled {
    pub byte: ByteType,
    /// The columns that share a scale, a multiple of 8. `None` for a whole row.
    pub group_size: Option<usize>,
    /// ConvRot: each run of this many columns is multiplied by a Hadamard matrix before it is
    /// scaled. It is a power of four up to [`MAX_ROTATION`](Self::MAX_ROTATION) that divides a row.
    pub rotation: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ByteType {
    Int8,
    Fp8E4M3,
    Fp8E5M2,
}

impl BlockType {
    #[rustfmt::skip]
    pub const ALL: [Self; 10] = [
        Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q8_0,
        Self::Q2_K, Self::Q3_K, Self::Q4_K, Self::Q5_K, Self::Q6_K,
    ];

    pub fn weights(self) -> usize {
        if (self as u32) < Self::Q2_K as u32 { 32 } else { 256 }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q2_K => 84,
            Self::Q3_K => 110,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// The offsets of a block's f16 scale, and of its f16 minimum if it has one.
    pub(crate) fn f16_offsets(self) -> &'static [usize] {
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => &[0],
            Self::Q4_1 | Self::Q5_1 | Self::Q4_K | Self::Q5_K => &[0, 2],
            Self::Q2_K => &[80, 82],
            Self::Q3_K => &[108],
            Self::Q6_K => &[208],
        }
    }
}

impl ByteType {
    fn largest(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::Fp8E4M3 => 448.0,
            Self::Fp8E5M2 => 57344.0,
        }
    }

    /// An FP8 type's bits of fraction, and the bias of its exponent.
    pub(crate) fn fraction_and_bias(self) -> (u32, u32) {
        if self == Self::Fp8E5M2 { (2, 15) } else { (3, 7) }
    }

    /// The scale under which `values` are in this FP8 type already, or nearly so. A trainer's copy of
    /// a file's weights is like that, and any other scale would round them a second time.
    fn earlier_scale(self, values: &[f32], largest: f32) -> Option<f32> {
        const SAMPLE: usize = 64;
        // With fewer values than this, a near fit could be chance.
        const ENOUGH: usize = 32;
        let (fraction, _) = self.fraction_and_bias();
        let dropped = 23 - fraction;
        let misfit = |scale: f32, values: &[f32]| {
            let relative_errors = values.iter().map(|value| {
                let nearest =
                    ((value / scale).to_bits() + (1 << (dropped - 1))) >> dropped << dropped;
                (f32::from_bits(nearest) * scale - value).abs() / value.abs().max(f32::MIN_POSITIVE)
            });
            relative_errors.sum::<f32>()
        };
        let best = |scales: &mut dyn Iterator<Item = f32>, values: &[f32]| {
            let scored = scales
                .filter(|scale| scale.is_normal())
                .map(|scale| (scale, misfit(scale, values)));
            scored.min_by(|one, other| one.1.total_cmp(&other.1))
        };
        // Powers of two cost nothing, so only the largest value's fraction is unknown.
        let tops = (0..1 << fraction).map(|step| self.largest().to_bits() - (step << dropped));
        let sample = &values[..values.len().min(SAMPLE)];
        let (scale, error) = best(&mut tops.map(|top| largest / f32::from_bits(top)), sample)?;
        // Values that were never in the type are off by about a sixth of a step.
        let count = sample.iter().filter(|value| **value != 0.0).count();
        let limit = if count >= ENOUGH { 1.0 / (24 << fraction) as f32 } else { 1e-6 };
        if error > limit * count as f32 {
            return None;
        }
        // The division above has rounded.
        let mut neighbours = [scale, scale.next_down(), scale.next_up()].into_iter();
        best(&mut neighbours, values).map(|(scale, _)| scale)
    }

    /// Rounds `values / scale` to the nearest, with ties to even.
    fn round(self, values: &[f32], scale: f32, bytes: &mut [u8]) {
        // Adding this leaves a small number's nearest integer in the low bits.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        let largest = self.largest();
        let scaled = values.iter().map(|value| (value / scale).clamp(-largest, largest));
        if self == Self::Int8 {
            return bytes
                .iter_mut()
                .zip(scaled)
                .for_each(|(to, x)| *to = (x + ROUNDER).to_bits() as u8);
        }
        let (fraction, bias) = self.fraction_and_bias();
        let dropped = 23 - fraction;
        let subnormal_steps = (1 << (bias - 1 + fraction)) as f32;
        for (byte, x) in bytes.iter_mut().zip(scaled) {
            let bits = x.abs().to_bits();
            let nearest = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
            let magnitude = match bits >> 23 > 127 - bias {
                true => nearest.wrapping_sub((127 - bias) << fraction),
                false => (x.abs() * subnormal_steps + ROUNDER).to_bits(),
            };
            *byte = magnitude as u8 | (x.to_bits() >> 24) as u8 & 0x80;
        }
    }
}

impl Scaled {
    /// One warp of a GPU holds this many weights.
    pub const MAX_ROTATION: usize = 256;

    pub fn by_row(byte: ByteType) -> Self {
        Self { byte, group_size: None, rotation: None }
    }

    pub fn groups(self, inputs: usize) -> usize {
        inputs.div_ceil(self.group_size.unwrap_or(inputs))
    }

    /// Where a row's scales start.
    pub fn scales_offset(inputs: usize) -> usize {
        inputs.next_multiple_of(ROW_ALIGNMENT)
    }

    /// Scales each group so that its largest magnitude is the type's, unless it has been in FP8
    /// before. There is no rotation.
    pub fn quantize(self, values: &[f32], row: &mut [u8]) {
        let (bytes, scales) = row.split_at_mut(Self::scales_offset(values.len()));
        let size = self.group_size.unwrap_or(values.len());
        let groups = values.chunks(size).zip(bytes.chunks_mut(size));
        for ((values, bytes), stored_scale) in groups.zip(scales.as_chunks_mut().0) {
            // Magnitudes order as their bits do, and the maximum of integers vectorises.
            let largest = values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
            let largest = f32::from_bits(largest);
            let earlier = match self.byte {
                ByteType::Int8 => None,
                fp8 => fp8.earlier_scale(values, largest),
            };
            let scale = earlier.unwrap_or((largest / self.byte.largest()).max(f32::MIN_POSITIVE));
            self.byte.round(values, scale, bytes);
            *stored_scale = scale.to_le_bytes();
        }
    }
}

impl QuantType {
    pub fn rotation(self) -> Option<usize> {
        if let Self::Scaled(scaled) = self { scaled.rotation } else { None }
    }

    /// Whether rows of this length can have the type.
    pub fn fits(self, inputs: usize) -> bool {
        match self {
            Self::Blocks(block) => inputs.is_multiple_of(block.weights()),
            Self::Scaled(scaled) => inputs.is_multiple_of(scaled.rotation.unwrap_or(1)),
        }
    }

    pub fn row_bytes(self, inputs: usize) -> usize {
        let bytes = match self {
            Self::Blocks(block) => inputs / block.weights() * block.bytes(),
            Self::Scaled(scaled) => Scaled::scales_offset(inputs) + 4 * scaled.groups(inputs),
        };
        bytes.next_multiple_of(ROW_ALIGNMENT)
    }

    /// Whether a row has no NaN or infinity, and no scale under which a weight could overflow.
    pub fn is_finite(self, row: &[u8], inputs: usize) -> bool {
        match self {
            Self::Blocks(block) => {
                let mut blocks = row.chunks(block.bytes()).take(inputs / block.weights());
                blocks
                    .all(|bytes| block.f16_offsets().iter().all(|at| bytes[at + 1] & 0x7c != 0x7c))
            }
            Self::Scaled(scaled) => {
                let not_finite = match scaled.byte {
                    ByteType::Int8 => 0x80,
                    ByteType::Fp8E4M3 => 0x7f,
                    ByteType::Fp8E5M2 => 0x7c,
                };
                let largest = row[..inputs].iter().map(|byte| byte & 0x7f).max();
                let bound = 2.0 * scaled.byte.largest() * scaled.rotation.unwrap_or(1) as f32;
                let scales =
                    &row[Scaled::scales_offset(inputs)..].as_chunks().0[..scaled.groups(inputs)];
                largest < Some(not_finite)
                    && scales.iter().all(|&scale| (f32::from_le_bytes(scale) * bound).is_finite())
            }
        }
    }

    /// The values of whole rows, on this thread.
    pub fn dequantize(self, rows: &[u8], inputs: usize) -> Vec<f32> {
        let (isa, row_bytes) = (Isa::best(), self.row_bytes(inputs));
        let mut values = Vec::with_capacity(rows.len() / row_bytes * inputs);
        let mut wide = vec![0.0; inputs * LANES];
        for rows in rows.chunks(LANES * row_bytes) {
            let strip = Matrix::strip_of(rows, row_bytes);
            cpu::dequantize::Strip::new(self, &strip, inputs).write(isa, 0..inputs, &mut wide);
            for lane in 0..rows.len() / row_bytes {
                values.extend(wide[lane..].iter().step_by(LANES));
            }
        }
        values
    }
}

impl fmt::Display for QuantType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Blocks(block) => write!(formatter, "{block:?}"),
            Self::Scaled(scaled) => formatter.write_str(match scaled.byte {
                ByteType::Int8 if scaled.rotation.is_some() => "int8_convrot",
                ByteType::Int8 => "int8",
                ByteType::Fp8E4M3 => "fp8_e4m3",
                ByteType::Fp8E5M2 => "fp8_e5m2",
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::quantized::{GgmlDType, QTensor};
    use candle_core::{DType, Device};

    use super::*;
    use crate::HostTensor;

    fn wave(count: usize) -> Vec<f32> {
        (0..count).map(|at| (at as f32 * 0.37).sin() * (1.0 + (at / 19 % 7) as f32) + 0.3).collect()
    }

    #[test]
    fn every_block_type_has_candles_values() {
        use GgmlDType::*;
        let (rows, inputs) = (19, 512);
        let values =
            HostTensor::from_vec(wave(rows * inputs), (rows, inputs), &Device::Cpu).unwrap();
        let theirs = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K];
        for (kind, dtype) in BlockType::ALL.into_iter().zip(theirs) {
            let packed = QTensor::quantize(&values, dtype).unwrap();
            let expected = packed.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap();
            let quantization = QuantType::Blocks(kind);
            let mut bytes = Vec::new();
            for row in packed.data().unwrap().chunks(inputs / kind.weights() * kind.bytes()) {
                bytes.extend(row);
                bytes.resize(bytes.len().next_multiple_of(quantization.row_bytes(inputs)), 0);
            }
            assert!(quantization.is_finite(&bytes, inputs));
            assert_eq!(
                quantization.dequantize(&bytes, inputs),
                expected.to_vec1::<f32>().unwrap(),
                "{kind:?}"
            );
        }
    }

    #[test]
    fn fp8_rounds_as_candle_does() {
        // Every value of the type, every tie between two, and values just beside the ties.
        let steps =
            (0..=448 << 11).step_by(1 << 6).chain(0..1 << 10).map(|step| step as f32 / 2048.0);
        let values: Vec<f32> = steps.flat_map(|value| [value, -value]).collect();
        let expected = HostTensor::new(&values[..], &Device::Cpu).unwrap();
        let expected = expected.to_dtype(DType::F8E4M3).unwrap().to_dtype(DType::F32).unwrap();
        let scaled = Scaled::by_row(ByteType::Fp8E4M3);
        let mut row = vec![0; QuantType::Scaled(scaled).row_bytes(values.len())];
        scaled.quantize(&values, &mut row);
        let ours = QuantType::Scaled(scaled).dequantize(&row, values.len());
        assert_eq!(ours, expected.to_vec1::<f32>().unwrap());
    }
}
