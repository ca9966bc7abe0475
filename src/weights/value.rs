//! One parameter's value, laid out for the kernels.

use bytemuck::Pod;
use candle_core::{DType, WithDType};
use rayon::prelude::*;
use rollflow_kernels::{Kernels, Matrix, QuantType, Shard, Tensor};
use serde::{Deserialize, Serialize};

use super::plan::Layout;
use super::source::{Float, with_float};
use super::{Partition, Precision, TensorSource};
use crate::error::{Computed, Result, failed};
use crate::parallel::with_host_bytes;

/// Elements that one thread reads at a time.
const CHUNK_ELEMENTS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    Cpu,
    Gpu,
    /// On the host, and uploaded to a GPU for each use.
    Offloaded,
    /// The same, but uploaded ahead of its use.
    Streamed,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ParamSpec {
    /// The shape of the whole parameter, before sharding.
    pub shape: Vec<usize>,
    pub layout: Layout,
    /// The dtype that the values are rounded to, or if they are quantized, widened to.
    pub precision: Precision,
    /// Only a parameter of two axes has it.
    pub quantization: Option<QuantType>,
    pub location: Location,
    pub partition: Partition,
}

pub(super) enum Value {
    Matrix(Matrix),
    Tensor(Tensor),
    /// Other ranks hold all of this parameter.
    Remote,
}

impl ParamSpec {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// A layer's input features: all axes after the first, flattened.
    pub fn inputs(&self) -> usize {
        self.elements() / self.shape[0]
    }

    /// The size of this rank's shard.
    pub fn bytes(&self) -> usize {
        self.full_bytes() / self.shape[0] * self.partition.local().len()
    }

    pub(super) fn full_bytes(&self) -> usize {
        match self.quantization {
            Some(quantization) => self.shape[0] * quantization.row_bytes(self.shape[1]),
            None => self.elements() * self.storage_precision().dtype().size_in_bytes(),
        }
    }

    /// The shape and dtype of the tensor that holds a GPU's shard.
    pub(super) fn gpu_storage(&self) -> (Vec<usize>, DType) {
        match self.quantization {
            Some(quantization) => (
                vec![self.partition.local().len(), quantization.row_bytes(self.shape[1]) / 4],
                DType::U32,
            ),
            None => (self.local_shape(), self.precision.dtype()),
        }
    }

    pub(super) fn is_local(&self) -> bool {
        !self.partition.local().is_empty()
    }

    /// Whether any rank but the first holds some of it.
    pub fn is_spread(&self) -> bool {
        self.partition.by_rank()[1..].iter().any(|rows| !rows.is_empty())
    }

    pub(super) fn for_rank(&self, rank: usize) -> Self {
        Self { partition: self.partition.for_rank(rank), ..self.clone() }
    }

    /// The lowest rank that holds each shard.
    pub(super) fn holders(&self) -> impl Iterator<Item = usize> {
        let rows = self.partition.by_rank();
        let is_first = |rank| self.partition.first_holder(rank) == rank;
        (0..rows.len()).filter(move |&rank| !rows[rank].is_empty() && is_first(rank))
    }

    fn is_packed(&self) -> bool {
        self.is_matrix() && self.location == Location::Cpu
    }

    fn is_matrix(&self) -> bool {
        matches!(self.layout, Layout::Matrix | Layout::Filter) || self.quantization.is_some()
    }

    fn storage_precision(&self) -> Precision {
        let is_widened = self.layout == Layout::Vector && self.location == Location::Cpu;
        if is_widened { Precision::F32 } else { self.precision }
    }

    fn matrix_shape(&self) -> (usize, usize) {
        (self.partition.local().len(), self.inputs())
    }

    pub(super) fn local_shape(&self) -> Vec<usize> {
        [&[self.partition.local().len()], &self.shape[1..]].concat()
    }

    /// The index of the shard's first element.
    pub(super) fn start(&self) -> usize {
        self.partition.local().start * self.matrix_shape().1
    }

    /// Reads, checks and casts a value. It stays on the host, whatever its location.
    pub(super) fn read(&self, source: &TensorSource) -> Result<Value> {
        if !self.is_local() {
            return Ok(Value::Remote);
        }
        if let Some(quantization) = self.quantization {
            return self.read_quantized(quantization, source);
        }
        let start = self.start();
        with_float!(self.precision, T => if self.is_packed() {
            let (outputs, inputs) = self.matrix_shape();
            Matrix::pack(outputs, inputs, |first, rows: &mut [T]| source.read(start + first, rows)).map(Value::Matrix)
        } else {
            let values = on_host(self.local_shape(), |values: &mut [T]| read_in_parallel(source, start, values))?;
            self.value_of(values.to_dtype(self.storage_precision().dtype()).computed()?)
        })
    }

    fn read_quantized(&self, quantization: QuantType, source: &TensorSource) -> Result<Value> {
        let (outputs, inputs) = self.matrix_shape();
        let row_bytes = quantization.row_bytes(inputs);
        let read = |offset: usize, rows: &mut [u8]| {
            source.read_quantized(
                quantization,
                self.start() + offset / row_bytes * inputs,
                inputs,
                rows,
            )
        };
        if self.is_packed() {
            return self.matrix_of(Matrix::pack(outputs, row_bytes, read)?);
        }
        let chunk_bytes = CHUNK_ELEMENTS.div_ceil(inputs) * row_bytes;
        self.restore(|bytes| {
            let chunks = bytes.par_chunks_mut(chunk_bytes).enumerate();
            chunks.try_for_each(|(index, rows)| read(index * chunk_bytes, rows))
        })
    }

