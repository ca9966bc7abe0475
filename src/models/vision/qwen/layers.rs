//! The layers of Qwen's vision towers. Qwen2.5-VL has RMS norms and a gated MLP, and Qwen3-VL
//! LayerNorms and a plain one.

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, Rows, Span, Stream, Tensor};

use super::Config;
use crate::layers::{ForwardContext, Linear, Norm};
use crate::weights::Scope;

const EPS: f32 = 1e-6;

fn norm(scope: Scope, config: &Config, dim: usize) -> Norm {
    (if config.is_qwen3() { Norm::layer } else { Norm::rms })(scope, dim, EPS)
}

pub struct Block {
    norm1: Norm,
    qkv: Linear,
    proj: Linear,
    attention: Attention<'static>,
    norm2: Norm,
    /// The activation applies to this layer's output, which then gates any `up`'s.
    activated: Linear,
    up: Option<Linear>,
    down: Linear,
    activation: Activation,
}

impl Block {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let Config { hidden_size: dim, intermediate_size: inner, .. } = *config;
        let mlp = scope.at("mlp");
        let [activated, down] = if config.is_qwen3() {
            ["linear_fc1", "linear_fc2"]
        } else {
            ["gate_proj", "down_proj"]
        };
        Self {
            norm1: norm(scope.at("norm1"), config, dim),
            qkv: Linear::new(scope.at("attn.qkv"), dim, 3 * dim),
            proj: Linear::new(scope.at("attn.proj"), dim, dim),
            attention: Attention::new(config.num_heads, config.head_dim()),
            norm2: norm(scope.at("norm2"), config, dim),
            activated: Linear::new(mlp.at(activated), dim, inner),
            up: (!config.is_qwen3()).then(|| Linear::new(mlp.at("up_proj"), dim, inner)),
            down: Linear::new(mlp.at(down), inner, dim),
            activation: config.hidden_act.into(),
        }
    }

    /// Attention stays within each of `windows`.
    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        cos_sin: &Tensor,
        windows: &[Span],
    ) -> Result<Tensor> {
        let attended = {
            let qkv = self.qkv.forward(ctx, &self.norm1.forward(ctx, x)?)?.chunk(3, 1)?;
            let rotated = |x| ctx.kernels.rope_neox(&ctx.kernels.activations(x)?, cos_sin);
            let [query, key] = [rotated(&qkv[0])?, rotated(&qkv[1])?];
            ctx.local_attention(&[Stream::new([&query, &key, &qkv[2]], windows)], self.attention)?
        };
        let x = self.proj.forward_add(ctx, &attended[0], Rows::each(x), None)?;
        let normed = self.norm2.forward(ctx, &x)?;
        let hidden = match &self.up {
            Some(up) => self.activated.gated(ctx, &normed, self.activation, up)?,
            None => self.activated.activated(ctx, &normed, self.activation, None)?,
        };
        self.down.forward_add(ctx, &hidden, Rows::each(&x), None)
    }
}

/// Makes one output token of each group of neighbouring patches.
pub struct Merger {
    norm: Norm,
    norm_dim: usize,
    group_dim: usize,
    fc1: Linear,
    fc2: Linear,
}

impl Merger {
    /// It normalises each patch, or with `normalises_groups` a group's patches together.
    pub fn new(scope: &Scope, config: &Config, normalises_groups: bool) -> Self {
        let group_dim = config.hidden_size * config.spatial_merge_size.pow(2);
        let norm_dim = if normalises_groups { group_dim } else { config.hidden_size };
        let [norm_name, fc1, fc2] = match config.is_qwen3() {
            true => ["norm", "linear_fc1", "linear_fc2"],
            false => ["ln_q", "mlp.0", "mlp.2"],
        };
        Self {
            norm: norm(scope.at(norm_name), config, norm_dim),
            norm_dim,
            group_dim,
            fc1: Linear::new(scope.at(fc1), group_dim, group_dim),
            fc2: Linear::new(scope.at(fc2), group_dim, config.out_hidden_size),
        }
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        let normed = self.norm.forward(ctx, &x.reshape(((), self.norm_dim))?)?;
        let groups = normed.reshape(((), self.group_dim))?;
        self.fc2.forward(ctx, &self.fc1.activated(ctx, &groups, Activation::Gelu, None)?)
    }
}
