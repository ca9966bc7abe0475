//! Weight matrices: packed once in their stored type for the CPU's GEMM, or plain for a GPU's.

use std::sync::OnceLock;

use bytemuck::{Pod, zeroed_vec};
use candle_core::DType;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::cpu::LANES;
use crate::cpu::dequantize::Strip;
use crate::{QuantType, Tensor};

/// A matrix of finite weights, with `outputs` rows and `inputs` columns.
///
/// Sixteen rows at a time are transposed into a *strip*, `[inputs][16]`, so that vector lanes
/// run across outputs and each output is summed serially whatever the vector width. A
/// quantized row's bytes are transposed in the same way.
pub struct Matrix {
    outputs: usize,
    inputs: usize,
    pub(crate) strips: Strips,
    quantization: Option<QuantType>,
    is_rounded: OnceLock<bool>,
}

#[doc(hidden)]
pub enum Strips {
    F32(Vec<f32>),
    F16(Vec<f16>),
    Bf16(Vec<bf16>),
    Quantized(Vec<u8>),
    /// Not packed at all: `[outputs, inputs]`, or the rows of a quantized matrix as u32.
    Plain(Tensor),
}

/// Evaluates `$body` with a matrix's packed values, whichever type they have.
macro_rules! with_strips {
    ($matrix:expr, $values:ident => $body:expr) => {
        match &$matrix.strips {
            $crate::matrix::Strips::F32($values) => $body,
            $crate::matrix::Strips::F16($values) => $body,
            $crate::matrix::Strips::Bf16($values) => $body,
            _ => unreachable!("`check_floats` comes first"),
        }
    };
}
pub(crate) use with_strips;

/// A type that weights can stay resident in.
pub trait Element: Pod + Default + Send + Sync {
    #[doc(hidden)]
    const STRIPS: fn(Vec<Self>) -> Strips;

    /// Not generic, so that it is compiled with this crate, which is optimised in every build.
    #[doc(hidden)]
    fn interleave(from: &[Self], to: &mut [Self]);
}

macro_rules! element {
    ($type:ty, $strips:expr) => {
        impl Element for $type {
            const STRIPS: fn(Vec<Self>) -> Strips = $strips;

            #[inline(never)]
            fn interleave(from: &[Self], to: &mut [Self]) {
                interleave(from, to);
            }
        }
    };
}
element!(f32, Strips::F32);
element!(f16, Strips::F16);
element!(bf16, Strips::Bf16);
element!(u8, Strips::Quantized);

impl Matrix {
    fn new(outputs: usize, inputs: usize, strips: Strips) -> Self {
        Self { outputs, inputs, strips, quantization: None, is_rounded: OnceLock::new() }
    }

    /// Takes the bytes of this matrix's rows for quantized rows of `inputs` weights.
    pub fn quantized(self, quantization: QuantType, inputs: usize) -> candle_core::Result<Self> {
        let row_bytes = match &self.strips {
            Strips::Quantized(_) => self.inputs,
            Strips::Plain(words) if words.dtype() == DType::U32 => 4 * self.inputs,
            _ => 0,
        };
        if !quantization.fits(inputs) || row_bytes != quantization.row_bytes(inputs) {
            candle_core::bail!("{row_bytes} bytes are not {inputs} weights in {quantization}");
        }
        Ok(Self { inputs, quantization: Some(quantization), ..self })
    }

    pub fn quantization(&self) -> Option<QuantType> {
        self.quantization
    }

    /// A GPU's matrix with its values in another place.
    pub fn moved_to(&self, values: Tensor) -> Self {
        Self {
            quantization: self.quantization,
            ..Self::new(self.outputs, self.inputs, Strips::Plain(values))
        }
    }

    /// Up to sixteen rows of bytes, as a strip.
    pub(crate) fn strip_of(rows: &[u8], row_bytes: usize) -> Vec<u8> {
        let [mut padded, mut spare, mut strip] = [(); 3].map(|()| vec![0; LANES * row_bytes]);
        padded[..rows.len()].copy_from_slice(rows);
        transpose(&mut padded, &mut spare, &mut strip);
        strip
    }

