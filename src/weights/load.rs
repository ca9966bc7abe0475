//! Matching a plan with a checkpoint's tensors, and reading them.

use std::collections::BTreeMap;
use std::fmt;

use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use rayon::prelude::*;
use rollflow_kernels::{Element, Matrix};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::Weights;
use super::plan::{Component, Layout, Parameter, Plan};
use crate::checkpoint::{Checkpoint, Shards, Stored};
use crate::error::{Computed, Result, invalid, require};
use crate::memory;
use crate::progress::{Progress, Report, Unit};

/// Values that one thread reads at a time from a table.
const TABLE_PIECE: usize = 1 << 16;

/// A floating-point type, for resident weights or for stored latents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    F32,
    Bf16,
    F16,
}

impl Precision {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.dtype().as_str())
    }
}

/// The open files of every component in a plan.
pub struct Sources<'a> {
    plan: &'a Plan,
    shards: Vec<Shards>,
}

/// A parameter with the stored tensor that has its name and shape.
pub struct Matched<'a> {
    component: &'static str,
    parameter: &'a Parameter,
    stored: Stored<'a>,
    pub precision: Precision,
}

impl<'a> Sources<'a> {
    pub fn open(plan: &'a Plan, checkpoint: &Checkpoint) -> Result<Self> {
        let components = plan.components.iter();
        let shards = components
            .map(|(component, _)| Shards::open(checkpoint, component.name, component.stem));
        Ok(Self { plan, shards: shards.collect::<Result<_>>()? })
    }

    /// For each component, the file that was chosen and its tensors. Only headers are read.
    pub fn matched(&self) -> Result<Vec<(&str, Vec<Matched<'_>>)>> {
        let components = self.plan.components.iter().zip(&self.shards);
        components
            .map(|((component, parameters), shards)| {
                let matched = match_tensors(component, parameters, shards);
                Ok((shards.entry.as_str(), matched.map_err(|error| error.within(&shards.entry))?))
            })
            .collect()
    }

    /// Reads every weight, as stored unless `resident` names a type.
    pub fn load(&self, resident: Option<Precision>, report: Report) -> Result<Weights> {
        let matched: Vec<Matched> =
            self.matched()?.into_iter().flat_map(|(_, matched)| matched).collect();
        let size = |tensor: &Matched| {
            tensor.elements() as u64
                * resident.unwrap_or(tensor.precision).dtype().size_in_bytes() as u64
        };
        let total: u64 = matched.iter().map(size).sum();
        memory::require(total as f64, "the model", "load fewer components, or use a 16-bit dtype")?;

        let mut weights = Weights { matrices: Vec::new(), tensors: Vec::new() };
        let mut done = 0;
        for tensor in &matched {
            match resident.unwrap_or(tensor.precision) {
                Precision::F32 => tensor.load::<f32>(&mut weights),
                Precision::Bf16 => tensor.load::<bf16>(&mut weights),
                Precision::F16 => tensor.load::<f16>(&mut weights),
            }?;
            done += size(tensor);
            report(Progress { task: "loading", done, total, unit: Unit::Bytes });
        }
        self.shards.iter().try_for_each(Shards::check_unchanged)?;
        Ok(weights)
    }
}

fn match_tensors<'a>(
    component: &Component,
    parameters: &'a [Parameter],
    shards: &'a Shards,
) -> Result<Vec<Matched<'a>>> {
    let stored = shards.tensors()?.into_iter();
    let mut stored: BTreeMap<String, Stored> = stored
        .filter_map(|(name, tensor)| Some(((component.published_name)(&name)?, tensor)))
        .collect();
    let mut matched = Vec::new();
    for parameter in parameters {
        let Parameter { name, shape, .. } = parameter;
        let stored = stored.remove(name).ok_or_else(|| invalid!("tensor {name} is missing"))?;
        let found = &stored.info.shape;
        require!(
            found == shape,
            "tensor {name} has shape {found:?}, but the configuration needs {shape:?}"
        );
        let precision = match stored.info.dtype {
            Dtype::F32 => Precision::F32,
            Dtype::BF16 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
            other => {
                return Err(invalid!("tensor {name} is {other}; weights must be F32, BF16 or F16"));
            }
        };
        matched.push(Matched { component: component.name, parameter, stored, precision });
    }
    match stored.keys().next() {
        Some(name) => Err(invalid!(
            "tensor {name} has no place in the configured model ({} such tensors)",
            stored.len()
        )),
        None => Ok(matched),
    }
}

