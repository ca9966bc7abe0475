//! Moving weights onto a GPU and off it, in ways that can be undone or cannot fail.

#![cfg_attr(not(feature = "cuda"), expect(unused_variables))]

use std::ops::Range;

use candle_core::{Error, Result, Tensor};

use crate::Kernels;

/// Page-locked host memory, where a GPU's weights wait.
pub struct Pinned(#[cfg(feature = "cuda")] std::sync::Mutex<crate::cuda::pinned::Pinned>);

/// Bytes of an allocation that another process has shared through CUDA IPC.
pub struct SharedRange {
    pub handle: [u8; 64],
    pub bytes: Range<usize>,
}

fn no_gpu<T>() -> Result<T> {
    Err(Error::msg("this needs a GPU, and the engine runs on the CPU"))
}

impl Pinned {
    /// Waits for any copy that is under way.
    pub fn with_bytes<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        #[cfg(feature = "cuda")]
        return crate::cuda::lock(&self.0).bytes().map(work);
        #[cfg(not(feature = "cuda"))]
        no_gpu()
    }
}

impl Kernels {
    pub fn pin(&self, bytes: usize) -> Result<Pinned> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.pin(bytes).map(|buffer| Pinned(buffer.into())),
            _ => no_gpu(),
        }
    }

    /// Copies a GPU's tensor into a buffer of its size.
    pub fn copy_out(&self, x: &Tensor, to: &Pinned) -> Result<()> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.copy_out(x, &mut crate::cuda::lock(&to.0)),
            _ => no_gpu(),
        }
    }

    /// Queues the making of a bf16 tensor from a buffer of its size.
    pub fn copy_in(&self, from: &Pinned, shape: &[usize]) -> Result<Tensor> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.copy_in(&mut crate::cuda::lock(&from.0), shape),
            _ => no_gpu(),
        }
    }

    /// Writes each host tensor over its GPU tensor, both bf16. All that it needs is taken before the
    /// first write, so only a lost GPU can leave it half done.
    pub fn overwrite(&self, from_and_to: &[(Tensor, Tensor)]) -> Result<()> {
        match self {
            _ if from_and_to.is_empty() => Ok(()),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.overwrite(from_and_to),
            _ => no_gpu(),
        }
    }

    pub fn read_shared(&self, range: &SharedRange) -> Result<Vec<u8>> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.read_shared(range),
            _ => no_gpu(),
        }
    }

    /// Graphs hold the addresses of weights, so they must go before any of those does.
    pub fn forget_graphs(&self) -> Result<()> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.forget_graphs(),
            _ => Ok(()),
        }
    }

    /// Gives the driver back all that is not a live tensor: graphs, workspaces and spare memory.
    pub fn release_working_memory(&self) -> Result<()> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => gpu.release_working_memory(),
            _ => Ok(()),
        }
    }
}
