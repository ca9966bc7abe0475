//! Launches `elementwise.cu`: activations and the gated residual.

use candle_core::{DType, Result};

use super::Gpu;
use super::launch::{Kernel, MixedRows, RawRows, grid_for, mixed_runs, runs, to_i32};
use crate::{Activation, Rows, Tensor};

#[repr(C)]
struct Arguments {
    x: RawRows,
    output: RawRows,
    bias: RawRows,
    residual: RawRows,
    gate: MixedRows,
    rows: u64,
    width: i32,
    activation: i32,
}

/// The number that `activation.cuh` gives it.
pub(super) fn activation_code(activation: Option<Activation>) -> i32 {
    match activation {
        None => 0,
        Some(Activation::Relu) => 1,
        Some(Activation::Silu) => 2,
        Some(Activation::Gelu) => 3,
        Some(Activation::GeluTanh) => 4,
        Some(Activation::QuickGelu) => 5,
        Some(Activation::Tanh) => 6,
    }
}

/// `residual + gate · activation(x + bias)`, with operands that are known to cover `x`.
#[derive(Default)]
pub(crate) struct Elementwise<'a> {
    pub bias: Option<&'a Tensor>,
    pub activation: Option<Activation>,
    pub gate: Option<Rows<'a>>,
    pub residual: Option<Rows<'a>>,
}

impl Elementwise<'_> {
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self { bias: None, activation: None, gate: None, residual: None })
    }

    pub fn run(&self, gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
        let output = gpu.empty(x.dims(), DType::BF16)?;
        self.write(gpu, x, &output)?;
        Ok(output)
    }

    /// `output` has the shape of `x`, and may be `x`.
    pub(crate) fn write(&self, gpu: &Gpu, x: &Tensor, output: &Tensor) -> Result<()> {
        let (rows, width) = x.dims2()?;
        let is_indexed = self.residual.is_some_and(|residual| residual.index.is_some());
        let cut = if is_indexed { runs } else { mixed_runs };
        for run in cut(rows, &[self.gate, self.residual]) {
            let arguments = Arguments {
                x: gpu.rows(x)?.starting_at(run.start),
                output: gpu.rows(output)?.starting_at(run.start),
                bias: RawRows { values: gpu.dense(self.bias, DType::BF16)?, stride: 0 },
                gate: gpu.mixed_run_rows(self.gate, &run)?,
                residual: gpu.run_rows(self.residual, &run)?,
                rows: run.len() as u64,
                width: to_i32(width)?,
                activation: activation_code(self.activation),
            };
            let grid = grid_for(run.len() * width.div_ceil(8));
            // SAFETY: the struct mirrors the kernel's, and every operand covers the run.
            unsafe { gpu.launch(Kernel::plain("elementwise"), grid, &arguments)? };
        }
        Ok(())
    }
}
