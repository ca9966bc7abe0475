//! Reading a parameter's values from wherever they come.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, WithDType};
use half::{bf16, f16};
use rollflow_kernels::{AllFinite, Element, QuantType};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::plan::Parameter;
use super::random;
use super::stored::StoredValues;
use crate::checkpoint::Stored;
use crate::error::{Error, Result, invalid};

/// A floating-point type, for resident weights or for stored latents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    F32,
    Bf16,
    F16,
}

impl Precision {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.dtype().as_str())
    }
}

/// Evaluates `$body` with `$name` standing for a precision's type.
macro_rules! with_float {
    ($precision:expr, $name:ident => $body:expr) => {
        match $precision {
            Precision::F32 => {
                type $name = f32;
                $body
            }
            Precision::Bf16 => {
                type $name = half::bf16;
                $body
            }
            Precision::F16 => {
                type $name = half::f16;
                $body
            }
        }
    };
}
pub(super) use with_float;

/// Values that can be read from any offset, as any dtype, and are checked as they are read.
#[derive(Clone)]
pub struct TensorSource<'a> {
    /// For error messages.
    name: String,
    /// The stored dtype, or for a quantized tensor one that holds its values exactly.
    pub precision: Precision,
    origin: Origin<'a>,
}

#[derive(Clone)]
enum Origin<'a> {
    Stored(StoredValues<'a>),
    Random(&'static str, &'a Parameter),
    /// Gives each element by its index.
    Computed(Arc<dyn Fn(usize) -> f32 + Send + Sync>),
}

impl<'a> TensorSource<'a> {
    pub fn new(name: &str, tensor: Stored<'a>) -> Result<Self> {
        let precision = match tensor.dtype {
            _ if tensor.blocks.is_some() || tensor.scales.is_some() => Precision::F32,
            Dtype::F32 => Precision::F32,
            Dtype::BF16 | Dtype::F8_E4M3 | Dtype::F8_E5M2 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
            other => {
                return Err(invalid!(
                    "tensor {name} is {other}; weights must be F32, BF16 or F16, or in a file FP8 or scaled I8"
                ));
            }
        };
        Ok(Self {
            name: name.to_owned(),
            precision,
            origin: Origin::Stored(StoredValues::new(name, tensor)?),
        })
    }

    fn synthetic(origin: Origin<'a>) -> Self {
        Self { name: String::new(), precision: Precision::Bf16, origin }
    }

    pub(super) fn random(component: &'static str, parameter: &'a Parameter) -> Self {
        Self::synthetic(Origin::Random(component, parameter))
    }

    pub fn identity(side: usize) -> Self {
        Self::synthetic(Origin::Computed(Arc::new(move |index| {
            f32::from(index.is_multiple_of(side + 1))
        })))
    }

    pub fn computed(name: &str, element: impl Fn(usize) -> f32 + Send + Sync + 'static) -> Self {
        Self {
            name: name.to_owned(),
            precision: Precision::F32,
            origin: Origin::Computed(Arc::new(element)),
        }
    }

    pub(super) fn named(self, name: String) -> Self {
        Self { name, ..self }
    }

    /// Starts at this element of a stored tensor, and wraps around at the end.
    pub fn starting_at(mut self, element: usize) -> Self {
        if let Origin::Stored(stored) = &mut self.origin {
            stored.first = element;
        }
        self
    }

    fn quantized(&self) -> Option<(&StoredValues<'a>, QuantType)> {
        let Origin::Stored(stored) = &self.origin else { return None };
        Some((stored, stored.quantization?))
    }

    /// Such as `bf16`, `fp8_e4m3` or `Q4_K`.
    pub fn type_name(&self) -> String {
        self.quantized()
            .map_or(self.precision.to_string(), |(_, quantization)| quantization.to_string())
    }

    /// The quantized type that rows of this length are stored in, if they are.
    pub(super) fn quantization_of_rows(&self, inputs: usize) -> Option<QuantType> {
        let (stored, quantization) = self.quantized()?;
        let fits = match quantization {
            QuantType::Blocks(_) => quantization.fits(inputs),
            QuantType::Scaled(_) => stored.unit() == inputs,
        };
        fits.then_some(quantization)
    }

    /// The bytes of the bucket that [`read`](Self::read) would take these values from.
    pub(super) fn byte_ranges(&self, offset: usize, count: usize) -> Vec<Range<usize>> {
        let Origin::Stored(stored) = &self.origin else { return Vec::new() };
        let byte =
            |index| stored.tensor.start as usize + index * self.precision.dtype().size_in_bytes();
        stored.runs(offset, count).into_iter().map(|run| byte(run.start)..byte(run.end)).collect()
    }

