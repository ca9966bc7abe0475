//! One parameter's value, in the form that the kernels want it.

use candle_core::{DType, Device, Storage, Tensor};
use half::bf16;
use rayon::prelude::*;
use rollflow_kernels::{Kernels, Matrix};

use super::plan::Layout;
use super::sources::{Float, with_float};
use super::{Precision, Source};
use crate::error::{Computed, Result, failed};

/// Values that one thread reads at a time.
const PIECE: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Cpu,
    Gpu,
    /// On the host, and uploaded to a GPU for each use.
    Offloaded,
}

#[derive(Clone)]
pub struct Form {
    pub shape: Vec<usize>,
    pub layout: Layout,
    /// What its values are rounded to.
    pub precision: Precision,
    pub place: Place,
}

pub(super) enum Value {
    Matrix(Matrix),
    Tensor(Tensor),
}

impl Form {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.held_as().dtype().size_in_bytes()
    }

    fn is_matrix(&self) -> bool {
        matches!(self.layout, Layout::Matrix | Layout::Filter)
    }

    fn is_packed(&self) -> bool {
        self.is_matrix() && self.place == Place::Cpu
    }

    fn held_as(&self) -> Precision {
        let is_widened = self.layout == Layout::Vector && self.place == Place::Cpu;
        if is_widened { Precision::F32 } else { self.precision }
    }

    fn sides(&self) -> (usize, usize) {
        (self.shape[0], self.elements() / self.shape[0])
    }

    /// Reads, checks and casts a value. It stays on the host, whatever its place.
    pub(super) fn read(&self, source: &Source) -> Result<Value> {
        with_float!(self.precision, T => if self.is_packed() {
            let (outputs, inputs) = self.sides();
            Matrix::pack(outputs, inputs, |first, rows: &mut [T]| source.read(first, rows)).map(Value::Matrix)
        } else {
            let values = self.on_host(|values: &mut [T]| read_in_parallel(source, 0, values))?;
            self.value_of(values.to_dtype(self.held_as().dtype()).computed()?)
        })
    }

    /// Reads a value straight to its place.
    pub(super) fn load(&self, kernels: &Kernels, source: &Source) -> Result<Value> {
        if self.place != Place::Gpu {
            return self.read(source);
        }
        let read = |first, piece: &mut [bf16]| read_in_parallel(source, first, piece);
        self.value_of(kernels.upload_pieces(&self.shape, read).computed()??)
    }

    /// The value on the host whose [bytes](Value::with_bytes) `fill` delivers.
    pub(super) fn restore(&self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Value> {
        with_float!(self.held_as(), T => {
            let fill = |values: &mut [T]| fill(bytemuck::cast_slice_mut(values));
            if self.is_packed() {
                let (outputs, inputs) = self.sides();
                Matrix::from_packed(outputs, inputs, fill).map(Value::Matrix)
            } else {
                self.value_of(self.on_host(fill)?)
            }
        })
    }

    fn on_host<T: Float>(&self, fill: impl FnOnce(&mut [T]) -> Result<()>) -> Result<Tensor> {
        let mut values = bytemuck::zeroed_vec(self.elements());
        fill(&mut values)?;
        Tensor::from_vec(values, self.shape.as_slice(), &Device::Cpu).computed()
    }

    /// For a form that is not packed.
    pub(super) fn value_of(&self, values: Tensor) -> Result<Value> {
        match self.is_matrix() {
            true => Matrix::for_gpu(&values).computed().map(Value::Matrix),
            false if self.layout == Layout::Vector => {
                values.flatten_all().computed().map(Value::Tensor)
            }
            false => Ok(Value::Tensor(values)),
        }
    }

    /// The value on the host, row-major and in its resident type, as a trainer would hold it.
    pub(super) fn published(&self, kernels: &Kernels, value: &Value) -> Result<Tensor> {
        let values = match value {
            Value::Matrix(matrix) if self.is_packed() => matrix.rows().computed()?,
            _ => fetch(kernels, value.unpacked()?)?,
        };
        values
            .to_dtype(self.precision.dtype())
            .and_then(|own| own.reshape(self.shape.as_slice()))
            .computed()
    }
}

impl Value {
    pub(super) fn unpacked(&self) -> Result<&Tensor> {
        match self {
            Self::Matrix(matrix) => matrix.plain().computed(),
            Self::Tensor(tensor) => Ok(tensor),
        }
    }

    /// Its bytes as they lie in memory. A GPU's are fetched.
    pub(super) fn with_bytes<T>(
        &self,
        kernels: &Kernels,
        work: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Matrix(matrix) if !kernels.is_gpu() => work(matrix.packed().computed()?),
            _ => with_host_bytes(&fetch(kernels, self.unpacked()?)?, work),
        }
    }
}

fn fetch(kernels: &Kernels, x: &Tensor) -> Result<Tensor> {
    kernels.download(x).and_then(|download| download.wait_unwidened()).computed()
}

pub(super) fn with_host_bytes<T>(x: &Tensor, work: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let x = x.contiguous().computed()?;
    let (storage, layout) = x.storage_and_layout();
    let Storage::Cpu(host) = &*storage else { return Err(failed!("a weight is not on the host")) };
    let precision = match x.dtype() {
        DType::BF16 => Precision::Bf16,
        DType::F16 => Precision::F16,
        _ => Precision::F32,
    };
    with_float!(precision, V => {
        let values = &host.as_slice::<V>().computed()?[layout.start_offset()..][..x.elem_count()];
        work(bytemuck::cast_slice(values))
    })
}

fn read_in_parallel<T: Float>(source: &Source, first: usize, values: &mut [T]) -> Result<()> {
    let pieces = values.par_chunks_mut(PIECE).enumerate();
    pieces.try_for_each(|(piece, values)| source.read(first + piece * PIECE, values))
}
