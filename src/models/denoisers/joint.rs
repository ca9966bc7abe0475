//! The block of SD3, FLUX and Qwen-Image (Esser et al., 2024): image and text tokens pass through
//! separate weights and meet only in attention.

use candle_core::Result;
use rollflow_kernels::{Activation, Attention, Stream, Tensor};

use super::Tokens;
use super::adaln::{AdaLn, EPS};
use crate::layers::{ForwardContext, Linear, Norm};
use crate::weights::Scope;

/// What all of a model's attention layers have in common.
#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub num_heads: usize,
    pub head_dim: usize,
    pub has_bias: bool,
    pub has_qk_norm: bool,
}

impl AttentionConfig {
    pub fn new(num_heads: usize, head_dim: usize) -> Self {
        Self { num_heads, head_dim, has_bias: true, has_qk_norm: true }
    }

    pub fn hidden_size(self) -> usize {
        self.num_heads * self.head_dim
    }

    pub fn op(self) -> Attention<'static> {
        Attention::new(self.num_heads, self.head_dim)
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
    attention: Attention<'static>,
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
            attention: attn.op(),
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        image: &mut Tokens,
        text: &mut Tokens,
    ) -> Result<()> {
        let Self { image_adaln, text_adaln, .. } = self;
        let attended = {
            let image_qkv =
                self.image_qkv.forward(ctx, image, &image_adaln[0].norm(ctx, image)?, true)?;
            let updates_text = self.text_out_and_mlp.is_some();
            let text_qkv =
                self.text_qkv.forward(ctx, text, &text_adaln[0].norm(ctx, text)?, updates_text)?;
            let op = Attention { padding: text.padding.as_ref(), ..self.attention };
            ctx.attention(&[image_qkv.stream(image), text_qkv.stream(text)], op)?
        };
        if let Some((text_out, text_mlp)) = &self.text_out_and_mlp {
            text.unshare(ctx)?;
            text_adaln[0].add(ctx, text, text_out, &attended[1])?;
            text_mlp.forward(ctx, text, text_adaln[1])?;
        }

        // Both attentions read the block's input, so the second runs before the first is added.
        if let Some((to_qkv, to_out)) = &self.attn2 {
            let qkv = to_qkv.forward(ctx, image, &image_adaln[2].norm(ctx, image)?, true)?;
            let attended = qkv.attend(ctx, image, self.attention)?;
            image_adaln[2].add(ctx, image, to_out, &attended)?;
        }
        image_adaln[0].add(ctx, image, &self.image_out, &attended[0])?;
        self.image_mlp.forward(ctx, image, image_adaln[1])
    }
}

/// The RMSNorm on each head of queries or keys, with RoPE fused in.
pub struct QkNorm {
    norm: Option<Norm>,
    num_heads: usize,
}

impl QkNorm {
    pub fn new(scope: Scope, attn: AttentionConfig) -> Self {
        let norm = attn.has_qk_norm.then(|| Norm::rms(scope, attn.head_dim, EPS));
        Self { norm, num_heads: attn.num_heads }
    }

    pub fn forward(&self, ctx: ForwardContext, x: Tensor, tokens: &Tokens) -> Result<Tensor> {
        match &self.norm {
            Some(norm) => norm.per_head(ctx, &x, self.num_heads, tokens.rope.as_ref()),
            None => Ok(x),
        }
    }
}

pub struct QkvProj {
    to_q: Linear,
    to_k: Linear,
    to_v: Linear,
    norm_q: QkNorm,
    norm_k: QkNorm,
}

pub struct Qkv {
    pub query: Option<Tensor>,
    pub key: Tensor,
    pub value: Tensor,
}

impl QkvProj {
    pub fn new(scope: &Scope, attn: AttentionConfig) -> Self {
        Self::named(scope, ["to_q", "to_k", "to_v", "norm_q", "norm_k"], attn)
    }

    fn named(scope: &Scope, names: [&str; 5], attn: AttentionConfig) -> Self {
        let [to_q, to_k, to_v] = [0, 1, 2].map(|index| attn.projection(scope.at(names[index])));
        let [norm_q, norm_k] = [3, 4].map(|index| QkNorm::new(scope.at(names[index]), attn));
        Self { to_q, to_k, to_v, norm_q, norm_k }
    }

    /// `x` is the modulated hidden states of `tokens`.
    pub fn forward(
        &self,
        ctx: ForwardContext,
        tokens: &Tokens,
        x: &Tensor,
        with_queries: bool,
    ) -> Result<Qkv> {
        let ctx = tokens.context(ctx);
        let project =
            |linear: &Linear, norm: &QkNorm| norm.forward(ctx, linear.forward(ctx, x)?, tokens);
        Ok(Qkv {
            query: with_queries.then(|| project(&self.to_q, &self.norm_q)).transpose()?,
            key: project(&self.to_k, &self.norm_k)?,
            value: self.to_v.forward(ctx, x)?,
        })
    }
}

impl Qkv {
    fn stream<'a>(&'a self, tokens: &'a Tokens) -> Stream<'a> {
        let Self { query, key, value } = self;
        Stream { query: query.as_ref(), key, value, spans: &tokens.spans }
    }

    /// Self-attention over `tokens` alone.
    pub fn attend(self, ctx: ForwardContext, tokens: &Tokens, op: Attention) -> Result<Tensor> {
        Ok(ctx.attention(&[self.stream(tokens)], op)?.swap_remove(0))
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
pub fn swiglu(ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
    let half = x.dim(1)? / 2;
    ctx.kernels.gated(&x.narrow(1, 0, half)?, Activation::Silu, &x.narrow(1, half, half)?)
}
