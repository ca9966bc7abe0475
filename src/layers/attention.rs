//! The attention layers of text encoders, language models and VAEs.

use candle_core::Result;
use rollflow_kernels::{Attention, Rows, Span, Stream, Tensor};

use super::{ForwardContext, Linear};

/// Self-attention over one sequence.
pub struct SelfAttention {
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub o_proj: Linear,
}

impl SelfAttention {
    /// `residual + self(x)`.
    pub fn forward_add(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        residual: &Tensor,
        op: Attention,
    ) -> Result<Tensor> {
        let stream = Stream {
            query: Some(&self.q_proj.forward(ctx, x)?),
            key: &self.k_proj.forward(ctx, x)?,
            value: &self.v_proj.forward(ctx, x)?,
            spans: &[Span::from(0..x.dim(0)?)],
        };
        let attended = ctx.local_attention(&[stream], op)?;
        self.o_proj.forward_add(ctx, &attended[0], Rows::each(residual), None)
    }
}

/// Causal attention, over the paged KV cache if the context has one.
pub struct CausalAttention {
    pub layer: usize,
    pub op: Attention<'static>,
}

impl CausalAttention {
    /// Without a KV cache the rows are one sequence, and queries past the last key see every key.
    pub fn forward(&self, ctx: ForwardContext, qkv: [&Tensor; 3]) -> Result<Tensor> {
        if let Some(kv_cache) = ctx.kv_cache {
            return ctx.paged_attention(kv_cache, self.layer, qkv, self.op);
        }
        let [query, key, value] = qkv;
        let padding = key.dim(0)?..query.dim(0)?;
        let spans = &[Span::from(0..padding.start)];
        let streams = [Stream { query: Some(query), key, value, spans }];
        let mut attended = ctx.local_attention(&streams, Attention { causal: true, ..self.op })?;
        if !padding.is_empty() {
            let queries = Some(&[Span::from(padding)][..]);
            attended.extend(ctx.local_attention(&streams, Attention { queries, ..self.op })?);
        }
        ctx.kernels.concat(&attended, 0)
    }
}