    /// `None` unless the matrix is quantized and packed.
    pub(crate) fn quantized_strip(&self, index: usize) -> Option<Strip<'_>> {
        let (Strips::Quantized(bytes), Some(quantization)) = (&self.strips, self.quantization)
        else {
            return None;
        };
        let length = LANES * quantization.row_bytes(self.inputs);
        Some(Strip::new(quantization, &bytes[index * length..][..length], self.inputs))
    }

    /// Packs a row-major matrix that `read(offset, buffer)` delivers a few rows at a time, in
    /// parallel, so that an unpacked copy never exists.
    pub fn pack<T: Element, E: Send>(
        outputs: usize,
        inputs: usize,
        read: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<Self, E> {
        Self::from_packed(outputs, inputs, |strips: &mut [T]| {
            strips.par_chunks_mut((inputs * LANES).max(1)).enumerate().try_for_each_init(
                || [zeroed_vec(inputs * LANES), zeroed_vec(inputs * LANES)],
                |[rows, spare], (index, strip)| {
                    let first = index * LANES;
                    let (real, padding) = rows.split_at_mut((outputs - first).min(LANES) * inputs);
                    read(first * inputs, real)?;
                    padding.fill(T::default());
                    transpose(rows, spare, strip);
                    Ok(())
                },
            )
        })
    }

    /// The matrix whose [`packed`](Self::packed) values `fill` delivers.
    pub fn from_packed<T: Element, E>(
        outputs: usize,
        inputs: usize,
        fill: impl FnOnce(&mut [T]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut strips = zeroed_vec(outputs.next_multiple_of(LANES) * inputs);
        fill(&mut strips)?;
        Ok(Self::new(outputs, inputs, T::STRIPS(strips)))
    }

    /// A CPU's matrix, as it lies in memory.
    pub fn packed(&self) -> candle_core::Result<&[u8]> {
        self.check_packed()?;
        if let Strips::Quantized(bytes) = &self.strips {
            return Ok(bytes);
        }
        Ok(with_strips!(self, values => bytemuck::cast_slice(values)))
    }

    /// Packs row-major `values`.
    pub fn from_rows<T: Element>(values: &[T], outputs: usize, inputs: usize) -> Self {
        assert_eq!(values.len(), outputs * inputs);
        let Ok(matrix) = Self::pack(outputs, inputs, |offset, rows: &mut [T]| {
            rows.copy_from_slice(&values[offset..][..rows.len()]);
            Ok::<_, std::convert::Infallible>(())
        });
        matrix
    }

    /// A bf16 or f32 matrix for a GPU, with all axes after the first flattened. It may be on the host.
    pub fn for_gpu(values: &Tensor) -> candle_core::Result<Self> {
        let values = values.flatten_from(1)?;
        let (outputs, inputs) = values.dims2()?;
        Ok(Self::new(outputs, inputs, Strips::Plain(values)))
    }

    /// A GPU's matrix, as it lies in memory.
    pub fn plain(&self) -> candle_core::Result<&Tensor> {
        match &self.strips {
            Strips::Plain(values) => Ok(values),
            _ => candle_core::bail!("a CUDA kernel was given a matrix that is packed for the CPU"),
        }
    }

    pub(crate) fn check_packed(&self) -> candle_core::Result<()> {
        match self.strips {
            Strips::Plain(_) => candle_core::bail!("a CPU kernel was given a GPU's matrix"),
            _ => Ok(()),
        }
    }

    /// For the kernels that take no quantized matrix.
    pub(crate) fn check_floats(&self) -> candle_core::Result<()> {
        if let Some(quantization) = self.quantization {
            candle_core::bail!("this kernel takes no weights in {quantization}");
        }
        self.check_packed()
    }

    /// Whether computing in bf16 takes every weight as it is stored.
    pub(crate) fn is_rounded(&self) -> bool {
        // Not `get_or_init`, since a thread that waits for the pool may come here again.
        if self.is_rounded.get().is_none() {
            let answer =
                matches!(&self.strips, Strips::Bf16(values) if crate::cpu::is_rounded(values));
            self.is_rounded.set(answer).ok();
        }
        self.is_rounded.get() == Some(&true)
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub(crate) fn strip_count(&self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    /// A CPU's matrix as an ordinary tensor of its own type, `[outputs, inputs]`. A quantized matrix
    /// on the host gives f32, however it is laid out.
    pub fn rows(&self) -> candle_core::Result<Tensor> {
        if self.quantization.is_some() {
            return self.gather_rows(&Vec::from_iter(0..self.outputs as u32));
        }
        self.check_packed()?;
        let shape = (self.strip_count(), self.inputs, LANES);
        let strips = with_strips!(self, values => Tensor::from_vec(values.clone(), shape))?;
        strips.transpose(1, 2)?.flatten_to(1)?.narrow(0, 0, self.outputs)
    }

    /// The rows must exist.
    pub(crate) fn gather_rows(&self, rows: &[u32]) -> candle_core::Result<Tensor> {
        let offsets = |length: usize| {
            rows.iter().map(|&row| row as usize).flat_map(move |row| {
                (0..length).map(move |at| (row / LANES * length + at) * LANES + row % LANES)
            })
        };
        let values = match (self.quantization, &self.strips) {
            (Some(quantization), Strips::Plain(words)) => {
                let index = Tensor::vector(rows.iter().copied())?;
                let words = words.host()?.index_select(index.host()?, 0)?.flatten_all()?;
                let words: Vec<u32> = words.to_vec1()?;
                Tensor::vector(quantization.dequantize(bytemuck::cast_slice(&words), self.inputs))
            }
            (Some(quantization), _) => {
                let strips = self.packed()?;
                let bytes = offsets(quantization.row_bytes(self.inputs)).map(|at| strips[at]);
                Tensor::vector(quantization.dequantize(&bytes.collect::<Vec<_>>(), self.inputs))
            }
            (None, _) => {
                self.check_packed()?;
                with_strips!(self, values => Tensor::vector(offsets(self.inputs).map(|at| values[at])))
            }
        };
        values?.reshape((rows.len(), self.inputs))
    }

    pub(crate) fn unpack(&self) -> candle_core::Result<crate::HostTensor> {
        self.rows()?.host()?.to_dtype(DType::F32)
    }
}

/// Four interleavings transpose sixteen rows, and unlike a gather they vectorise.
fn transpose<T: Element>(rows: &mut [T], spare: &mut [T], strip: &mut [T]) {
    T::interleave(rows, spare);
    T::interleave(spare, rows);
    T::interleave(rows, spare);
    T::interleave(spare, strip);
}

/// Interleaves the two halves of `from`.
fn interleave<T: Copy>(from: &[T], to: &mut [T]) {
    let (first, second) = from.split_at(from.len() / 2);
    for (pair, (&one, &other)) in to.as_chunks_mut().0.iter_mut().zip(first.iter().zip(second)) {
        *pair = [one, other];
    }
}
