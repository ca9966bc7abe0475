use candle_core::{Result, Tensor};
use rollflow_kernels::{self as kernels, Activation, Rows};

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

    /// A convolution whose stride equals its `side`, applied to flattened patches.
    pub fn over_patches(scope: Scope, channels: usize, outputs: usize, side: usize) -> Self {
        Self::shaped(scope, &[outputs, channels, side, side])
    }

    fn shaped(scope: Scope, shape: &[usize]) -> Self {
        Self { weight: scope.matrix("weight", shape), bias: Some(scope.vector("bias", shape[0])) }
    }

    fn bind<'a>(&self, pass: Pass<'a>) -> kernels::Linear<'a> {
        let bias = self.bias.map(|bias| pass.weights.tensor(bias));
        kernels::Linear::new(pass.weights.matrix(self.weight), bias)
    }

    pub fn forward(&self, pass: Pass, x: &Tensor) -> Result<Tensor> {
        pass.kernels.linear(x, self.bind(pass))
    }

    /// `gate · activation(self(x))`.
    pub fn activated(
        &self,
        pass: Pass,
        x: &Tensor,
        activation: Activation,
        gate: Option<Rows>,
    ) -> Result<Tensor> {
        pass.kernels
            .linear(x, kernels::Linear { activation: Some(activation), gate, ..self.bind(pass) })
    }

    /// `residual + gate · self(x)`.
    pub fn added_to(
        &self,
        pass: Pass,
        x: &Tensor,
        residual: Rows,
        gate: Option<Rows>,
    ) -> Result<Tensor> {
        pass.kernels
            .linear(x, kernels::Linear { residual: Some(residual), gate, ..self.bind(pass) })
    }
}
