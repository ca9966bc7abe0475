//! Views, which share their tensor's values. They have the names and meanings of candle's.

use candle_core::shape::{Dim, Dims, ShapeWithOneHole};
use candle_core::{Layout, Result, Shape, bail};

use super::{GpuView, HostTensor, Storage, Tensor};

impl Tensor {
    fn view(
        &self,
        on_host: impl FnOnce(&HostTensor) -> Result<HostTensor>,
        on_gpu: impl FnOnce(&Layout) -> Result<Layout>,
    ) -> Result<Self> {
        match &self.0 {
            Storage::Host(tensor) => on_host(tensor).map(Self::from),
            Storage::Gpu(view) => Ok(Self::from(GpuView {
                allocation: view.allocation.clone(),
                dtype: view.dtype,
                layout: on_gpu(&view.layout)?,
            })),
        }
    }

    pub fn narrow(&self, axis: impl Dim, start: usize, length: usize) -> Result<Self> {
        let axis = axis.to_index(self.shape(), "narrow")?;
        self.view(|x| x.narrow(axis, start, length), |layout| layout.narrow(axis, start, length))
    }

    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.view(|x| x.transpose(first, second), |layout| layout.transpose(first, second))
    }

    pub fn permute(&self, axes: impl Dims) -> Result<Self> {
        let axes = axes.to_indexes(self.shape(), "permute")?;
        self.view(|x| x.permute(&axes[..]), |layout| layout.permute(&axes))
    }

    pub fn broadcast_as(&self, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        self.view(|x| x.broadcast_as(&shape), |layout| layout.broadcast_as(&shape))
    }

    /// A host tensor that is not contiguous is copied. A GPU's is refused, since a copy is a kernel.
    pub fn reshape(&self, shape: impl ShapeWithOneHole) -> Result<Self> {
        let shape = shape.into_shape(self.elem_count())?;
        let on_gpu = |layout: &Layout| {
            if !layout.is_contiguous() {
                bail!("{self:?} has strides {:?}, so it has no view as {shape:?}", layout.stride());
            }
            Ok(Layout::contiguous_with_offset(&shape, layout.start_offset()))
        };
        self.view(|x| x.reshape(&shape), on_gpu)
    }

    pub fn squeeze(&self, axis: usize) -> Result<Self> {
        if self.dim(axis)? != 1 {
            bail!("axis {axis} of {self:?} cannot be squeezed");
        }
        let on_gpu = |layout: &Layout| {
            let mut dims = layout.dims().to_vec();
            let mut strides = layout.stride().to_vec();
            dims.remove(axis);
            strides.remove(axis);
            Ok(Layout::new(dims.into(), strides, layout.start_offset()))
        };
        self.view(|x| x.squeeze(axis), on_gpu)
    }

    pub fn unsqueeze(&self, axis: usize) -> Result<Self> {
        let axis = axis.to_index_plus_one(self.shape(), "unsqueeze")?;
        let on_gpu = |layout: &Layout| {
            let mut dims = layout.dims().to_vec();
            let mut strides = layout.stride().to_vec();
            dims.insert(axis, 1);
            strides.insert(axis, strides.get(axis).copied().unwrap_or(1));
            Ok(Layout::new(dims.into(), strides, layout.start_offset()))
        };
        self.view(|x| x.unsqueeze(axis), on_gpu)
    }

    /// The transpose of a matrix.
    pub fn t(&self) -> Result<Self> {
        self.dims2().and_then(|_| self.transpose(0, 1))
    }

    pub fn get(&self, index: usize) -> Result<Self> {
        self.narrow(0, index, 1)?.squeeze(0)
    }

    /// `count` equal parts.
    pub fn chunk(&self, count: usize, axis: usize) -> Result<Vec<Self>> {
        let size = self.dim(axis)?;
        if count == 0 || !size.is_multiple_of(count) {
            bail!("axis {axis} of {self:?} does not divide into {count} parts");
        }
        (0..count).map(|part| self.narrow(axis, part * size / count, size / count)).collect()
    }

    /// Merges the axes from `first` to `last`, both included.
    pub fn flatten(&self, first: usize, last: usize) -> Result<Self> {
        self.dim(first.max(last))?;
        if first >= last {
            return Ok(self.clone());
        }
        let dims = self.dims();
        let merged = dims[first..=last].iter().product();
        self.reshape([&dims[..first], &[merged], &dims[last + 1..]].concat())
    }

    pub fn flatten_to(&self, last: usize) -> Result<Self> {
        self.flatten(0, last)
    }

    pub fn flatten_from(&self, first: usize) -> Result<Self> {
        self.flatten(first, self.rank().saturating_sub(1))
    }

    pub fn flatten_all(&self) -> Result<Self> {
        self.reshape(self.elem_count())
    }
}
