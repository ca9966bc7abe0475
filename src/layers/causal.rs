use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Attention, Span, Stream};

use super::ForwardContext;

/// Attention in which a token sees itself and those before it.
pub struct CausalAttention {
    /// Its place in the pages, if the pass has any.
    pub layer: usize,
    pub op: Attention<'static>,
}

impl CausalAttention {
    /// Without pages the rows are one sequence, and queries past the last key see all of them.
    pub fn forward(
        &self,
        ctx: ForwardContext,
        [query, key, value]: [&Tensor; 3],
    ) -> Result<Tensor> {
        if let Some(paged) = ctx.paged {
            return ctx.attend_paged(paged, self.layer, [query, key, value], self.op);
        }
        let (real, rows) = (key.dim(0)?, query.dim(0)?);
        let stream = Stream { query: Some(query), key, value, spans: &[Span::from(0..real)] };
        let mut mixed = ctx.local_attention(&[stream], Attention { causal: true, ..self.op })?;
        if real < rows {
            let queries = Some(&[Span::from(real..rows)][..]);
            mixed.extend(ctx.local_attention(&[stream], Attention { queries, ..self.op })?);
        }
        ctx.kernels.concat(&mixed, 0)
    }
}
