//! Putting weights where the kernels want them.

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};
use rayon::prelude::*;
use rollflow_kernels::{Kernels, Matrix};

use super::plan::Layout;
use super::sources::{Float, Matched};
use super::{Precision, Sources, Weights};
use crate::error::{Computed, Result};
use crate::memory;
use crate::progress::{Progress, Report, Unit};

/// Values that one thread reads at a time.
const PIECE: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub kernels: &'a Kernels,
    /// The type that a CPU keeps weights in, if not the stored one.
    pub dtype: Option<Precision>,
    /// The components that a GPU leaves on the host.
    pub is_offloaded: &'a (dyn Fn(&str) -> bool + Sync),
}

impl Placement<'_> {
    fn precision(&self, tensor: &Matched) -> Precision {
        if self.kernels.is_gpu() { Precision::Bf16 } else { self.dtype.unwrap_or(tensor.precision) }
    }

    fn is_on_gpu(&self, tensor: &Matched) -> bool {
        self.kernels.is_gpu() && !(self.is_offloaded)(tensor.component)
    }

    fn bytes(&self, tensor: &Matched) -> u64 {
        tensor.elements() as u64 * self.precision(tensor).dtype().size_in_bytes() as u64
    }
}

impl Sources<'_> {
    pub fn load(&self, placement: Placement, report: Report) -> Result<Weights> {
        let matched: Vec<Matched> =
            self.matched()?.into_iter().flat_map(|(_, matched)| matched).collect();
        let on_host = matched.iter().filter(|tensor| !placement.is_on_gpu(tensor));
        let host_bytes: u64 = on_host.map(|tensor| placement.bytes(tensor)).sum();
        let advice = "load fewer components, or use a 16-bit dtype";
        memory::require(host_bytes as f64, "the model", advice)?;

        let mut weights = Weights { matrices: Vec::new(), tensors: Vec::new() };
        let (mut done, total) = (0, matched.iter().map(|tensor| placement.bytes(tensor)).sum());
        for tensor in &matched {
            match placement.precision(tensor) {
                _ if placement.kernels.is_gpu() => weights.add_for_gpu(tensor, placement),
                Precision::F32 => weights.add_for_cpu::<f32>(tensor),
                Precision::Bf16 => weights.add_for_cpu::<bf16>(tensor),
                Precision::F16 => weights.add_for_cpu::<f16>(tensor),
            }?;
            done += placement.bytes(tensor);
            report(Progress { task: "loading", done, total, unit: Unit::Bytes });
        }
        self.check_unchanged()?;
        Ok(weights)
    }
}

impl Weights {
    fn add_for_cpu<T: Float>(&mut self, tensor: &Matched) -> Result<()> {
        let outputs = tensor.parameter.shape[0];
        match tensor.parameter.layout {
            Layout::Matrix => {
                let read = |first, rows: &mut [T]| tensor.read(first, rows);
                self.matrices.push(Matrix::pack(outputs, tensor.elements() / outputs, read)?);
            }
            Layout::Vector => {
                self.tensors.push(on_host::<T>(tensor)?.to_dtype(DType::F32).computed()?)
            }
            Layout::Table => self.tensors.push(on_host::<T>(tensor)?),
        }
        Ok(())
    }

    fn add_for_gpu(&mut self, tensor: &Matched, placement: Placement) -> Result<()> {
        let values = if placement.is_on_gpu(tensor) {
            let read = |first, piece: &mut [bf16]| read_in_parallel(tensor, first, piece);
            placement.kernels.upload_pieces(&tensor.parameter.shape, read).computed()??
        } else {
            on_host::<bf16>(tensor)?
        };
        match tensor.parameter.layout {
            Layout::Matrix => self.matrices.push(Matrix::for_gpu(&values).computed()?),
            Layout::Vector | Layout::Table => self.tensors.push(values),
        }
        Ok(())
    }
}

fn on_host<T: Float>(tensor: &Matched) -> Result<Tensor> {
    let mut values = vec![T::default(); tensor.elements()];
    read_in_parallel(tensor, 0, &mut values)?;
    Tensor::from_vec(values, tensor.parameter.shape.as_slice(), &Device::Cpu).computed()
}

fn read_in_parallel<T: Float>(tensor: &Matched, first: usize, values: &mut [T]) -> Result<()> {
    let pieces = values.par_chunks_mut(PIECE).enumerate();
    pieces.try_for_each(|(piece, values)| tensor.read(first + piece * PIECE, values))
}
