//! A decoder's attention, from its projections of queries, keys and values to its heads' outputs.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::{Attention, Paged, QkRope, Span, Stream, Tensor};

use super::parallel_attention::shard_heads;
use super::{ForwardContext, Linear};
use crate::parallel::Axis;
use crate::weights::TensorId;

/// Causal attention with RoPE, over the paged KV cache if the context has one.
pub struct CausalAttention {
    pub layer: usize,
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    /// The weights of the queries' and the keys' RMS norms.
    pub qk_norm: Option<[TensorId; 2]>,
    pub eps: f32,
    pub op: Attention<'static>,
}

impl CausalAttention {
    /// Without a KV cache the rows are one sequence. Those outside `unpadded` are padding, which no
    /// row attends to. Padding on the left so has no keys, and gives zeros as PyTorch's attention does.
    pub fn forward(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        cos_sin: &Tensor,
        unpadded: Range<usize>,
    ) -> Result<Tensor> {
        let weights = |index: usize| ctx.vector_if_any(self.qk_norm.map(|ids| ids[index]));
        let (query_norm, key_norm) = (weights(0)?, weights(1)?);
        let norm_weights = query_norm.as_ref().zip(key_norm.as_ref()).map(Into::into);
        let rope = QkRope { cos_sin, norm_weights, eps: self.eps };
        if let Some(kv_cache) = ctx.kv_cache {
            return self.paged(ctx, kv_cache, x, rope);
        }
        let keys = &x.narrow(0, 0, unpadded.end)?;
        let (query, key) = (self.q_proj.forward(ctx, x)?, self.k_proj.forward(ctx, keys)?);
        let [query, key] = &ctx.kernels.qk_rope([query, key], rope)?;
        let value = &self.v_proj.forward(ctx, keys)?;
        let padding = unpadded.end..query.dim(0)?;
        let spans = &[Span::from(unpadded.clone())];
        let streams = [Stream { query: Some(query), key, value, spans }];
        let mut attended = ctx.local_attention(&streams, Attention { causal: true, ..self.op })?;
        if unpadded.start > 0 {
            attended.insert(0, ctx.kernels.zeros(&[unpadded.start, query.dim(1)?])?);
        }
        if !padding.is_empty() {
            let queries = Some(&[Span::from(padding)][..]);
            attended.extend(ctx.local_attention(&streams, Attention { queries, ..self.op })?);
        }
        ctx.kernels.concat(&attended, 0)
    }

    /// The KV cache holds only this rank's heads.
    fn paged(
        &self,
        ctx: ForwardContext,
        kv_cache: Paged,
        x: &Tensor,
        rope: QkRope,
    ) -> Result<Tensor> {
        let layers = [&self.q_proj, &self.k_proj, &self.v_proj];
        let mut qkv = Linear::forward_shards(ctx, &layers, x)?;
        let group = ctx.group(Axis::Tensor);
        let Attention { heads, kv_heads, .. } = self.op;
        for ((shard, layer), heads) in qkv.iter_mut().zip(layers).zip([heads, kv_heads, kv_heads]) {
            // A rank's shard of the outputs is its heads, unless ranks share a head.
            if let Some(group) = group.filter(|group| !heads.is_multiple_of(group.rank.size)) {
                let whole = group.gather_columns(ctx.kernels, shard, layer.outputs)?;
                *shard = shard_heads(&whole, heads, group.rank)?;
            }
        }
        let (layer, qkv) = (self.layer - ctx.first_layer, [&qkv[0], &qkv[1], &qkv[2]]);
        let attended = ctx.kernels.paged_attention(kv_cache, layer, qkv, Some(rope))?;
        match group {
            Some(group) => ctx.gather_heads(group, &attended),
            None => Ok(attended),
        }
    }
}
