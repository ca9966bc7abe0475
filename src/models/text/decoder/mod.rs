//! The decoder-only transformer of Llama, Qwen2, Qwen2.5-VL's text tower, Qwen3 and Qwen3-MoE.

pub mod classes;
mod config;
mod rope;

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Activation, Attention, Rows};

use crate::layers::{CausalAttention, Embedding, ForwardContext, Linear, Mixture, Norm, Rotary};
use crate::weights::Scope;
pub use config::Config;

/// For a model that is used as an encoder, which needs no vision tower and no output layer.
pub fn published_name(stored: &str) -> Option<String> {
    let is_unused =
        ["visual.", "model.visual.", "lm_head."].iter().any(|start| stored.starts_with(start));
    let name = stored.strip_prefix("model.").unwrap_or(stored);
    (!is_unused).then(|| format!("model.{}", name.strip_prefix("language_model.").unwrap_or(name)))
}

pub struct Decoder {
    /// Absent where the head's weight is the table too.
    tokens: Option<Embedding>,
    rotary: Rotary,
    layers: Vec<Layer>,
    /// Absent when the last layers are.
    final_norm: Option<Norm>,
    /// Absent in an encoder.
    head: Option<Linear>,
}

impl Decoder {
    /// The first `layers` of the model.
    pub fn encoder(scope: &Scope, config: &Config, rotary: Rotary, layers: usize) -> Self {
        let tokens =
            Embedding::new(scope.at("model.embed_tokens"), config.vocab_size, config.hidden_size);
        Self { tokens: Some(tokens), ..Self::trunk(scope, config, rotary, layers) }
    }

    pub fn causal_lm(scope: &Scope, config: &Config, rotary: Rotary) -> Self {
        let is_tied = config.tie_word_embeddings;
        let (build, name) = (
            if is_tied { Self::trunk } else { Self::encoder },
            if is_tied { "model.embed_tokens" } else { "lm_head" },
        );
        let head = Linear::without_bias(scope.at(name), config.hidden_size, config.vocab_size);
        Self { head: Some(head), ..build(scope, config, rotary, config.num_hidden_layers) }
    }

    fn trunk(scope: &Scope, config: &Config, rotary: Rotary, layers: usize) -> Self {
        Self {
            tokens: None,
            rotary,
            layers: (0..layers)
                .map(|index| Layer::new(&scope.at("model.layers").at(index), config, index))
                .collect(),
            final_norm: (layers == config.num_hidden_layers).then(|| {
                Norm::rms(scope.at("model.norm"), config.hidden_size, config.rms_norm_eps)
            }),
            head: None,
        }
    }

    pub fn num_layers(&self) -> usize {
        self.layers.len()
    }

    /// The tokens' first states, and their positions' turns.
    pub fn embed(
        &self,
        ctx: ForwardContext,
        ids: &[u32],
        positions: impl Iterator<Item = usize>,
    ) -> Result<[Tensor; 2]> {
        let x = match &self.tokens {
            Some(table) => table.lookup(ctx, ids.iter().copied())?,
            None => self.head()?.lookup(ctx, ids)?,
        };
        Ok([x, self.rotary.turns(ctx, positions.map(|position| [position as isize]))?])
    }

    /// The states after these `layers`, normalised if they are the last.
    pub fn blocks(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        turns: &Tensor,
        layers: Range<usize>,
    ) -> Result<Tensor> {
        let real = x.dim(0)?;
        layers.into_iter().try_fold(x.clone(), |x, index| self.layer(ctx, index, &x, turns, real))
    }

    /// f32 `[rows, vocabulary]`.
    pub fn logits(&self, ctx: ForwardContext, states: &Tensor) -> Result<Tensor> {
        self.head()?.unrounded(ctx, states)
    }

    fn head(&self) -> Result<&Linear> {
        self.head.as_ref().ok_or_else(|| candle_core::Error::msg("an encoder has no head"))
    }

    /// The states after each of the `wanted` layers, which count from 1. As in transformers, the
    /// model's very last are normalised. All but the first `real` ids are padding.
    pub fn hidden_states(
        &self,
        ctx: ForwardContext,
        ids: &[u32],
        real: usize,
        wanted: &[usize],
    ) -> Result<Vec<Tensor>> {
        let ([mut x, turns], mut states) = (self.embed(ctx, ids, 0..ids.len())?, Vec::new());
        for index in 0..self.num_layers() {
            x = self.layer(ctx, index, &x, &turns, real)?;
            states.extend(wanted.contains(&(index + 1)).then(|| x.clone()));
        }
        Ok(states)
    }

