//! Moving weights onto a GPU and off it, in ways that can be undone or cannot fail.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Error, Result};

use crate::cuda::Gpu;
use crate::{Kernels, Tensor};

/// Page-locked host memory, which holds a GPU's weights while they are offloaded.
pub struct Pinned(std::sync::Mutex<crate::cuda::pinned::Pinned>);

/// Bytes of an allocation that another process has shared through CUDA IPC.
pub struct SharedRange {
    pub handle: [u8; 64],
    pub bytes: Range<usize>,
}

/// A tensor within a [`SharedRange`], and the type that it is wanted in.
pub struct Import {
    /// In bytes, from the start of the range.
    pub offset: usize,
    pub stored: DType,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Import {
    /// The size of the imported copy.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size_in_bytes()
    }

    /// A kernel can read only values that start at a multiple of their size.
    pub fn is_aligned(&self, range: &SharedRange) -> bool {
        (range.bytes.start + self.offset).is_multiple_of(self.stored.size_in_bytes())
    }
}

pub enum Imported {
    Finite(Tensor),
    NotFinite,
    /// A value overflows the wanted type.
    TooLarge,
}

impl Pinned {
    /// Waits for any copy that is under way.
    pub fn with_bytes<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        crate::cuda::lock(&self.0).bytes().map(work)
    }
}

impl Kernels {
    fn require_gpu(&self) -> Result<&Arc<Gpu>> {
        self.gpu().ok_or_else(|| Error::msg("this needs a GPU, and the engine runs on the CPU"))
    }

    pub fn pin(&self, bytes: usize) -> Result<Pinned> {
        self.require_gpu()?.pin(bytes).map(|buffer| Pinned(buffer.into()))
    }

    /// Copies a GPU's tensor into a buffer of its size.
    pub fn copy_out(&self, x: &Tensor, to: &Pinned) -> Result<()> {
        self.require_gpu()?.copy_out(x, &mut crate::cuda::lock(&to.0))
    }

    /// Queues an upload of the whole buffer into a new tensor.
    pub fn copy_in(&self, from: &Pinned, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.require_gpu()?.copy_in(&mut crate::cuda::lock(&from.0), shape, dtype)
    }

    /// Returns a function that writes each pair's first tensor over its second, on the GPU. All checks
    /// and allocations happen here, so only a lost GPU can make that function fail.
    pub fn prepare_overwrite(
        &self,
        pairs: Vec<(Tensor, Tensor)>,
    ) -> Result<impl FnOnce() -> Result<()>> {
        let gpu = (!pairs.is_empty()).then(|| self.require_gpu()).transpose()?;
        let buffers = gpu.map(|gpu| gpu.prepare_overwrite(&pairs)).transpose()?;
        let prepared = gpu.zip(buffers);
        Ok(move || prepared.map_or(Ok(()), |(gpu, buffers)| gpu.overwrite(&pairs, buffers)))
    }

    pub fn read_shared(&self, range: &SharedRange) -> Result<Vec<u8>> {
        self.require_gpu()?.read_shared(range)
    }

    /// Copies tensors out of the range, without leaving the GPU. The copies share one allocation.
    pub fn import_shared(&self, range: &SharedRange, imports: &[Import]) -> Result<Vec<Imported>> {
        self.require_gpu()?.import_shared(range, imports)
    }

    /// Graphs hold the addresses of weights, so they must be dropped before any weight moves.
    pub fn forget_graphs(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| gpu.forget_graphs())
    }

    /// Gives the driver back all that is not a live tensor: graphs, workspaces and spare memory.
    pub fn release_working_memory(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| gpu.release_working_memory())
    }
}
