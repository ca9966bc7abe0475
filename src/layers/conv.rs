use candle_core::Result;
use rollflow_kernels::Conv3x3;
use rollflow_kernels::Tensor;

use super::{ForwardContext, GroupNorm};
use crate::weights::{MatrixId, Scope, TensorId};

/// A 3×3 convolution over one picture, `[height, width, channels]`.
pub struct Conv {
    weight: MatrixId,
    bias: TensorId,
}

impl Conv {
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::shaped(scope, &[outputs, inputs, 3, 3])
    }

    /// One that also sees the two frames before.
    pub fn causal(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::shaped(scope, &[outputs, inputs, 3, 3, 3])
    }

    fn shaped(scope: Scope, shape: &[usize]) -> Self {
        Self { weight: scope.filter("weight", shape), bias: scope.vector("bias", shape[0]) }
    }

    fn bind<'a>(&self, ctx: ForwardContext<'a>) -> Conv3x3<'a> {
        Conv3x3::new(ctx.weights.matrix(self.weight), ctx.weights.tensor(self.bias))
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        convolve(ctx, x, self.bind(ctx))
    }

    /// `residual + self(x)`, for a frame that follows `earlier`.
    pub fn following(
        &self,
        ctx: ForwardContext,
        earlier: &[Tensor],
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        convolve(ctx, x, Conv3x3 { earlier, residual, ..self.bind(ctx) })
    }

    /// `sums`, plus what `x` adds to the output `lag` frames later. The bias comes with a lag of 0.
    pub fn lagged(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        lag: usize,
        sums: Option<&Tensor>,
    ) -> Result<Tensor> {
        let whole = self.bind(ctx);
        let bias = if lag == 0 { whole.bias } else { &ctx.kernels.zeros(whole.bias.dims())? };
        convolve(ctx, x, Conv3x3 { bias, lag, residual: sums, ..whole })
    }

    /// At stride 2, padded below and to the right only: the odd pixels of the plain convolution.
    pub fn downsampled(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        let (height, width, _) = x.dims3()?;
        let cells = self.forward(ctx, x)?.reshape((height / 2, 2, width / 2, 2, ()))?;
        ctx.kernels.activations(&cells.narrow(1, 1, 1)?.narrow(3, 1, 1)?.squeeze(3)?.squeeze(1)?)
    }

    /// Convolves `x` with its pixels doubled, and adds `residual`.
    pub fn upsampled(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        convolve(ctx, x, Conv3x3 { upsample: true, residual, ..self.bind(ctx) })
    }

    /// `residual + self(silu(norm(x)))`.
    pub fn after_norm(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        norm: &GroupNorm,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        ctx.kernels.conv3x3(x, Conv3x3 { norm: Some(norm.bind(ctx)), residual, ..self.bind(ctx) })
    }
}

fn convolve(ctx: ForwardContext, x: &Tensor, op: Conv3x3) -> Result<Tensor> {
    ctx.check_interrupt()?;
    ctx.kernels.conv3x3(x, op)
}
