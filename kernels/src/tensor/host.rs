//! Making, converting and reading tensors on the host. Each of these refuses a GPU's tensor.

use candle_core::shape::ShapeWithOneHole;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, WithDType, bail};

use super::{HostTensor, Tensor};

impl Tensor {
    pub fn from_vec<T: WithDType>(values: Vec<T>, shape: impl ShapeWithOneHole) -> Result<Self> {
        HostTensor::from_vec(values, shape, &Device::Cpu).map(Self::from)
    }

    /// A tensor with one axis.
    pub fn vector<T: WithDType>(values: impl IntoIterator<Item = T>) -> Result<Self> {
        HostTensor::from_iter(values, &Device::Cpu).map(Self::from)
    }

    pub fn from_bytes(bytes: &[u8], dtype: DType, shape: &[usize]) -> Result<Self> {
        HostTensor::from_raw_buffer(bytes, dtype, shape, &Device::Cpu).map(Self::from)
    }

    pub fn zeros(shape: impl Into<Shape>, dtype: DType) -> Result<Self> {
        HostTensor::zeros(shape, dtype, &Device::Cpu).map(Self::from)
    }

    pub fn cat(parts: &[impl AsRef<Self>], axis: usize) -> Result<Self> {
        let parts = parts.iter().map(|part| part.as_ref().host()).collect::<Result<Vec<_>>>()?;
        HostTensor::cat(&parts, axis).map(Self::from)
    }

    pub fn pad_with_zeros(&self, axis: usize, before: usize, after: usize) -> Result<Self> {
        self.map_host(|x| x.pad_with_zeros(axis, before, after))
    }

    /// Applies any of candle's operations.
    pub fn map_host(&self, work: impl FnOnce(&HostTensor) -> Result<HostTensor>) -> Result<Self> {
        work(self.host()?).map(Self::from)
    }

    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        self.map_host(|x| x.to_dtype(dtype))
    }

    pub fn contiguous(&self) -> Result<Self> {
        self.map_host(HostTensor::contiguous)
    }

    /// Lends the values' bytes, in row-major order.
    pub fn with_bytes<T>(&self, work: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let x = self.contiguous()?;
        let (storage, layout) = x.host()?.storage_and_layout();
        let bytes: &[u8] = match &*storage {
            Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
            Storage::Cpu(CpuStorage::U32(values)) => bytemuck::cast_slice(values),
            _ => bail!("the bytes of {self:?} cannot be read"),
        };
        Ok(work(&bytes[layout.start_offset() * x.dtype().size_in_bytes()..][..x.byte_count()]))
    }

    pub fn to_vec1<T: WithDType>(&self) -> Result<Vec<T>> {
        self.host()?.to_vec1()
    }

    pub fn to_vec2<T: WithDType>(&self) -> Result<Vec<Vec<T>>> {
        self.host()?.to_vec2()
    }
}
