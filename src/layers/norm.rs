//! LayerNorm, RMSNorm and GroupNorm, with the operations that are fused into them.

use candle_core::Result;
use rollflow_kernels::{
    self as kernels, Activation, Modulation, NormKind, Normed, QkNormInput, Qkv, Residual, Tensor,
};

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
    pub fn layer(scope: Scope, dim: usize, eps: f32) -> Self {
        let [weight, bias] = ["weight", "bias"].map(|name| Some(scope.vector(name, dim)));
        Self { weight, bias, ..Self::without_affine(eps) }
    }

    pub fn rms(scope: Scope, dim: usize, eps: f32) -> Self {
        Self { kind: NormKind::Rms, eps, weight: Some(scope.vector("weight", dim)), bias: None }
    }

    /// `WanRMS_norm`, over a pixel's channels. The stored weight has `axes` trailing axes of size 1.
    pub fn channels(scope: Scope, dim: usize, axes: usize) -> Self {
        let weight = scope.flattened("gamma", &[vec![dim], vec![1; axes]].concat());
        Self { kind: NormKind::Rms, eps: 1e-24, weight: Some(weight), bias: None }
    }

    /// `LayerNorm(elementwise_affine=False)`, as AdaLN uses it.
    pub const fn without_affine(eps: f32) -> Self {
        Self { kind: NormKind::Layer, eps, weight: None, bias: None }
    }

    pub const fn rms_without_affine(eps: f32) -> Self {
        Self { kind: NormKind::Rms, ..Self::without_affine(eps) }
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        self.run(ctx, x, self.op())
    }

    /// The norm of `x`, or of its sum with a residual, with AdaLN's shift and scale if there are any.
    pub fn modulated(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        residual: Option<Residual>,
        modulation: Option<Modulation>,
    ) -> Result<Normed> {
        let [weight, bias] = self.parameters(ctx)?;
        let op =
            kernels::Norm { weight: weight.as_ref(), bias: bias.as_ref(), modulation, ..self.op() };
        match residual {
            Some(residual) => ctx.kernels.add_residual_norm(x, residual, op),
            None => Ok(Normed { input: x.clone(), output: ctx.kernels.norm(x, op)? }),
        }
    }

    pub fn activated(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        activation: Activation,
    ) -> Result<Tensor> {
        self.run(ctx, x, kernels::Norm { activation: Some(activation), ..self.op() })
    }

    /// Normalises whole rows, across their heads, then applies any RoPE.
    pub fn with_rope(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        rope: Option<&Tensor>,
    ) -> Result<Tensor> {
        let contiguous = if x.is_contiguous() { x } else { &ctx.kernels.activations(x)? };
        self.run(ctx, contiguous, kernels::Norm { rope, ..self.op() })
    }

    fn op(&self) -> kernels::Norm<'static> {
        kernels::Norm::new(self.kind, self.eps)
    }

    fn parameters(&self, ctx: ForwardContext) -> Result<[Option<Tensor>; 2]> {
        Ok([ctx.vector_if_any(self.weight)?, ctx.vector_if_any(self.bias)?])
    }

    fn run(&self, ctx: ForwardContext, x: &Tensor, op: kernels::Norm) -> Result<Tensor> {
        let [weight, bias] = self.parameters(ctx)?;
        ctx.kernels.norm(x, kernels::Norm { weight: weight.as_ref(), bias: bias.as_ref(), ..op })
    }
}

/// The weights of the RMSNorms on each head of one stream's queries and keys.
pub struct QkNormWeights {
    query: TensorId,
    key: TensorId,
}

impl QkNormWeights {
    pub fn new(query: Scope, key: Scope, head_dim: usize) -> Self {
        Self { query: query.vector("weight", head_dim), key: key.vector("weight", head_dim) }
    }

    pub fn bind(&self, ctx: ForwardContext, qkv: Qkv, rope: Option<Tensor>) -> Result<QkNormInput> {
        let query_weight = ctx.vector(self.query)?;
        Ok(QkNormInput { qkv, query_weight, key_weight: ctx.vector(self.key)?, rope })
    }
}

/// A norm over groups of channels of a whole image.
pub struct GroupNorm {
    groups: usize,
    eps: f32,
    weight: TensorId,
    bias: TensorId,
}

impl GroupNorm {
    pub fn new(scope: Scope, groups: usize, channels: usize, eps: f32) -> Self {
        let [weight, bias] = ["weight", "bias"].map(|name| scope.vector(name, channels));
        Self { groups, eps, weight, bias }
    }

    pub fn forward(&self, ctx: ForwardContext, pixels: &Tensor) -> Result<Tensor> {
        ctx.kernels.group_norm(pixels, self.bind(ctx))
    }

    pub(super) fn bind<'a>(&self, ctx: ForwardContext<'a>) -> kernels::GroupNorm<'a> {
        let [weight, bias] = [self.weight, self.bias].map(|id| ctx.weights.tensor(id));
        kernels::GroupNorm { groups: self.groups, eps: self.eps, weight, bias }
    }
}