    /// Reads a value straight to its device.
    pub(super) fn load(&self, kernels: &Kernels, source: &TensorSource) -> Result<Value> {
        if self.location != Location::Gpu || !self.is_local() {
            return self.read(source);
        }
        if self.quantization.is_some() {
            return self
                .value_of(kernels.upload_unrounded(self.read(source)?.unpacked()?).computed()?);
        }
        let uploaded = with_float!(self.precision, T => {
            let read = |first, piece: &mut [T]| read_in_parallel(source, self.start() + first, piece);
            kernels.upload_pieces(&self.local_shape(), read)
        });
        self.value_of(uploaded.computed()??)
    }

    /// The value on the host whose [bytes](Value::with_bytes) `fill` delivers.
    pub(super) fn restore(&self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Value> {
        match self.quantization {
            Some(quantization) if self.is_packed() => {
                let (outputs, inputs) = self.matrix_shape();
                return self.matrix_of(Matrix::from_packed(
                    outputs,
                    quantization.row_bytes(inputs),
                    fill,
                )?);
            }
            Some(_) => {
                let fill = |words: &mut [u32]| fill(bytemuck::cast_slice_mut(words));
                return self.value_of(on_host(self.gpu_storage().0, fill)?);
            }
            None => {}
        }
        with_float!(self.storage_precision(), T => {
            let fill = |values: &mut [T]| fill(bytemuck::cast_slice_mut(values));
            if self.is_packed() {
                let (outputs, inputs) = self.matrix_shape();
                Matrix::from_packed(outputs, inputs, fill).map(Value::Matrix)
            } else {
                self.value_of(on_host(self.local_shape(), fill)?)
            }
        })
    }

    /// If the parameter is quantized, `matrix` has its rows' bytes.
    fn matrix_of(&self, matrix: Matrix) -> Result<Value> {
        Ok(Value::Matrix(match self.quantization {
            Some(quantization) => matrix.quantized(quantization, self.shape[1]).computed()?,
            None => matrix,
        }))
    }

    /// Wraps a tensor, for a layout that needs no packing.
    pub(super) fn value_of(&self, values: Tensor) -> Result<Value> {
        match self.layout {
            _ if self.is_matrix() => self.matrix_of(Matrix::for_gpu(&values).computed()?),
            Layout::Vector => values.flatten_all().computed().map(Value::Tensor),
            _ => Ok(Value::Tensor(values)),
        }
    }

    /// All that `source` gives this parameter, rounded as it would be loaded, in f32 on the host.
    pub fn widened(&self, source: &TensorSource) -> Result<Tensor> {
        let whole = Self {
            location: Location::Cpu,
            partition: Partition::single_rank(self.shape[0]),
            ..self.clone()
        };
        whole
            .to_row_major(&Kernels::Reference, &whole.read(source)?)?
            .to_dtype(DType::F32)
            .computed()
    }

    /// The value as a trainer would hold it, on whichever device it is.
    pub(super) fn to_shard(&self, kernels: &Kernels, value: &Value) -> Result<Shard> {
        let values = match value.is_on_gpu() && self.quantization.is_none() {
            true => value.unpacked()?.clone(),
            false => self.to_row_major(kernels, value)?,
        };
        Ok(Shard { values, first: self.start() })
    }

    /// The value on the host, row-major and in its resident dtype, as a trainer would hold it.
    pub(super) fn to_row_major(&self, kernels: &Kernels, value: &Value) -> Result<Tensor> {
        let values = match value {
            Value::Matrix(matrix) if self.is_packed() => matrix.rows().computed()?,
            Value::Matrix(matrix) if self.quantization.is_some() => {
                matrix.moved_to(download(kernels, value.unpacked()?)?).rows().computed()?
            }
            _ => download(kernels, value.unpacked()?)?,
        };
        let values = values.to_dtype(self.precision.dtype()).computed()?;
        values.reshape(self.local_shape()).computed()
    }
}

impl Value {
    pub(super) fn is_on_gpu(&self) -> bool {
        self.unpacked().is_ok_and(Tensor::is_on_gpu)
    }

    pub(super) fn unpacked(&self) -> Result<&Tensor> {
        match self {
            Self::Matrix(matrix) => matrix.plain().computed(),
            Self::Tensor(tensor) => Ok(tensor),
            Self::Remote => Err(failed!("a weight is on another rank")),
        }
    }

    /// The bytes as they lie in memory, downloaded if they are on a GPU.
    pub(super) fn with_bytes<T>(
        &self,
        kernels: &Kernels,
        work: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Matrix(matrix) if !kernels.is_gpu() => work(matrix.packed().computed()?),
            _ => with_host_bytes(&download(kernels, self.unpacked()?)?, work),
        }
    }
}

pub(super) fn download(kernels: &Kernels, tensor: &Tensor) -> Result<Tensor> {
    kernels.download(tensor).and_then(|download| download.wait_unwidened()).computed()
}

fn on_host<T: WithDType + Pod>(
    shape: Vec<usize>,
    fill: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<Tensor> {
    let mut values = bytemuck::zeroed_vec(shape.iter().product());
    fill(&mut values)?;
    Tensor::from_vec(values, shape).computed()
}

fn read_in_parallel<T: Float>(source: &TensorSource, first: usize, values: &mut [T]) -> Result<()> {
    let chunks = values.par_chunks_mut(CHUNK_ELEMENTS).enumerate();
    chunks.try_for_each(|(chunk, values)| source.read(first + chunk * CHUNK_ELEMENTS, values))
}
