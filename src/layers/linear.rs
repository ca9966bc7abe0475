use candle_core::{Result, Tensor};
use rollflow_kernels::{self as kernels, Activation, Rows, Sums};

use super::Pass;
use crate::weights::{MatrixId, Scope, TensorId};

pub struct Linear {
    weight: MatrixId,
    bias: Option<TensorId>,
}

impl Linear {
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::shaped(scope, &[outputs, inputs])
    }

    pub fn without_bias(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self { weight: scope.matrix("weight", &[outputs, inputs]), bias: None }
    }

    pub fn biased_if(has_bias: bool, scope: Scope, inputs: usize, outputs: usize) -> Self {
        (if has_bias { Self::new } else { Self::without_bias })(scope, inputs, outputs)
    }

    /// A convolution whose stride equals its `side`, applied to flattened patches.
    pub fn over_patches(scope: Scope, channels: usize, outputs: usize, side: usize) -> Self {
        Self::shaped(scope, &[outputs, channels, side, side])
    }

    /// One whose inputs are published along several axes.
    pub fn shaped(scope: Scope, shape: &[usize]) -> Self {
        Self { weight: scope.matrix("weight", shape), bias: Some(scope.vector("bias", shape[0])) }
    }

    fn run(
        &self,
        pass: Pass,
        x: &Tensor,
        activation: Option<Activation>,
        gate: Option<Rows>,
        residual: Option<Rows>,
    ) -> Result<Tensor> {
        let bias = pass.vector_if_any(self.bias)?;
        let op = kernels::Linear {
            weight: pass.weights.matrix(self.weight),
            low_ranks: &pass.low_ranks(self.weight, x.dim(0)?)?,
            bias: bias.as_ref(),
            activation,
            gate,
            residual,
            sums: pass.sums,
        };
        pass.kernels.linear(x, op)
    }

    pub fn forward(&self, pass: Pass, x: &Tensor) -> Result<Tensor> {
        self.run(pass, x, None, None, None)
    }

    /// f32 on every device, and for each row the same among any others.
    pub fn unrounded(&self, mut pass: Pass, x: &Tensor) -> Result<Tensor> {
        pass.sums = Sums::Unrounded;
        self.forward(pass, x)
    }

    /// Rows of its weight.
    pub fn lookup(&self, pass: Pass, rows: &[u32]) -> Result<Tensor> {
        pass.kernels.gather_packed(pass.weights.matrix(self.weight), rows)
    }

    /// `gate · activation(self(x))`.
    pub fn activated(
        &self,
        pass: Pass,
        x: &Tensor,
        activation: Activation,
        gate: Option<Rows>,
    ) -> Result<Tensor> {
        self.run(pass, x, Some(activation), gate, None)
    }

    /// `residual + gate · self(x)`.
    pub fn added_to(
        &self,
        pass: Pass,
        x: &Tensor,
        residual: Rows,
        gate: Option<Rows>,
    ) -> Result<Tensor> {
        self.run(pass, x, None, gate, Some(residual))
    }
}
