//! The decoder-only transformer of Llama, Mistral and the Qwens, with or without images in its input.

pub mod classes;
mod config;
mod encoding;
mod rope;

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, Rows, Tensor};

use crate::layers::{CausalAttention, Embedding, ForwardContext, Linear, Moe, Norm, Rope};
use crate::weights::Scope;
pub use config::Config;

/// For a model that is used as an encoder, which needs no vision tower and no output layer.
pub fn published_name(stored: &str) -> Option<String> {
    const UNUSED: [&str; 4] = ["visual.", "vision_tower.", "multi_modal_projector.", "lm_head."];
    // Multimodal checkpoints nest the language model in either order.
    let prefixes = ["model.", "language_model.", "model."];
    let name =
        prefixes.iter().fold(stored, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
    (!UNUSED.iter().any(|start| name.starts_with(start))).then(|| format!("model.{name}"))
}

/// How much of a model an encoder has.
#[derive(Clone, Copy)]
pub enum Depth {
    Whole,
    WithoutFinalNorm,
    FirstLayers(usize),
}

pub struct Decoder {
    /// Absent under `tie_word_embeddings`, where `lm_head` serves as the embedding.
    embed_tokens: Option<Embedding>,
    rope: Rope,
    layers: Vec<DecoderLayer>,
    /// Absent in an encoder that stops before it.
    final_norm: Option<Norm>,
    /// Absent in an encoder.
    lm_head: Option<Linear>,
}

impl Decoder {
    pub fn encoder(scope: &Scope, config: &Config, rope: Rope, depth: Depth) -> Self {
        let embed_tokens =
            Embedding::new(scope.at("model.embed_tokens"), config.vocab_size, config.hidden_size);
        Self {
            embed_tokens: Some(embed_tokens),
            ..Self::without_embedding(scope, config, rope, depth)
        }
    }

    pub fn causal_lm(scope: &Scope, config: &Config, rope: Rope) -> Self {
        let is_tied = config.tie_word_embeddings;
        let build = if is_tied { Self::without_embedding } else { Self::encoder };
        let name = if is_tied { "model.embed_tokens" } else { "lm_head" };
        let lm_head = Linear::without_bias(scope.at(name), config.hidden_size, config.vocab_size);
        Self { lm_head: Some(lm_head), ..build(scope, config, rope, Depth::Whole) }
    }

    fn without_embedding(scope: &Scope, config: &Config, rope: Rope, depth: Depth) -> Self {
        let layers = match depth {
            Depth::FirstLayers(layers) => layers,
            _ => config.num_hidden_layers,
        };
        Self {
            embed_tokens: None,
            rope,
            layers: (0..layers)
                .map(|index| DecoderLayer::new(&scope.at("model.layers").at(index), config, index))
                .collect(),
            final_norm: matches!(depth, Depth::Whole).then(|| {
                Norm::rms(scope.at("model.norm"), config.hidden_size, config.rms_norm_eps)
            }),
            lm_head: None,
        }
    }

    pub fn num_layers(&self) -> usize {
        self.layers.len()
    }

    /// The tokens' embeddings, and the RoPE cosines and sines of their positions.
    pub fn embed(
        &self,
        ctx: ForwardContext,
        ids: &[u32],
        positions: impl Iterator<Item = usize>,
    ) -> Result<[Tensor; 2]> {
        let x = self.lookup(ctx, ids)?;
        Ok([x, self.rope.cos_sin(ctx, positions.map(|position| [position as isize]))?])
    }

    fn lookup(&self, ctx: ForwardContext, ids: &[u32]) -> Result<Tensor> {
        match &self.embed_tokens {
            Some(embedding) => embedding.lookup(ctx, ids.iter().copied()),
            None => self.lm_head()?.lookup(ctx, ids),
        }
    }

    /// The hidden states after `layers`, with the final norm if those end the model.
    pub fn blocks(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        cos_sin: &Tensor,
        layers: Range<usize>,
    ) -> Result<Tensor> {
        let rows = x.dim(0)?;
        layers
            .into_iter()
            .try_fold(x.clone(), |x, index| self.layer(ctx, index, &x, cos_sin, 0..rows))
    }

    /// f32 `[rows, vocabulary]`.
    pub fn logits(&self, ctx: ForwardContext, states: &Tensor) -> Result<Tensor> {
        self.lm_head()?.forward_f32(ctx, states)
    }

    fn lm_head(&self) -> Result<&Linear> {
        self.lm_head.as_ref().ok_or_else(|| candle_core::Error::msg("an encoder has no head"))
    }

    fn layer(
        &self,
        ctx: ForwardContext,
        index: usize,
        x: &Tensor,
        cos_sin: &Tensor,
        unpadded: Range<usize>,
    ) -> Result<Tensor> {
        let x = self.layers[index].forward(ctx, x, cos_sin, unpadded)?;
        match self.final_norm.as_ref().filter(|_| index + 1 == self.num_layers()) {
            Some(norm) => norm.forward(ctx, &x),
            None => Ok(x),
        }
    }
}

struct DecoderLayer {
    input_layernorm: Norm,
    attention: CausalAttention,
    o_proj: Linear,
    post_attention_layernorm: Norm,
    mlp: Mlp,
}

enum Mlp {
    Dense { gate_proj: Linear, up_proj: Linear, down_proj: Linear, activation: Activation },
    Sparse(Moe),
}

impl Mlp {
    fn new(scope: &Scope, config: &Config, layer: usize) -> Self {
        let Config { hidden_size, intermediate_size, .. } = *config;
        if config.has_experts(layer) {
            let Config { num_experts, num_experts_per_tok: top_k, norm_topk_prob, .. } = *config;
            let inner = config.moe_intermediate_size;
            let moe = Moe::new(scope, hidden_size, inner, num_experts, top_k, norm_topk_prob);
            return Self::Sparse(moe);
        }
        let linear = |name, inputs, outputs| {
            Linear::maybe_biased(config.mlp_bias, scope.at(name), inputs, outputs)
        };
        Self::Dense {
            gate_proj: linear("gate_proj", hidden_size, intermediate_size),
            up_proj: linear("up_proj", hidden_size, intermediate_size),
            down_proj: linear("down_proj", intermediate_size, hidden_size),
            activation: config.hidden_act.into(),
        }
    }

    fn forward_add(&self, ctx: ForwardContext, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        match self {
            Self::Sparse(moe) => moe.forward_add(ctx, x, residual),
            Self::Dense { gate_proj, up_proj, down_proj, activation } => {
                let hidden = gate_proj.gated(ctx, x, *activation, up_proj)?;
                down_proj.forward_add(ctx, &hidden, Rows::each(residual), None)
            }
        }
    }
}

impl DecoderLayer {
    fn new(scope: &Scope, config: &Config, index: usize) -> Self {
        let Config { hidden_size, num_attention_heads: heads, rms_norm_eps: eps, .. } = *config;
        let head_dim = config.head_dim();
        let q_dim = heads * head_dim;
        let kv_heads = config.num_kv_heads();
        let attention = scope.at("self_attn");
        let has_bias = config.has_qkv_bias();
        let linear = |name, heads| {
            Linear::maybe_biased(has_bias, attention.at(name), hidden_size, heads * head_dim)
        };
        let head_norm =
            |name| config.has_qk_norm().then(|| attention.at(name).vector("weight", head_dim));
        let norm = |name| Norm::rms(scope.at(name), hidden_size, eps);
        let input_layernorm = norm("input_layernorm");
        let (q_proj, q_norm) = (linear("q_proj", heads), head_norm("q_norm"));
        let (k_proj, k_norm) = (linear("k_proj", kv_heads), head_norm("k_norm"));
        let o_scope = attention.at("o_proj");
        Self {
            input_layernorm,
            attention: CausalAttention {
                layer: index,
                q_proj,
                k_proj,
                v_proj: linear("v_proj", kv_heads),
                qk_norm: q_norm.zip(k_norm).map(Into::into),
                eps,
                op: Attention { kv_heads, ..Attention::new(heads, head_dim) },
            },
            o_proj: Linear::maybe_biased(config.attention_bias, o_scope, q_dim, hidden_size),
            post_attention_layernorm: norm("post_attention_layernorm"),
            mlp: Mlp::new(&scope.at("mlp"), config, index),
        }
    }

    /// Rows outside `unpadded` are padding.
    fn forward(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        cos_sin: &Tensor,
        unpadded: Range<usize>,
    ) -> Result<Tensor> {
        let normed = self.input_layernorm.forward(ctx, x)?;
        let attended = self.attention.forward(ctx, &normed, cos_sin, unpadded)?;
        let x = self.o_proj.forward_add(ctx, &attended, Rows::each(x), None)?;
        self.mlp.forward_add(ctx, &self.post_attention_layernorm.forward(ctx, &x)?, &x)
    }
}
