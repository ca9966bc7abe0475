//! The block of SD3, FLUX and Qwen-Image (Esser et al., 2024): image and text tokens pass through
//! separate weights and meet only in attention.

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Activation, Attention, Stream};

use super::Tokens;
use super::steering::{EPS, Steering};
use crate::layers::{ForwardContext, Linear, Norm};
use crate::weights::Scope;

/// What a model's attentions have in common.
#[derive(Clone, Copy)]
pub struct Shape {
    pub heads: usize,
    pub head_width: usize,
    pub has_bias: bool,
    pub has_qk_norm: bool,
}

impl Shape {
    pub fn hidden_size(self) -> usize {
        self.heads * self.head_width
    }

    pub fn attention(self) -> Attention<'static> {
        Attention::new(self.heads, self.head_width)
    }

    pub fn square(self, scope: Scope) -> Linear {
        Linear::biased_if(self.has_bias, scope, self.hidden_size(), self.hidden_size())
    }
}

pub struct Block {
    /// By sub-layer: attention, MLP, second attention.
    pub image_steering: Vec<Steering>,
    text_steering: Vec<Steering>,
    image_qkv: Qkv,
    text_qkv: Qkv,
    image_out: Linear,
    image_mlp: Mlp,
    /// SD3.5-medium's attention among image tokens alone.
    pub second_attention: Option<(Qkv, Linear)>,
    /// Absent where nothing reads the text that comes out.
    pub text_out_and_mlp: Option<(Linear, Mlp)>,
    attention: Attention<'static>,
}

impl Block {
    /// Each of the last two arguments is a stream's steering and MLP.
    pub fn new(
        scope: &Scope,
        shape: Shape,
        image: (Vec<Steering>, Mlp),
        text: (Vec<Steering>, Option<Mlp>),
    ) -> Self {
        const TEXT: [&str; 5] =
            ["add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k"];
        let scope = scope.at("attn");
        Self {
            image_steering: image.0,
            text_steering: text.0,
            image_qkv: Qkv::new(&scope, shape),
            text_qkv: Qkv::named(&scope, TEXT, shape),
            image_out: shape.square(scope.at("to_out.0")),
            image_mlp: image.1,
            second_attention: None,
            text_out_and_mlp: text.1.map(|mlp| (shape.square(scope.at("to_add_out")), mlp)),
            attention: shape.attention(),
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        image: &mut Tokens,
        text: &mut Tokens,
    ) -> Result<()> {
        let Self { image_steering, text_steering, .. } = self;
        let mixed = {
            let image_heads =
                self.image_qkv.forward(ctx, image, &image_steering[0].norm(ctx, image)?, true)?;
            let is_read = self.text_out_and_mlp.is_some();
            let text_heads =
                self.text_qkv.forward(ctx, text, &text_steering[0].norm(ctx, text)?, is_read)?;
            let op = Attention { padding: text.padding.as_ref(), ..self.attention };
            ctx.attention(&[image_heads.stream(image), text_heads.stream(text)], op)?
        };
        if let Some((text_out, text_mlp)) = &self.text_out_and_mlp {
            text.unshare(ctx)?;
            text_steering[0].add(ctx, text, text_out, &mixed[1])?;
            text_mlp.forward(ctx, text, text_steering[1])?;
        }

        // Both attentions read the block's input, so the second runs before the first is added.
        if let Some((qkv, out)) = &self.second_attention {
            let heads = qkv.forward(ctx, image, &image_steering[2].norm(ctx, image)?, true)?;
            let mixed = heads.attend(ctx, image, self.attention)?;
            image_steering[2].add(ctx, image, out, &mixed)?;
        }
        image_steering[0].add(ctx, image, &self.image_out, &mixed[0])?;
        self.image_mlp.forward(ctx, image, image_steering[1])
    }
}

/// Normalises each head of queries or keys, and turns it by its token's position.
pub struct HeadNorm {
    norm: Option<Norm>,
    heads: usize,
}

impl HeadNorm {
    pub fn new(scope: Scope, shape: Shape) -> Self {
        Self {
            norm: shape.has_qk_norm.then(|| Norm::rms(scope, shape.head_width, EPS)),
            heads: shape.heads,
        }
    }

