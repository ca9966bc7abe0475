//! Matching a plan with a checkpoint's tensors, and reading them.

use std::collections::BTreeMap;
use std::fmt;

use candle_core::{DType, WithDType};
use half::{bf16, f16};
use rollflow_kernels::Element;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::plan::{Component, Parameter, Plan};
use super::random;
use crate::checkpoint::{Checkpoint, Shards, Stored};
use crate::error::{Result, invalid, require};

/// A floating-point type, for resident weights or for stored latents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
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
    /// `None` for a model with random weights.
    shards: Vec<Option<Shards>>,
}

/// A parameter with the stored tensor that has its name and shape.
pub struct Matched<'a> {
    pub(super) component: &'static str,
    pub(super) parameter: &'a Parameter,
    stored: Option<Stored<'a>>,
    pub precision: Precision,
}

impl<'a> Sources<'a> {
    pub fn open(plan: &'a Plan, checkpoint: &Checkpoint) -> Result<Self> {
        let open = |(component, _): &(Component, _)| match checkpoint.is_random() {
            true => Ok(None),
            false => Shards::open(checkpoint, component.name, component.stem).map(Some),
        };
        Ok(Self { plan, shards: plan.components.iter().map(open).collect::<Result<_>>()? })
    }

    /// For each component, the file that was chosen and its tensors. Only headers are read.
    pub fn matched(&self) -> Result<Vec<(&str, Vec<Matched<'_>>)>> {
        let components = self.plan.components.iter().zip(&self.shards);
        components
            .map(|((component, parameters), shards)| {
                let Some(shards) = shards else {
                    let (component, precision) = (component.name, Precision::Bf16);
                    let random =
                        |parameter| Matched { component, parameter, stored: None, precision };
                    return Ok(("", parameters.iter().map(random).collect()));
                };
                let matched = match_tensors(component, parameters, shards);
                Ok((shards.entry.as_str(), matched.map_err(|error| error.within(&shards.entry))?))
            })
            .collect()
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().flatten().try_for_each(Shards::check_unchanged)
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
        matched.push(Matched {
            component: component.name,
            parameter,
            stored: Some(stored),
            precision,
        });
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

    /// Fills `values` from element `first` on.
    pub(super) fn read<T: Float>(&self, first: usize, values: &mut [T]) -> Result<()> {
        match self.precision {
            _ if self.precision.dtype() == T::DTYPE => self.read_as_stored(first, values),
            Precision::F32 => self.read_converting::<f32, T>(first, values),
            Precision::Bf16 => self.read_converting::<bf16, T>(first, values),
            Precision::F16 => self.read_converting::<f16, T>(first, values),
        }
    }

    fn read_as_stored<T: Float>(&self, first: usize, values: &mut [T]) -> Result<()> {
        let Some(stored) = self.stored else {
            let drawn = random::values(self.component, self.parameter, first);
            values.iter_mut().zip(drawn).for_each(|(value, drawn)| *value = T::NARROW(drawn));
            return Ok(());
        };
        stored.read(first * size_of::<T>(), bytemuck::cast_slice_mut(values))?;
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

pub(super) trait Float: Element + WithDType + bytemuck::Pod {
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
