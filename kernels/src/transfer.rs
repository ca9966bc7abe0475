//! Moving tensors between the host and the device that kernels run on.

use bytemuck::Pod;
use candle_core::{DType, WithDType};

use crate::{Kernels, Result, Tensor};

/// A tensor on its way to the host.
pub struct Download(Transit);

enum Transit {
    Arrived(Tensor),
    Copying(crate::cuda::transfer::Pending),
}

impl Download {
    /// Returns the tensor, as f32 if it was bf16.
    pub fn wait(self) -> Result<Tensor> {
        let x = self.wait_unwidened()?;
        if x.dtype() == DType::BF16 { x.to_dtype(DType::F32) } else { Ok(x) }
    }

    pub fn wait_unwidened(self) -> Result<Tensor> {
        match self.0 {
            Transit::Arrived(tensor) => Ok(tensor),
            Transit::Copying(pending) => pending.wait(),
        }
    }
}

/// A tensor on its way to a GPU.
pub struct Upload(crate::cuda::transfer::Arriving);

impl Upload {
    /// The tensor, for work that is queued from now on.
    pub fn join(mut self) -> Result<Tensor> {
        self.0.join()
    }
}

impl Kernels {
    /// Starts a copy to the GPU, which holds up none of the work that is queued after it.
    pub fn upload_ahead(&self, x: &Tensor) -> Result<Upload> {
        self.require_gpu()?.upload_ahead(x).map(Upload)
    }

    /// Uploads a host tensor in the activation dtype.
    pub fn upload(&self, x: &Tensor) -> Result<Tensor> {
        self.upload_unrounded(&x.to_dtype(self.activation_type())?)
    }

    /// Uploads a host tensor in its own dtype, as latents need.
    pub fn upload_unrounded(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Cuda(gpu) => gpu.upload(x),
            _ => x.contiguous(),
        }
    }

    /// Makes a tensor of what `read(offset, piece)` delivers. On its way to a GPU it is read
    /// straight into pinned memory, and only a piece is on the host at a time.
    pub fn upload_pieces<T: WithDType + Pod, E>(
        &self,
        shape: &[usize],
        read: impl Fn(usize, &mut [T]) -> Result<(), E>,
    ) -> Result<Result<Tensor, E>> {
        if let Self::Cuda(gpu) = self {
            return gpu.upload_pieces(shape, read);
        }
        let mut values = bytemuck::zeroed_vec(shape.iter().product());
        match read(0, &mut values) {
            Ok(()) => Tensor::from_vec(values, shape).map(Ok),
            Err(error) => Ok(Err(error)),
        }
    }

    /// Hands a GPU's tensor to `write(offset in bytes, piece)` straight from pinned memory, while
    /// the next piece is on its way.
    pub fn download_pieces<E>(
        &self,
        x: &Tensor,
        write: impl Fn(usize, &[u8]) -> Result<(), E>,
    ) -> Result<Result<(), E>> {
        self.require_gpu()?.download_pieces(x, write)
    }

    /// Starts a copy to the host, which holds up none of the work that is queued after it.
    pub fn download(&self, x: &Tensor) -> Result<Download> {
        if let (Self::Cuda(gpu), true) = (self, x.is_on_gpu()) {
            return Ok(Download(Transit::Copying(gpu.download(x)?)));
        }
        Ok(Download(Transit::Arrived(x.clone())))
    }
}
