//! The linear layer, with everything that follows it fused in.

use candle_core::{Result, Tensor, bail};

use crate::operand::check_vector;
use crate::{Activation, Kernels, Matrix, Rows, activation, cpu};

/// `residual + gate · activation(x·weightᵀ + bias)`, each part optional.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub weight: &'a Matrix,
    pub bias: Option<&'a Tensor>,
    pub activation: Option<Activation>,
    pub gate: Option<Rows<'a>>,
    pub residual: Option<Rows<'a>>,
}

impl<'a> Linear<'a> {
    pub fn new(weight: &'a Matrix, bias: Option<&'a Tensor>) -> Self {
        Self { weight, bias, activation: None, gate: None, residual: None }
    }
}

impl Kernels {
    /// Maps `[rows, inputs]` to `[rows, outputs]`. On a GPU the rows must be one sample's.
    pub fn linear(&self, x: &Tensor, op: Linear) -> Result<Tensor> {
        let (rows, inputs) = x.dims2()?;
        if inputs == 0 || inputs != op.weight.inputs() {
            bail!("a linear layer of {} inputs was given {inputs}", op.weight.inputs());
        }
        check_vector(op.bias, op.weight.outputs())?;
        for operand in op.gate.iter().chain(&op.residual) {
            operand.check(rows, op.weight.outputs())?;
        }
        match self {
            Self::Fast(isa) => cpu::linear::run(*isa, x, op),
            Self::Reference => reference(x, op),
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => crate::cuda::linear::run(gpu, x, op),
        }
    }
}

fn reference(x: &Tensor, op: Linear) -> Result<Tensor> {
    let mut y = x.contiguous()?.matmul(&op.weight.unpack()?.t()?)?;
    if let Some(bias) = op.bias {
        y = y.broadcast_add(bias)?;
    }
    if let Some(activation) = op.activation {
        y = activation::reference(&y, activation)?;
    }
    if let Some(gate) = op.gate {
        y = (y * gate.gather()?)?;
    }
    if let Some(residual) = op.residual {
        y = (y + residual.gather()?)?;
    }
    Ok(y)
}
