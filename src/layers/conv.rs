use candle_core::{Result, Tensor};
use rollflow_kernels::Conv3x3;

use super::{GroupNorm, Pass};
use crate::weights::{MatrixId, Scope, TensorId};

/// A 3×3 convolution over one picture, `[height, width, channels]`.
pub struct Conv {
    weight: MatrixId,
    bias: TensorId,
}

impl Conv {
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self {
            weight: scope.filter("weight", &[outputs, inputs, 3, 3]),
            bias: scope.vector("bias", outputs),
        }
    }

    fn bind<'a>(&self, pass: Pass<'a>) -> Conv3x3<'a> {
        let (weight, bias) = (pass.weights.matrix(self.weight), pass.weights.tensor(self.bias));
        Conv3x3 { weight, bias, norm: None, upsample: false, residual: None }
    }

    pub fn forward(&self, pass: Pass, x: &Tensor) -> Result<Tensor> {
        pass.kernels.conv3x3(x, self.bind(pass))
    }

    /// Convolves `x` with its pixels doubled.
    pub fn upsampled(&self, pass: Pass, x: &Tensor) -> Result<Tensor> {
        pass.kernels.conv3x3(x, Conv3x3 { upsample: true, ..self.bind(pass) })
    }

    /// `residual + self(silu(norm(x)))`.
    pub fn after_norm(
        &self,
        pass: Pass,
        x: &Tensor,
        norm: &GroupNorm,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        pass.kernels
            .conv3x3(x, Conv3x3 { norm: Some(norm.bind(pass)), residual, ..self.bind(pass) })
    }
}