    /// Fills `rows` with quantized rows of `inputs` weights, from element `first` on. What is stored in
    /// that type is copied, and anything else is packed.
    pub(super) fn read_quantized(
        &self,
        quantization: QuantType,
        first: usize,
        inputs: usize,
        rows: &mut [u8],
    ) -> Result<()> {
        let row_bytes = quantization.row_bytes(inputs);
        let count = rows.len() / row_bytes * inputs;
        rows.fill(0);
        match (self.quantized(), quantization) {
            (Some((stored, _)), _) if self.quantization_of_rows(inputs) == Some(quantization) => {
                let mut rest = rows;
                for run in stored.runs(first, count) {
                    let (rows, later) = rest.split_at_mut(run.len() / inputs * row_bytes);
                    if !stored.read_rows(quantization, run.start, inputs, rows)? {
                        return Err(self.not_finite());
                    }
                    rest = later;
                }
            }
            (_, QuantType::Scaled(scaled)) if scaled.rotation.is_none() => {
                let mut values = vec![0.0; count];
                self.read(first, &mut values)?;
                values
                    .chunks(inputs)
                    .zip(rows.chunks_mut(row_bytes))
                    .for_each(|(values, row)| scaled.quantize(values, row));
            }
            _ => {
                return Err(invalid!(
                    "tensor {} is {}, but the model keeps it in {quantization}, which rollflow reads and does not write; \
                     send an adapter, or start from plain weights with --quantization",
                    self.name,
                    self.type_name()
                ));
            }
        }
        Ok(())
    }

    pub(super) fn hash_sample(&self, shape: &[usize], hasher: &mut Sha256) -> Result<()> {
        self.bytes(shape.iter().product::<usize>().min(256)).map(|bytes| hasher.update(bytes))
    }

    /// The first `elements`.
    pub fn floats(&self, elements: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; elements];
        self.read(0, &mut values).map(|()| values)
    }

    pub(super) fn not_finite(&self) -> Error {
        invalid!("tensor {} holds NaN or infinity", self.name)
    }

    pub(super) fn too_large_for(&self, dtype: DType) -> Error {
        invalid!("tensor {} has values too large for {}", self.name, dtype.as_str())
    }

    /// The first `elements`, in their stored dtype.
    pub fn bytes(&self, elements: usize) -> Result<Vec<u8>> {
        with_float!(self.precision, T => {
            let mut values: Vec<T> = bytemuck::zeroed_vec(elements);
            self.read(0, &mut values).map(|()| bytemuck::cast_slice(&values).to_vec())
        })
    }

    /// Whether the first `elements` equal those of `original` after a cast to this source's dtype.
    pub fn is_cast_of(&self, original: &Self, elements: usize) -> Result<bool> {
        with_float!(self.precision, T => self.equals_as::<T>(original, elements))
    }

    /// Compares the first `elements` of the two, read as `T`.
    pub(super) fn equals_as<T: Float>(&self, other: &Self, elements: usize) -> Result<bool> {
        const CHUNK_ELEMENTS: usize = 1 << 16;
        for first in (0..elements).step_by(CHUNK_ELEMENTS) {
            let chunk = |source: &Self| {
                let mut values: Vec<T> = bytemuck::zeroed_vec(CHUNK_ELEMENTS.min(elements - first));
                source.read(first, &mut values).map(|()| values)
            };
            if chunk(self)? != chunk(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fills `values` from element `first` on.
    pub(super) fn read<T: Float>(&self, first: usize, values: &mut [T]) -> Result<()> {
        match self.precision.dtype() == T::DTYPE {
            true => self.read_as_stored(first, values),
            false => with_float!(self.precision, S => self.read_converting::<S, T>(first, values)),
        }
    }

    fn read_as_stored<T: Float>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        match &self.origin {
            Origin::Random(component, parameter) => {
                let drawn = random::values(component, parameter, offset);
                values.iter_mut().zip(drawn).for_each(|(value, drawn)| *value = T::NARROW(drawn));
            }
            Origin::Computed(element) => {
                values
                    .iter_mut()
                    .zip(offset..)
                    .for_each(|(value, index)| *value = T::NARROW(element(index)));
            }
            Origin::Stored(stored) => {
                let mut done = 0;
                for run in stored.runs(offset, values.len()) {
                    let values = &mut values[done..done + run.len()];
                    done += run.len();
                    let Some(quantization) = stored.quantization else {
                        stored
                            .tensor
                            .read(run.start * size_of::<T>(), bytemuck::cast_slice_mut(values))?;
                        continue;
                    };
                    let widened =
                        stored.dequantize(quantization, run)?.ok_or_else(|| self.not_finite())?;
                    values.iter_mut().zip(widened).for_each(|(value, x)| *value = T::NARROW(x));
                }
            }
        }
        if T::all_finite(values) { Ok(()) } else { Err(self.not_finite()) }
    }

    fn read_converting<S: Float, T: Float>(&self, first: usize, values: &mut [T]) -> Result<()> {
        let mut stored: Vec<S> = bytemuck::zeroed_vec(values.len());
        self.read_as_stored(first, &mut stored)?;
        for (value, stored) in values.iter_mut().zip(stored) {
            *value = T::NARROW(S::WIDEN(stored));
        }
        if T::all_finite(values) { Ok(()) } else { Err(self.too_large_for(T::DTYPE)) }
    }
}

pub(super) trait Float: Element + WithDType + AllFinite {
    const WIDEN: fn(Self) -> f32;
    const NARROW: fn(f32) -> Self;
}

macro_rules! float {
    ($type:ty, $narrow:expr) => {
        impl Float for $type {
            const WIDEN: fn(Self) -> f32 = f32::from;
            const NARROW: fn(f32) -> Self = $narrow;
        }
    };
}

float!(f32, f32::from);
float!(bf16, bf16::from_f32);
float!(f16, f16::from_f32);
