//! Tensors in requests and results: a type, a shape and little-endian bytes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use candle_core::DType;
use half::{bf16, f16};
use rollflow_kernels::Tensor;

use crate::error::{Computed, Result, require};
use crate::weights::Precision;

pub(crate) type Arrays = BTreeMap<String, Array>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    U8,
    I64,
    Bf16,
    F16,
    F32,
}

impl ElementType {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
            Self::I64 => 8,
        }
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::Bf16 | Self::F16 | Self::F32)
    }
}

impl From<Precision> for ElementType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::Bf16,
            Precision::F16 => Self::F16,
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A row-major tensor in host memory. Two are equal when their bits are.
#[derive(Clone, PartialEq, Eq)]
pub struct Array {
    element: ElementType,
    shape: Vec<usize>,
    /// Shared, so that a request or a trajectory is cheap to clone.
    bytes: Arc<Vec<u8>>,
}

/// The part of an [`Array`] at some leading indices. Equal bits make equal slices, which is how
/// identical inputs are found.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Slice<'a> {
    pub element: ElementType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl Array {
    /// Takes little-endian `bytes`, which must fill `shape` exactly.
    pub fn new(element: ElementType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        let needed = shape.iter().try_fold(element.size(), |size, &axis| size.checked_mul(axis));
        require!(
            needed == Some(bytes.len()),
            "{} bytes do not make a {element} tensor of shape {shape:?}",
            bytes.len()
        );
        Ok(Self { element, shape: shape.to_vec(), bytes: bytes.into() })
    }

    pub fn from_f32(shape: &[usize], values: &[f32]) -> Result<Self> {
        Self::new(ElementType::F32, shape, bytemuck::cast_slice(values).to_vec())
    }

    pub(crate) fn floats(values: &[f32]) -> Self {
        let bytes = bytemuck::cast_slice(values).to_vec();
        Self { element: ElementType::F32, shape: vec![values.len()], bytes: bytes.into() }
    }

    pub(crate) fn indices(values: impl IntoIterator<Item = usize>) -> Self {
        let bytes: Vec<u8> =
            values.into_iter().flat_map(|value| (value as i64).to_le_bytes()).collect();
        Self { element: ElementType::I64, shape: vec![bytes.len() / 8], bytes: bytes.into() }
    }

    /// `shape` must have as many elements.
    pub(crate) fn reshaped(self, shape: Vec<usize>) -> Self {
        assert_eq!(shape.iter().product::<usize>(), self.shape.iter().product::<usize>());
        Self { shape, ..self }
    }

    pub(crate) fn zeros(element: ElementType, shape: &[usize]) -> Self {
        let bytes = vec![0; shape.iter().product::<usize>() * element.size()];
        Self { element, shape: shape.to_vec(), bytes: bytes.into() }
    }

    pub fn element_type(&self) -> ElementType {
        self.element
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        Arc::unwrap_or_clone(self.bytes)
    }

    /// Every element as f32, which is exact for all but integers above 2²⁴.
    pub fn to_f32(&self) -> Vec<f32> {
        self.at(&[]).values()
    }

    fn range(&self, indices: &[usize]) -> std::ops::Range<usize> {
        let (leading, rest) = self.shape.split_at(indices.len());
        assert!(indices.iter().zip(leading).all(|(index, axis)| index < axis));
        let length = rest.iter().product::<usize>() * self.element.size();
        let number =
            indices.iter().zip(leading).fold(0, |number, (index, axis)| number * axis + index);
        number * length..(number + 1) * length
    }

    pub(crate) fn at(&self, indices: &[usize]) -> Slice<'_> {
        let shape = &self.shape[indices.len()..];
        Slice { element: self.element, shape, bytes: &self.bytes[self.range(indices)] }
    }

    /// Stores `values` at `indices`, rounded to the array's type.
    pub(crate) fn set(&mut self, indices: &[usize], values: &[f32]) {
        fn fill<const N: usize>(bytes: &mut [u8], values: &[f32], encode: impl Fn(f32) -> [u8; N]) {
            assert_eq!(bytes.len(), values.len() * N);
            for (slot, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                *slot = encode(value);
            }
        }
        let range = self.range(indices);
        let bytes = &mut Arc::make_mut(&mut self.bytes)[range];
        match self.element {
            ElementType::U8 => fill(bytes, values, |x| [x.round_ties_even() as u8]),
            ElementType::I64 => fill(bytes, values, |x| (x as i64).to_le_bytes()),
            ElementType::Bf16 => fill(bytes, values, |x| bf16::from_f32(x).to_le_bytes()),
            ElementType::F16 => fill(bytes, values, |x| f16::from_f32(x).to_le_bytes()),
            ElementType::F32 => fill(bytes, values, f32::to_le_bytes),
        }
    }

    /// Checks that this is a floating-point tensor with no NaN or infinity in it.
    pub(crate) fn check_finite(&self, name: &str) -> Result<()> {
        require!(
            field = name,
            self.element.is_float(),
            "tensor {name} is {}; it must be f32, bf16 or f16",
            self.element
        );
        const PIECE: usize = 1 << 16;
        let mut pieces =
            self.bytes.chunks(PIECE).map(|bytes| Slice { bytes, ..self.at(&[]) }.values());
        let is_finite = pieces.all(|piece| piece.iter().all(|x| x.is_finite()));
        require!(field = name, is_finite, "tensor {name} holds NaN or infinity");
        Ok(())
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {:?}", self.element, self.shape)
    }
}

impl Slice<'_> {
    pub fn values(&self) -> Vec<f32> {
        fn decode<const N: usize>(bytes: &[u8], decode: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            bytes.as_chunks().0.iter().map(|&element| decode(element)).collect()
        }
        match self.element {
            ElementType::U8 => decode(self.bytes, |[byte]| f32::from(byte)),
            ElementType::I64 => decode(self.bytes, |bytes| i64::from_le_bytes(bytes) as f32),
            ElementType::Bf16 => decode(self.bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            ElementType::F16 => decode(self.bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            ElementType::F32 => decode(self.bytes, f32::from_le_bytes),
        }
    }

    /// The slice as an f32 tensor.
    pub fn tensor(&self) -> Result<Tensor> {
        Tensor::from_vec(self.values(), self.shape).computed()
    }
}

/// A tensor's elements, in order.
pub(crate) fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.flatten_all().and_then(|flat| flat.to_dtype(DType::F32)?.to_vec1()).computed()
}
