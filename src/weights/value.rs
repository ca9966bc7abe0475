//! One parameter's value, in the form that the kernels want it.

use rayon::prelude::*;
use rollflow_kernels::{Kernels, Matrix, Tensor};
use serde::{Deserialize, Serialize};

use super::plan::Layout;
use super::sources::{Float, with_float};
use super::{Partition, Precision, TensorSource};
use crate::error::{Computed, Result, failed};
use crate::parallel::with_host_bytes;

/// Values that one thread reads at a time.
const PIECE: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    Cpu,
    Gpu,
    /// On the host, and uploaded to a GPU for each use.
    Offloaded,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ParamSpec {
    /// Of the whole parameter.
    pub shape: Vec<usize>,
    pub layout: Layout,
    /// What its values are rounded to.
    pub precision: Precision,
    pub place: Location,
    pub partition: Partition,
}

pub(super) enum Value {
    Matrix(Matrix),
    Tensor(Tensor),
    /// Other ranks hold all of it.
    Elsewhere,
}

impl ParamSpec {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Of this rank's share.
    pub fn bytes(&self) -> usize {
        self.whole_bytes() / self.shape[0] * self.partition.own().len()
    }

    pub(super) fn whole_bytes(&self) -> usize {
        self.elements() * self.held_as().dtype().size_in_bytes()
    }

    pub(super) fn is_held(&self) -> bool {
        !self.partition.own().is_empty()
    }

    pub(super) fn seen_by(&self, rank: usize) -> Self {
        Self { partition: self.partition.seen_by(rank), ..self.clone() }
    }

    fn is_matrix(&self) -> bool {
        matches!(self.layout, Layout::Matrix | Layout::Filter)
    }

    fn is_packed(&self) -> bool {
        self.is_matrix() && self.place == Location::Cpu
    }

    fn held_as(&self) -> Precision {
        let is_widened = self.layout == Layout::Vector && self.place == Location::Cpu;
        if is_widened { Precision::F32 } else { self.precision }
    }

    fn sides(&self) -> (usize, usize) {
        (self.partition.own().len(), self.elements() / self.shape[0])
    }

    pub(super) fn own_shape(&self) -> Vec<usize> {
        [&[self.partition.own().len()], &self.shape[1..]].concat()
    }

    /// Where the share starts among the elements.
    fn start(&self) -> usize {
        self.partition.own().start * self.sides().1
    }

    /// Reads, checks and casts a value. It stays on the host, whatever its place.
    pub(super) fn read(&self, source: &TensorSource) -> Result<Value> {
        let start = self.start();
        with_float!(self.precision, T => if !self.is_held() {
            Ok(Value::Elsewhere)
        } else if self.is_packed() {
            let (outputs, inputs) = self.sides();
            Matrix::pack(outputs, inputs, |first, rows: &mut [T]| source.read(start + first, rows)).map(Value::Matrix)
        } else {
            let values = self.on_host(|values: &mut [T]| read_in_parallel(source, start, values))?;
            self.value_of(values.to_dtype(self.held_as().dtype()).computed()?)
        })
    }

    /// Reads a value straight to its place.
    pub(super) fn load(&self, kernels: &Kernels, source: &TensorSource) -> Result<Value> {
        if self.place != Location::Gpu || !self.is_held() {
            return self.read(source);
        }
        let uploaded = with_float!(self.precision, T => {
            let read = |first, piece: &mut [T]| read_in_parallel(source, self.start() + first, piece);
            kernels.upload_pieces(&self.own_shape(), read)
        });
        self.value_of(uploaded.computed()??)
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
        let shape = self.own_shape();
        let mut values = bytemuck::zeroed_vec(shape.iter().product());
        fill(&mut values)?;
        Tensor::from_vec(values, shape).computed()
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
            .and_then(|own| own.reshape(self.own_shape()))
            .computed()
    }
}

impl Value {
    pub(super) fn unpacked(&self) -> Result<&Tensor> {
        match self {
            Self::Matrix(matrix) => matrix.plain().computed(),
            Self::Tensor(tensor) => Ok(tensor),
            Self::Elsewhere => Err(failed!("a weight is on another rank")),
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

fn read_in_parallel<T: Float>(source: &TensorSource, first: usize, values: &mut [T]) -> Result<()> {
    let pieces = values.par_chunks_mut(PIECE).enumerate();
    pieces.try_for_each(|(piece, values)| source.read(first + piece * PIECE, values))
}
