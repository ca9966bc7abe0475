//! 3×3 convolutions, in 2-D and causal 3-D.

use candle_core::Result;
use rollflow_kernels::{Conv3x3, Tensor};

use super::{ForwardContext, GroupNorm};
use crate::weights::{MatrixId, Scope, TensorId};

/// A 3×3 convolution over one image, `[height, width, channels]`.
pub struct Conv {
    weight: MatrixId,
    bias: TensorId,
}

impl Conv {
    pub fn new(scope: Scope, in_channels: usize, out_channels: usize) -> Self {
        Self::with_shape(scope, &[out_channels, in_channels, 3, 3])
    }

    /// A causal 3-D convolution, which also sees the two previous frames.
    pub fn causal(scope: Scope, in_channels: usize, out_channels: usize) -> Self {
        Self::with_shape(scope, &[out_channels, in_channels, 3, 3, 3])
    }

    fn with_shape(scope: Scope, shape: &[usize]) -> Self {
        Self { weight: scope.filter("weight", shape), bias: scope.vector("bias", shape[0]) }
    }

    fn bind<'a>(&self, ctx: ForwardContext<'a>) -> Conv3x3<'a> {
        Conv3x3::new(ctx.weights.matrix(self.weight), ctx.weights.tensor(self.bias))
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        convolve(ctx, x, self.bind(ctx))
    }

    /// `residual + self(x)`, for a frame that follows `past_frames`.
    pub fn forward_causal(
        &self,
        ctx: ForwardContext,
        past_frames: &[Tensor],
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        convolve(ctx, x, Conv3x3 { past_frames, residual, ..self.bind(ctx) })
    }

    /// Adds to `partial` what `x` contributes to the output `lag` frames later. Lag 0 adds the bias.
    pub fn accumulate(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        lag: usize,
        partial: Option<&Tensor>,
    ) -> Result<Tensor> {
        let op = self.bind(ctx);
        let bias = if lag == 0 { op.bias } else { &ctx.kernels.zeros(op.bias.dims())? };
        convolve(ctx, x, Conv3x3 { bias, lag, residual: partial, ..op })
    }

    /// At stride 2, padded below and to the right only: the odd pixels of the plain convolution.
    pub fn downsample(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        let (height, width, _) = x.dims3()?;
        let cells = self.forward(ctx, x)?.reshape((height / 2, 2, width / 2, 2, ()))?;
        ctx.kernels.activations(&cells.narrow(1, 1, 1)?.narrow(3, 1, 1)?.squeeze(3)?.squeeze(1)?)
    }

    /// Convolves `x` after 2× nearest-neighbour upsampling, and adds `residual`.
    pub fn upsample(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        convolve(ctx, x, Conv3x3 { upsample: true, residual, ..self.bind(ctx) })
    }

    /// `residual + self(silu(norm(x)))`.
    pub fn forward_normed(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        norm: &GroupNorm,
        residual: Option<&Tensor>,
    ) -> Result<Tensor> {
        convolve(ctx, x, Conv3x3 { norm: Some(norm.bind(ctx)), residual, ..self.bind(ctx) })
    }
}

fn convolve(ctx: ForwardContext, x: &Tensor, op: Conv3x3) -> Result<Tensor> {
    ctx.check_interrupt()?;
    ctx.kernels.conv3x3(x, op)
}