impl Matched<'_> {
    pub fn elements(&self) -> usize {
        self.parameter.shape.iter().product()
    }

    fn load<T: Float>(&self, weights: &mut Weights) -> Result<()> {
        let Parameter { shape, layout, .. } = self.parameter;
        if *layout == Layout::Matrix {
            let inputs = self.elements() / shape[0];
            weights
                .matrices
                .push(Matrix::pack(shape[0], inputs, |at, rows| self.read::<T>(at, rows))?);
            return Ok(());
        }
        let mut values = vec![T::default(); self.elements()];
        let pieces = values.par_chunks_mut(TABLE_PIECE).enumerate();
        pieces.try_for_each(|(piece, values)| self.read(piece * TABLE_PIECE, values))?;
        let dtype = if *layout == Layout::Vector { DType::F32 } else { T::DTYPE };
        let tensor = Tensor::from_vec(values, shape.as_slice(), &Device::Cpu);
        weights.tensors.push(tensor.and_then(|tensor| tensor.to_dtype(dtype)).computed()?);
        Ok(())
    }

    /// Fills `values` from element `first` on.
    fn read<T: Float>(&self, first: usize, values: &mut [T]) -> Result<()> {
        match self.precision {
            _ if self.precision.dtype() == T::DTYPE => self.read_as_stored(first, values),
            Precision::F32 => self.read_converting::<f32, T>(first, values),
            Precision::Bf16 => self.read_converting::<bf16, T>(first, values),
            Precision::F16 => self.read_converting::<f16, T>(first, values),
        }
    }

    fn read_as_stored<T: Float>(&self, first: usize, values: &mut [T]) -> Result<()> {
        self.stored.read(first * size_of::<T>(), bytemuck::cast_slice_mut(values))?;
        require!(
            all_finite(values),
            "tensor {}.{} holds NaN or infinity",
            self.component,
            self.parameter.name
        );
        Ok(())
    }

    fn read_converting<S: Float, T: Float>(&self, first: usize, values: &mut [T]) -> Result<()> {
        let mut stored = vec![S::default(); values.len()];
        self.read_as_stored(first, &mut stored)?;
        for (value, stored) in values.iter_mut().zip(stored) {
            *value = T::NARROW(S::WIDEN(stored));
        }
        let (component, name, dtype) = (self.component, &self.parameter.name, T::DTYPE.as_str());
        require!(all_finite(values), "tensor {component}.{name} has values too large for {dtype}");
        Ok(())
    }
}

/// Without an early exit, so that it vectorises.
fn all_finite<T: Float>(values: &[T]) -> bool {
    values.iter().fold(true, |all, &value| all & T::IS_FINITE(value))
}

trait Float: Element + WithDType + bytemuck::Pod {
    const WIDEN: fn(Self) -> f32;
    const NARROW: fn(f32) -> Self;
    const IS_FINITE: fn(Self) -> bool;
}

macro_rules! float {
    ($type:ty, $narrow:expr) => {
        impl Float for $type {
            const WIDEN: fn(Self) -> f32 = f32::from;
            const NARROW: fn(f32) -> Self = $narrow;
            const IS_FINITE: fn(Self) -> bool = Self::is_finite;
        }
    };
}

float!(f32, f32::from);
float!(bf16, bf16::from_f32);
float!(f16, f16::from_f32);