    fn layer(
        &self,
        ctx: ForwardContext,
        index: usize,
        x: &Tensor,
        turns: &Tensor,
        real: usize,
    ) -> Result<Tensor> {
        let x = self.layers[index].forward(ctx, x, turns, real)?;
        match self.final_norm.as_ref().filter(|_| index + 1 == self.num_layers()) {
            Some(norm) => norm.forward(ctx, &x),
            None => Ok(x),
        }
    }
}

struct Layer {
    attention_norm: Norm,
    query: Projection,
    key: Projection,
    value: Linear,
    output: Linear,
    attention: CausalAttention,
    mlp_norm: Norm,
    mlp: Mlp,
}

enum Mlp {
    Dense { gate: Linear, up: Linear, down: Linear, activation: Activation },
    Sparse(Mixture),
}

impl Mlp {
    fn new(scope: &Scope, config: &Config, layer: usize) -> Self {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        if config.has_experts(layer) {
            let sides = [width, config.moe_intermediate_size];
            return Self::Sparse(Mixture::new(
                scope,
                sides,
                config.num_experts,
                config.num_experts_per_tok,
                config.norm_topk_prob,
            ));
        }
        let linear = |name, inputs, outputs| {
            Linear::biased_if(config.mlp_bias, scope.at(name), inputs, outputs)
        };
        Self::Dense {
            gate: linear("gate_proj", width, hidden),
            up: linear("up_proj", width, hidden),
            down: linear("down_proj", hidden, width),
            activation: config.hidden_act.into(),
        }
    }

    fn added_to(&self, ctx: ForwardContext, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        match self {
            Self::Sparse(mixture) => mixture.added_to(ctx, x, residual),
            Self::Dense { gate, up, down, activation } => {
                let hidden =
                    gate.activated(ctx, x, *activation, Some(Rows::each(&up.forward(ctx, x)?)))?;
                down.added_to(ctx, &hidden, Rows::each(residual), None)
            }
        }
    }
}

/// Of queries or keys.
struct Projection {
    linear: Linear,
    norm: Option<Norm>,
    heads: usize,
}

impl Projection {
    fn forward(&self, ctx: ForwardContext, x: &Tensor, turns: &Tensor) -> Result<Tensor> {
        let mut x = self.linear.forward(ctx, x)?;
        if let Some(norm) = &self.norm {
            x = norm.in_parts(ctx, &x, self.heads, None)?;
        }
        ctx.kernels.rotate_halves(&x, turns)
    }
}

impl Layer {
    fn new(scope: &Scope, config: &Config, index: usize) -> Self {
        let (width, head, eps) = (config.hidden_size, config.head_dim(), config.rms_norm_eps);
        let (heads, key_heads) = (config.num_attention_heads, config.num_kv_heads());
        let attention = scope.at("self_attn");
        let has_bias = config.has_input_biases();
        let linear =
            |name, heads| Linear::biased_if(has_bias, attention.at(name), width, heads * head);
        let projection = |name, norm, heads| Projection {
            linear: linear(name, heads),
            norm: config.has_head_norms().then(|| Norm::rms(attention.at(norm), head, eps)),
            heads,
        };
        Self {
            attention_norm: Norm::rms(scope.at("input_layernorm"), width, eps),
            query: projection("q_proj", "q_norm", heads),
            key: projection("k_proj", "k_norm", key_heads),
            value: linear("v_proj", key_heads),
            output: Linear::biased_if(
                config.attention_bias,
                attention.at("o_proj"),
                heads * head,
                width,
            ),
            attention: CausalAttention {
                layer: index,
                op: Attention { key_heads, ..Attention::new(heads, head) },
            },
            mlp_norm: Norm::rms(scope.at("post_attention_layernorm"), width, eps),
            mlp: Mlp::new(&scope.at("mlp"), config, index),
        }
    }

    /// Rows after the `real` ones are padding, which sees those and nothing else.
    fn forward(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        turns: &Tensor,
        real: usize,
    ) -> Result<Tensor> {
        let normed = self.attention_norm.forward(ctx, x)?;
        let (seen, seen_turns) = (normed.narrow(0, 0, real)?, turns.narrow(0, 0, real)?);
        let query = self.query.forward(ctx, &normed, turns)?;
        let (key, value) =
            (self.key.forward(ctx, &seen, &seen_turns)?, self.value.forward(ctx, &seen)?);
        let mixed = self.attention.forward(ctx, [&query, &key, &value])?;
        let x = self.output.added_to(ctx, &mixed, Rows::each(x), None)?;
        self.mlp.added_to(ctx, &self.mlp_norm.forward(ctx, &x)?, &x)
    }
}
