//! The block of SD3, FLUX and Qwen-Image (Esser et al., 2024): image and text tokens pass through
//! separate weights and meet only in attention.

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, QkNorm, Qkv, Stream, Tensor};

use super::Tokens;
use super::adaln::{AdaLn, EPS};
use crate::layers::{ForwardContext, Linear, QkNormWeights};
use crate::weights::Scope;

/// What all of a model's attention layers have in common.
#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub num_heads: usize,
    pub head_dim: usize,
    pub has_bias: bool,
    pub has_qk_norm: bool,
    pub qk_norm_eps: f32,
}

impl AttentionConfig {
    pub fn new(num_heads: usize, head_dim: usize) -> Self {
        Self { num_heads, head_dim, has_bias: true, has_qk_norm: true, qk_norm_eps: EPS }
    }

    pub fn hidden_size(self) -> usize {
        self.num_heads * self.head_dim
    }

    pub fn qk_norm(self, query: Scope, key: Scope) -> Option<QkNormWeights> {
        self.has_qk_norm.then(|| QkNormWeights::new(query, key, self.head_dim))
    }

    /// QK norm and RoPE, then attention over all streams. The last stream may end in padding.
    pub fn attend(self, ctx: ForwardContext, streams: Vec<Projected>) -> Result<Vec<Tensor>> {
        let padding = streams.last().and_then(|stream| stream.tokens.padding.as_ref());
        let ready = self.normalise(ctx, streams, ctx.uses_cudnn)?;
        let streams: Vec<Stream> = ready.iter().map(Qkv::stream).collect();
        ctx.attention_on_local_heads(&streams, Attention { padding, ..self.op() })
    }

    pub fn op(self) -> Attention<'static> {
        Attention::new(self.num_heads, self.head_dim)
    }

    /// QK norm and RoPE. [`QkNorm`] says what `joins_streams` does.
    pub fn normalise(
        self,
        ctx: ForwardContext,
        streams: Vec<Projected>,
        joins_streams: bool,
    ) -> Result<Vec<Qkv>> {
        let mut ready = Vec::new();
        let mut to_norm = Vec::new();
        for Projected { query, key, value, qk_norm, tokens } in streams {
            let qkv = Qkv { query, key, value, spans: tokens.spans.clone() };
            match qk_norm {
                Some(weights) => to_norm.push(weights.bind(ctx, qkv, tokens.rope.clone())?),
                None => ready.push(qkv),
            }
        }
        if !self.has_qk_norm {
            return Ok(ready);
        }
        let op = QkNorm { head_dim: self.head_dim, eps: self.qk_norm_eps, joins_streams };
        ctx.kernels.qk_norm(to_norm, op)
    }

    pub fn projection(self, scope: Scope) -> Linear {
        Linear::maybe_biased(self.has_bias, scope, self.hidden_size(), self.hidden_size())
    }
}

/// What a model gives to a joint block for its image stream or its text stream.
pub struct StreamLayers<M> {
    /// One for each sub-layer: attention, the MLP, and any second attention.
    pub adaln: Vec<AdaLn>,
    pub mlp: M,
}

pub struct JointBlock {
    pub image_adaln: Vec<AdaLn>,
    text_adaln: Vec<AdaLn>,
    image_qkv: QkvProj,
    text_qkv: QkvProj,
    image_out: Linear,
    image_mlp: Mlp,
    /// SD3.5-medium's second attention, over image tokens alone, and its output projection.
    pub attn2: Option<(QkvProj, Linear)>,
    /// Absent where nothing reads the block's text output (diffusers' `context_pre_only`).
    pub text_out_and_mlp: Option<(Linear, Mlp)>,
    attn: AttentionConfig,
}

