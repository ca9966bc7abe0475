//! The tensor that operations take: one of candle's on the host, or a view of GPU memory.
//!
//! candle's own CUDA tensors would link NVIDIA's libraries into the binary and need nvcc to build.
//! Views work on both devices. Whatever computes is a method of [`Kernels`](crate::Kernels), except
//! for a few helpers that only take host tensors.

mod host;
mod view;

use std::fmt;
use std::sync::Arc;

use candle_core::shape::Dim;
use candle_core::{DType, Layout, Result, Shape, bail};

use crate::cuda::Allocation;

pub type HostTensor = candle_core::Tensor;

/// A clone shares the values.
#[derive(Clone)]
pub struct Tensor(Storage);

#[derive(Clone)]
enum Storage {
    Host(HostTensor),
    Gpu(Arc<GpuView>),
}

pub(crate) struct GpuView {
    pub allocation: Arc<Allocation>,
    pub dtype: DType,
    pub layout: Layout,
}

impl From<HostTensor> for Tensor {
    fn from(tensor: HostTensor) -> Self {
        Self(Storage::Host(tensor))
    }
}

impl From<GpuView> for Tensor {
    fn from(view: GpuView) -> Self {
        Self(Storage::Gpu(Arc::new(view)))
    }
}

impl AsRef<Self> for Tensor {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let device = if self.is_on_gpu() { "cuda" } else { "cpu" };
        write!(formatter, "{}{:?} on {device}", self.dtype().as_str(), self.dims())
    }
}

impl Tensor {
    pub fn host(&self) -> Result<&HostTensor> {
        match &self.0 {
            Storage::Host(tensor) => Ok(tensor),
            Storage::Gpu(_) => bail!("the host cannot read {self:?}"),
        }
    }

    pub(crate) fn gpu_view(&self) -> Option<&GpuView> {
        match &self.0 {
            Storage::Host(_) => None,
            Storage::Gpu(view) => Some(view),
        }
    }

    pub fn is_on_gpu(&self) -> bool {
        self.gpu_view().is_some()
    }

    /// A number that only this tensor's clones share, while it lives.
    pub fn id(&self) -> usize {
        // Every clone borrows the same layout.
        std::ptr::from_ref(self.layout()).addr()
    }

    pub fn dtype(&self) -> DType {
        match &self.0 {
            Storage::Host(tensor) => tensor.dtype(),
            Storage::Gpu(view) => view.dtype,
        }
    }

    pub fn layout(&self) -> &Layout {
        match &self.0 {
            Storage::Host(tensor) => tensor.layout(),
            Storage::Gpu(view) => &view.layout,
        }
    }

    pub fn shape(&self) -> &Shape {
        self.layout().shape()
    }

    pub fn dims(&self) -> &[usize] {
        self.shape().dims()
    }

    pub fn dim(&self, axis: impl Dim) -> Result<usize> {
        self.layout().dim(axis)
    }

    pub fn dims2(&self) -> Result<(usize, usize)> {
        self.shape().dims2()
    }

    pub fn dims3(&self) -> Result<(usize, usize, usize)> {
        self.shape().dims3()
    }

    pub fn rank(&self) -> usize {
        self.shape().rank()
    }

    pub fn elem_count(&self) -> usize {
        self.shape().elem_count()
    }

    pub fn byte_count(&self) -> usize {
        self.elem_count() * self.dtype().size_in_bytes()
    }

    pub fn stride(&self) -> &[usize] {
        self.layout().stride()
    }

    pub fn is_contiguous(&self) -> bool {
        self.layout().is_contiguous()
    }
}
