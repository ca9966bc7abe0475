//! The linear layer: one cuBLASLt product with what it can fuse, then one kernel for the rest.

use candle_core::{DType, Result, Tensor};

use super::cublas::{ALIGNMENT, Epilogue, Operands, Problem};
use super::elementwise::Tail;
use super::{Gpu, arrange};
use crate::{Activation, Linear};

pub(crate) fn run(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    let ((rows, inputs), outputs) = (x.dims2()?, op.weight.outputs());
    let aligned = |x: &Tensor| arrange::aligned(gpu, &gpu.resident(x)?, ALIGNMENT);
    let (x, weight) = (aligned(x)?, aligned(op.weight.plain()?)?);
    let bias = op.bias.map(aligned).transpose()?;
    let output = gpu.empty(&[rows, outputs], DType::BF16)?;
    if rows == 0 {
        return Ok(output);
    }

    let fused =
        Epilogue { bias: bias.is_some(), gelu: op.activation == Some(Activation::GeluTanh) };
    let mut problem = Problem { rows, inputs, outputs, epilogue: fused };
    if !gpu.can_multiply(problem)? {
        problem.epilogue = Epilogue { bias: false, gelu: false };
    }
    // The library adds before it activates, and has no gate.
    let is_addend = op.activation.is_none() && op.gate.is_none();
    let addend = op.residual.filter(|residual| is_addend && residual.index.is_none());
    let addend = addend.map(|residual| aligned(residual.table)).transpose()?;
    let operands = Operands {
        x: gpu.dense(&x, DType::BF16)?,
        weight: gpu.dense(&weight, DType::BF16)?,
        bias: gpu.dense(&bias, DType::BF16)?,
        addend: gpu.dense(&addend, DType::BF16)?,
        output: gpu.address(&output)?,
    };
    // SAFETY: `Kernels::linear` checked the shapes, and the output has the problem's.
    unsafe { gpu.multiply(problem, operands)? };

    let rest = Tail {
        bias: bias.as_ref().filter(|_| !problem.epilogue.bias),
        activation: op.activation.filter(|_| !problem.epilogue.gelu),
        gate: op.gate,
        residual: op.residual.filter(|_| addend.is_none()),
    };
    if !rest.is_empty() {
        rest.write(gpu, &output, &output)?;
    }
    Ok(output)
}
