use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Attention, Rows, Span, Stream};

use super::{ForwardContext, Linear};

/// Attention among the rows of one sequence.
pub struct SelfAttention {
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
}

impl SelfAttention {
    /// `residual + self(x)`.
    pub fn added_to(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        residual: &Tensor,
        op: Attention,
    ) -> Result<Tensor> {
        let stream = Stream {
            query: Some(&self.query.forward(ctx, x)?),
            key: &self.key.forward(ctx, x)?,
            value: &self.value.forward(ctx, x)?,
            spans: &[Span::from(0..x.dim(0)?)],
        };
        let mixed = ctx.local_attention(&[stream], op)?;
        self.output.added_to(ctx, &mixed[0], Rows::each(residual), None)
    }
}
