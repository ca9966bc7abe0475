use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Attention, Span, Stream};

use super::Pass;

/// Attention in which a token sees itself and those before it.
pub struct CausalAttention {
    /// Its place in the pages, if the pass has any.
    pub layer: usize,
    pub op: Attention<'static>,
}

impl CausalAttention {
    /// Without pages the rows are one sequence, and queries past the last key see all of them.
    pub fn forward(&self, pass: Pass, [query, key, value]: [&Tensor; 3]) -> Result<Tensor> {
        if let Some(paged) = pass.paged {
            return pass.attend_paged(paged, self.layer, [query, key, value], self.op);
        }
        let (real, rows) = (key.dim(0)?, query.dim(0)?);
        let stream = Stream { query: Some(query), key, value, spans: &[Span::from(0..real)] };
        let mut mixed = pass.local_attention(&[stream], Attention { causal: true, ..self.op })?;
        if real < rows {
            let queries = Some(&[Span::from(real..rows)][..]);
            mixed.extend(pass.local_attention(&[stream], Attention { queries, ..self.op })?);
        }
        pass.kernels.concat(&mixed, 0)
    }
}