    pub fn forward(&self, ctx: ForwardContext, x: Tensor, tokens: &Tokens) -> Result<Tensor> {
        match &self.norm {
            Some(norm) => norm.in_parts(ctx, &x, self.heads, tokens.turns.as_ref()),
            None => Ok(x),
        }
    }
}

pub struct Qkv {
    query: Linear,
    key: Linear,
    value: Linear,
    query_norm: HeadNorm,
    key_norm: HeadNorm,
}

pub struct Heads {
    pub query: Option<Tensor>,
    pub key: Tensor,
    pub value: Tensor,
}

impl Qkv {
    pub fn new(scope: &Scope, shape: Shape) -> Self {
        Self::named(scope, ["to_q", "to_k", "to_v", "norm_q", "norm_k"], shape)
    }

    fn named(
        scope: &Scope,
        [query, key, value, query_norm, key_norm]: [&str; 5],
        shape: Shape,
    ) -> Self {
        let [query, key, value] = [query, key, value].map(|name| shape.square(scope.at(name)));
        let [query_norm, key_norm] =
            [query_norm, key_norm].map(|name| HeadNorm::new(scope.at(name), shape));
        Self { query, key, value, query_norm, key_norm }
    }

    /// `x` is the tokens after their norm.
    pub fn forward(
        &self,
        ctx: ForwardContext,
        tokens: &Tokens,
        x: &Tensor,
        with_queries: bool,
    ) -> Result<Heads> {
        let ctx = tokens.ctx(ctx);
        let project =
            |linear: &Linear, norm: &HeadNorm| norm.forward(ctx, linear.forward(ctx, x)?, tokens);
        Ok(Heads {
            query: with_queries.then(|| project(&self.query, &self.query_norm)).transpose()?,
            key: project(&self.key, &self.key_norm)?,
            value: self.value.forward(ctx, x)?,
        })
    }
}

impl Heads {
    fn stream<'a>(&'a self, tokens: &'a Tokens) -> Stream<'a> {
        Stream {
            query: self.query.as_ref(),
            key: &self.key,
            value: &self.value,
            spans: &tokens.spans,
        }
    }

    /// Attention among these tokens alone.
    pub fn attend(
        self,
        ctx: ForwardContext,
        tokens: &Tokens,
        attention: Attention,
    ) -> Result<Tensor> {
        Ok(ctx.attention(&[self.stream(tokens)], attention)?.swap_remove(0))
    }
}

pub struct Mlp {
    up: Linear,
    down: Linear,
    is_gated: bool,
}

impl Mlp {
    pub fn gelu(scope: &Scope, width: usize, hidden: usize) -> Self {
        Self {
            up: Linear::new(scope.at("net.0.proj"), width, hidden),
            down: Linear::new(scope.at("net.2"), hidden, width),
            is_gated: false,
        }
    }

    pub fn swiglu(scope: &Scope, width: usize, hidden: usize) -> Self {
        Self {
            up: Linear::without_bias(scope.at("linear_in"), width, 2 * hidden),
            down: Linear::without_bias(scope.at("linear_out"), hidden, width),
            is_gated: true,
        }
    }

    pub fn forward(
        &self,
        ctx: ForwardContext,
        tokens: &mut Tokens,
        steering: Steering,
    ) -> Result<()> {
        let (own_pass, x) = (tokens.ctx(ctx), steering.norm(ctx, tokens)?);
        let hidden = match self.is_gated {
            true => swiglu(ctx, &self.up.forward(own_pass, &x)?)?,
            false => self.up.activated(own_pass, &x, Activation::GeluTanh, None)?,
        };
        drop(x);
        steering.add(ctx, tokens, &self.down, &hidden)
    }
}

/// The first half of each row, activated, times the second.
pub fn swiglu(ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
    let half = x.dim(1)? / 2;
    ctx.kernels.gated(&x.narrow(1, 0, half)?, Activation::Silu, &x.narrow(1, half, half)?)
}
