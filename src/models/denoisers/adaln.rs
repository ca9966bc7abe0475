//! AdaLN (Peebles and Xie, 2023): the timestep and the prompt shift, scale and gate each sub-layer.

use candle_core::Result;
use rollflow_kernels::{Activation, Tensor};

use super::Tokens;
use crate::layers::{ForwardContext, Linear, Norm};
use crate::weights::Scope;

pub const EPS: f32 = 1e-6;
pub const TIMESTEP_DIM: usize = 256;

const NORM: Norm = Norm::without_affine(EPS);

/// The two-layer MLP that projects a timestep's features or a pooled prompt to the hidden size.
pub struct MlpEmbedder {
    linear_1: Linear,
    linear_2: Linear,
    activation: Activation,
    keeps_f32: bool,
}

impl MlpEmbedder {
    pub fn new(scope: &Scope, inputs: usize, dim: usize) -> Self {
        Self::maybe_biased(true, scope, inputs, dim)
    }

    pub fn maybe_biased(has_bias: bool, scope: &Scope, inputs: usize, dim: usize) -> Self {
        Self {
            linear_1: Linear::maybe_biased(has_bias, scope.at("linear_1"), inputs, dim),
            linear_2: Linear::maybe_biased(has_bias, scope.at("linear_2"), dim, dim),
            activation: Activation::Silu,
            keeps_f32: scope.keeps_f32(),
        }
    }

    /// For a model that has other names or sizes for the layers.
    pub fn from_layers(linear_1: Linear, activation: Activation, linear_2: Linear) -> Self {
        Self { linear_1, linear_2, activation, keeps_f32: false }
    }

    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// A timestep's features come in f32, and are rounded here unless the layers are f32 too.
    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        let is_ready = self.keeps_f32 || x.dtype() == ctx.kernels.activation_type();
        let x = &if is_ready { x.clone() } else { ctx.kernels.activations(x)? };
        self.linear_2.forward(ctx, &self.linear_1.activated(ctx, x, self.activation, None)?)
    }
}

/// All of a model's modulation layers. Their outputs are concatenated into one tensor.
pub struct AdaLnLayers {
    layers: Vec<Linear>,
    dim: usize,
    has_bias: bool,
    vectors: usize,
}

/// The offsets of one sub-layer's vectors in that tensor, in hidden sizes.
#[derive(Clone, Copy)]
pub struct AdaLn {
    pub shift: usize,
    pub scale: usize,
    pub gate: usize,
}

impl AdaLnLayers {
    pub fn new(dim: usize, has_bias: bool) -> Self {
        Self { layers: Vec::new(), dim, has_bias, vectors: 0 }
    }

    /// `AdaLayerNormZero`: a shift, a scale and a gate for each of `count` sub-layers.
    pub fn gated(&mut self, scope: Scope, count: usize) -> Vec<AdaLn> {
        let first = self.push(scope, 3 * count);
        (first..).step_by(3).take(count).map(AdaLn::starting_at).collect()
    }

    /// `AdaLayerNormContinuous`: a scale, then a shift, and no gate.
    pub fn continuous(&mut self, scope: Scope) -> AdaLn {
        let scale = self.push(scope, 2);
        AdaLn { shift: scale + 1, scale, gate: 0 }
    }

    fn push(&mut self, scope: Scope, vectors: usize) -> usize {
        self.layers.push(Linear::maybe_biased(self.has_bias, scope, self.dim, vectors * self.dim));
        self.vectors += vectors;
        self.vectors - vectors
    }

    /// Returns a row of modulations for each row of the timestep's embedding plus any pooled prompt.
    pub fn forward(
        &self,
        ctx: ForwardContext,
        time: &Tensor,
        pooled: Option<&Tensor>,
    ) -> Result<Tensor> {
        let sum = pooled.map_or(Ok(time.clone()), |pooled| ctx.kernels.add(time, pooled))?;
        let conditioning = ctx.kernels.activate(&sum, Activation::Silu)?;
        let parts = self.layers.iter().map(|layer| layer.forward(ctx, &conditioning));
        ctx.kernels.concat(&parts.collect::<Result<Vec<_>>>()?, 1)
    }
}

impl AdaLn {
    /// A shift, then a scale, then perhaps a gate.
    pub fn starting_at(shift: usize) -> Self {
        Self { shift, scale: shift + 1, gate: shift + 2 }
    }

    pub fn norm(self, ctx: ForwardContext, tokens: &mut Tokens) -> Result<Tensor> {
        self.modulate(ctx, tokens, &NORM)
    }

    /// For a model with a norm of its own.
    pub fn modulate(self, ctx: ForwardContext, tokens: &mut Tokens, norm: &Norm) -> Result<Tensor> {
        let vectors = [tokens.modulation(self.shift)?, tokens.modulation(self.scale)?];
        tokens.normed(ctx, norm, Some(&vectors))
    }

    /// `layer` applied to the modulated [`norm`](Self::norm) of the hidden states.
    pub fn project(
        self,
        ctx: ForwardContext,
        tokens: &mut Tokens,
        layer: &Linear,
    ) -> Result<Tensor> {
        let x = self.norm(ctx, tokens)?;
        layer.forward(tokens.context(ctx), &x)
    }

    /// `tokens += gate · output(x)`, for a sub-layer that has a gate.
    pub fn add(
        self,
        ctx: ForwardContext,
        tokens: &mut Tokens,
        output: &Linear,
        x: &Tensor,
    ) -> Result<()> {
        tokens.add(ctx, output, x, Some(tokens.modulation(self.gate)?))
    }
}

/// The modulations of a model that shifts nothing, and whose gates pass through tanh. They are a
/// vector of zeros, the head's scale, each sub-layer's scale and gate, and the tanh of those.
#[derive(Clone, Copy)]
pub struct TanhGated {
    pub sub_layers: usize,
}

impl TanhGated {
    pub const HEAD: AdaLn = AdaLn { shift: 0, scale: 1, gate: 0 };

    pub fn sub_layer(self, index: usize) -> AdaLn {
        let scale = 2 + 2 * index;
        AdaLn { shift: 0, scale, gate: scale + 1 + 2 * self.sub_layers }
    }

    pub fn join(ctx: ForwardContext, head_scale: Tensor, sub_layers: Tensor) -> Result<Tensor> {
        let zeros = ctx.kernels.zeros(head_scale.dims())?;
        let squashed = ctx.kernels.activate(&sub_layers, Activation::Tanh)?;
        ctx.kernels.concat(&[zeros, head_scale, sub_layers, squashed], 1)
    }
}
