//! Allocating tensors on the GPU, and finding their addresses.

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaContext, DevicePtr, DriverError, result, sys};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, DType, Error, Storage, Tensor, bail};

use super::{Gpu, lock};
use crate::{GpuMemory, OutOfMemory, Result};

/// A device address; zero for an operand that is absent.
pub(super) type Address = sys::CUdeviceptr;

/// By default the pool hands its memory back at every wait, and must map it again for each step.
pub(super) fn keep_freed_memory(context: &CudaContext) -> Result<(), DriverError> {
    let mut threshold = u64::MAX;
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the device is open, and this attribute is a u64.
    unsafe {
        let pool = result::device::get_default_mem_pool(context.cu_device())?;
        result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast())
    }
}

impl Gpu {
    /// A tensor for a kernel to fill. Its address is a multiple of 256.
    pub(crate) fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let count = shape.iter().product::<usize>().max(1);
        // SAFETY: every bit pattern is a value of these types, and the host never reads them here.
        let allocate = || unsafe {
            match dtype {
                DType::BF16 => self.stream.alloc(count).map(CudaStorageSlice::BF16),
                DType::F32 => self.stream.alloc(count).map(CudaStorageSlice::F32),
                DType::F64 => self.stream.alloc(count).map(CudaStorageSlice::F64),
                DType::U32 => self.stream.alloc(count).map(CudaStorageSlice::U32),
                _ => Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED)),
            }
        };
        const FULL: DriverError = DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        let mut slice = allocate();
        if matches!(slice, Err(FULL)) && lock(&self.capturing).is_none() {
            self.release_spare_memory()?;
            slice = allocate();
        }
        if matches!(slice, Err(FULL)) {
            let action = format!("hold a tensor of shape {shape:?} in {}", dtype.as_str());
            return Err(self.out_of_memory(action, Some((count * dtype.size_in_bytes()) as u64)));
        }
        let slice = self.checked("allocate a tensor", slice)?;
        let storage = CudaStorage { slice, device: self.device.as_cuda_device()?.clone() };
        Ok(Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false))
    }

    /// Fills a new tensor with zeros.
    pub(super) fn clear(&self, x: &Tensor) -> Result<()> {
        let (start, bytes) =
            (self.dense(x, x.dtype())?, x.elem_count() * x.dtype().size_in_bytes());
        self.bind()?;
        // SAFETY: the tensor is contiguous, with that many bytes.
        let cleared = unsafe { result::memset_d8_async(start, 0, bytes, self.stream.cu_stream()) };
        self.checked("clear a tensor", cleared)
    }

    /// The address of a view's first element. It is good for work that is queued while the tensor
    /// lives, since freeing is queued too.
    pub(super) fn address(&self, x: &Tensor) -> Result<Address> {
        let (storage, layout) = x.storage_and_layout();
        let start = match &*storage {
            Storage::Cuda(own) if x.device().same_device(&self.device) => match &own.slice {
                CudaStorageSlice::BF16(slice) => slice.device_ptr(&self.stream).0,
                CudaStorageSlice::F32(slice) => slice.device_ptr(&self.stream).0,
                CudaStorageSlice::F64(slice) => slice.device_ptr(&self.stream).0,
                CudaStorageSlice::U32(slice) => slice.device_ptr(&self.stream).0,
                _ => bail!("no CUDA kernel takes {:?}", x.dtype()),
            },
            _ => bail!("a CUDA kernel was given a tensor from another device"),
        };
        Ok(start + (layout.start_offset() * x.dtype().size_in_bytes()) as u64)
    }

    /// The address of a tensor that a kernel will walk as one array of `dtype`.
    pub(super) fn dense<'a>(
        &self,
        x: impl Into<Option<&'a Tensor>>,
        dtype: DType,
    ) -> Result<Address> {
        let Some(x) = x.into() else { return Ok(0) };
        if x.dtype() != dtype || !x.is_contiguous() {
            bail!("a kernel needs contiguous {dtype:?}, not {:?} by {:?}", x.dtype(), x.stride());
        }
        self.address(x)
    }

    pub(crate) fn make_room(&self, wanted: u64) -> Result<GpuMemory> {
        let read = || self.checked("measure its memory", self.memory());
        if read()?.free < wanted {
            self.release_spare_memory()?;
        }
        read()
    }

    fn memory(&self) -> Result<GpuMemory, DriverError> {
        let (free, total) = self.stream.context().mem_get_info()?;
        Ok(GpuMemory { free: free as u64, total: total as u64 })
    }

    /// Tensors and graphs each keep a pool, from which the other cannot draw.
    pub(super) fn release_spare_memory(&self) -> Result<()> {
        self.synchronize()?;
        let device = self.stream.context().cu_device();
        // SAFETY: the device is open, and only memory that nothing uses is released.
        let trimmed = unsafe {
            result::device::get_default_mem_pool(device)
                .and_then(|pool| result::mem_pool::trim_to(pool, 0))
                .and_then(|()| sys::cuDeviceGraphMemTrim(device).result())
        };
        self.checked("release memory", trimmed)
    }

    pub(super) fn out_of_memory(&self, action: String, bytes: Option<u64>) -> Error {
        let memory = self.memory().unwrap_or(GpuMemory { free: 0, total: 0 });
        Error::Cuda(Box::new(OutOfMemory { action, bytes, memory }))
    }
}