impl JointBlock {
    pub fn new(
        scope: &Scope,
        attn: AttentionConfig,
        image: StreamLayers<Mlp>,
        text: StreamLayers<impl Into<Option<Mlp>>>,
    ) -> Self {
        const TEXT: [&str; 5] =
            ["add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k"];
        let scope = scope.at("attn");
        Self {
            image_adaln: image.adaln,
            text_adaln: text.adaln,
            image_qkv: QkvProj::new(&scope, attn),
            text_qkv: QkvProj::named(&scope, TEXT, attn),
            image_out: attn.projection(scope.at("to_out.0")),
            image_mlp: image.mlp,
            attn2: None,
            text_out_and_mlp: text
                .mlp
                .into()
                .map(|mlp| (attn.projection(scope.at("to_add_out")), mlp)),
            attn,
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        image: &mut Tokens,
        text: &mut Tokens,
    ) -> Result<()> {
        let Self { image_adaln, text_adaln, .. } = self;
        let updates_text = self.text_out_and_mlp.is_some();
        let streams = vec![
            self.image_qkv.modulated(ctx, image, image_adaln[0], true)?,
            self.text_qkv.modulated(ctx, text, text_adaln[0], updates_text)?,
        ];
        let attended = self.attn.attend(ctx, streams)?;
        if let Some((text_out, text_mlp)) = &self.text_out_and_mlp {
            text.unshare(ctx)?;
            text_adaln[0].add(ctx, text, text_out, &attended[1])?;
            text_mlp.forward(ctx, text, text_adaln[1])?;
        }

        // Both attentions read the block's input, so the second runs before the first is added.
        if let Some((to_qkv, to_out)) = &self.attn2 {
            let qkv = to_qkv.modulated(ctx, image, image_adaln[2], true)?;
            let attended = self.attn.attend(ctx, vec![qkv])?;
            image_adaln[2].add(ctx, image, to_out, &attended[0])?;
        }
        image_adaln[0].add(ctx, image, &self.image_out, &attended[0])?;
        self.image_mlp.forward(ctx, image, image_adaln[1])
    }
}

pub struct QkvProj {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    qk_norm: Option<QkNormWeights>,
}

/// One stream's queries, keys and values in this rank's heads, before the QK norm.
pub struct Projected<'a> {
    pub query: Option<Tensor>,
    pub key: Tensor,
    pub value: Tensor,
    pub qk_norm: Option<&'a QkNormWeights>,
    pub tokens: &'a Tokens,
}

impl QkvProj {
    pub fn new(scope: &Scope, attn: AttentionConfig) -> Self {
        Self::named(scope, ["to_q", "to_k", "to_v", "norm_q", "norm_k"], attn)
    }

    fn named(scope: &Scope, names: [&str; 5], attn: AttentionConfig) -> Self {
        let [to_q, to_k, to_v] = [0, 1, 2].map(|index| attn.projection(scope.at(names[index])));
        Self { to_q, to_k, to_v, qk_norm: attn.qk_norm(scope.at(names[3]), scope.at(names[4])) }
    }

    /// `x` is the modulated hidden states of `tokens`.
    pub fn forward<'a>(
        &'a self,
        ctx: ForwardContext,
        tokens: &'a Tokens,
        x: &Tensor,
        with_queries: bool,
    ) -> Result<Projected<'a>> {
        let ctx = tokens.context(ctx);
        Ok(Projected {
            query: with_queries.then(|| self.to_q.forward_shard(ctx, x)).transpose()?,
            key: self.to_k.forward_shard(ctx, x)?,
            value: self.to_v.forward_shard(ctx, x)?,
            qk_norm: self.qk_norm.as_ref(),
            tokens,
        })
    }

    pub fn modulated<'a>(
        &'a self,
        ctx: ForwardContext,
        tokens: &'a mut Tokens,
        adaln: AdaLn,
        with_queries: bool,
    ) -> Result<Projected<'a>> {
        let x = adaln.norm(ctx, tokens)?;
        self.forward(ctx, tokens, &x, with_queries)
    }
}

pub struct Mlp {
    up: Linear,
    down: Linear,
    is_gated: bool,
}

impl Mlp {
    pub fn gelu(scope: &Scope, dim: usize, inner_dim: usize) -> Self {
        Self {
            up: Linear::new(scope.at("net.0.proj"), dim, inner_dim),
            down: Linear::new(scope.at("net.2"), inner_dim, dim),
            is_gated: false,
        }
    }

    pub fn swiglu(scope: &Scope, dim: usize, inner_dim: usize) -> Self {
        Self {
            up: Linear::without_bias(scope.at("linear_in"), dim, 2 * inner_dim),
            down: Linear::without_bias(scope.at("linear_out"), inner_dim, dim),
            is_gated: true,
        }
    }

    pub fn forward(&self, ctx: ForwardContext, tokens: &mut Tokens, adaln: AdaLn) -> Result<()> {
        let x = adaln.norm(ctx, tokens)?;
        let hidden = match self.is_gated {
            true => swiglu(ctx, &self.up.forward(tokens.context(ctx), &x)?)?,
            false => self.up.activated(tokens.context(ctx), &x, Activation::GeluTanh, None)?,
        };
        drop(x);
        adaln.add(ctx, tokens, &self.down, &hidden)
    }
}

/// `silu(a) · b`, where `a` and `b` are the halves of each row.
fn swiglu(ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
    let half = x.dim(1)? / 2;
    ctx.kernels.gated(&x.narrow(1, 0, half)?, Activation::Silu, &x.narrow(1, half, half)?)
}
