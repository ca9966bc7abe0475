//! The linear layer: one cuBLASLt product with what it can fuse, then one kernel for the rest.

use candle_core::{DType, Result, Tensor, bail};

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

    let operands = Operands {
        x: gpu.dense(&x, DType::BF16)?,
        weight: gpu.dense(&weight, DType::BF16)?,
        bias: gpu.dense(&bias, DType::BF16)?,
        output: gpu.address(&output)?,
    };
    // SAFETY: `Kernels::linear` checked the shapes, and the output has the problem's.
    let multiply =
        |epilogue| unsafe { gpu.multiply(Problem { rows, inputs, outputs, epilogue }, operands) };
    let mut fused =
        Epilogue { bias: bias.is_some(), gelu: op.activation == Some(Activation::GeluTanh) };
    if !multiply(fused)? {
        fused = Epilogue { bias: false, gelu: false };
        if !multiply(fused)? {
            bail!("cuBLASLt has no kernel for a {rows}×{inputs}×{outputs} product");
        }
    }

    let rest = Tail {
        bias: bias.as_ref().filter(|_| !fused.bias),
        activation: op.activation.filter(|_| !fused.gelu),
        gate: op.gate,
        residual: op.residual,
    };
    if !rest.is_empty() {
        rest.write(gpu, &output, &output)?;
    }
    Ok(output)
}
