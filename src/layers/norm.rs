use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{self as kernels, Activation, Modulation, NormKind, Rotary, Rows};

use super::ForwardContext;
use crate::weights::{Scope, TensorId};

/// A norm over each row.
pub struct Norm {
    kind: NormKind,
    eps: f32,
    weight: Option<TensorId>,
    bias: Option<TensorId>,
}

impl Norm {
    pub fn layer(scope: Scope, width: usize, eps: f32) -> Self {
        let (weight, bias) = (scope.vector("weight", width), scope.vector("bias", width));
        Self { weight: Some(weight), bias: Some(bias), ..Self::unweighted(eps) }
    }

    pub fn rms(scope: Scope, width: usize, eps: f32) -> Self {
        Self { kind: NormKind::Rms, eps, weight: Some(scope.vector("weight", width)), bias: None }
    }

    /// WAN's VAE's, over each pixel's channels. Its weight is published with `axes` more of size 1.
    pub fn channels(scope: Scope, width: usize, axes: usize) -> Self {
        let weight = scope.flattened("gamma", &[vec![width], vec![1; axes]].concat());
        Self { kind: NormKind::Rms, eps: 1e-24, weight: Some(weight), bias: None }
    }

    /// A layer norm with no parameters of its own, for use with a modulation.
    pub const fn unweighted(eps: f32) -> Self {
        Self { kind: NormKind::Layer, eps, weight: None, bias: None }
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        self.run(ctx, x, self.plain())
    }

    pub fn modulated(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        shift: Rows,
        scale: Rows,
    ) -> Result<Tensor> {
        let modulation = Some(Modulation { shift, scale });
        self.run(ctx, x, kernels::Norm { modulation, ..self.plain() })
    }

    pub fn activated(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        activation: Activation,
    ) -> Result<Tensor> {
        self.run(ctx, x, kernels::Norm { activation: Some(activation), ..self.plain() })
    }

    /// Normalises each of a row's `parts` by itself, then turns it by its token's position.
    pub fn in_parts(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        parts: usize,
        turns: Option<&Tensor>,
    ) -> Result<Tensor> {
        let whole = if x.is_contiguous() { x.clone() } else { ctx.kernels.activations(x)? };
        let op = kernels::Norm { rotary: turns.map(|turns| Rotary { turns }), ..self.plain() };
        self.run(ctx, &whole.reshape((x.dim(0)? * parts, ()))?, op)?.reshape(x.shape())
    }

    fn plain(&self) -> kernels::Norm<'static> {
        kernels::Norm::new(self.kind, self.eps)
    }

    fn run(&self, ctx: ForwardContext, x: &Tensor, op: kernels::Norm) -> Result<Tensor> {
        let (weight, bias) = (ctx.vector_if_any(self.weight)?, ctx.vector_if_any(self.bias)?);
        ctx.kernels.norm(x, kernels::Norm { weight: weight.as_ref(), bias: bias.as_ref(), ..op })
    }
}

/// A norm over groups of channels of a whole picture.
pub struct GroupNorm {
    groups: usize,
    eps: f32,
    weight: TensorId,
    bias: TensorId,
}

impl GroupNorm {
    pub fn new(scope: Scope, groups: usize, channels: usize, eps: f32) -> Self {
        Self {
            groups,
            eps,
            weight: scope.vector("weight", channels),
            bias: scope.vector("bias", channels),
        }
    }

    pub fn forward(&self, ctx: ForwardContext, pixels: &Tensor) -> Result<Tensor> {
        ctx.kernels.group_norm(pixels, self.bind(ctx))
    }

    pub(super) fn bind<'a>(&self, ctx: ForwardContext<'a>) -> kernels::GroupNorm<'a> {
        let (weight, bias) = (ctx.weights.tensor(self.weight), ctx.weights.tensor(self.bias));
        kernels::GroupNorm { groups: self.groups, eps: self.eps, weight, bias }
    }
}
