use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Attention, Rows, Span, Stream};

use super::{Linear, Pass};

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
        pass: Pass,
        x: &Tensor,
        residual: &Tensor,
        op: Attention,
    ) -> Result<Tensor> {
        let stream = Stream {
            query: Some(&self.query.forward(pass, x)?),
            key: &self.key.forward(pass, x)?,
            value: &self.value.forward(pass, x)?,
            spans: &[Span::from(0..x.dim(0)?)],
        };
        let mixed = pass.local_attention(&[stream], op)?;
        self.output.added_to(pass, &mixed[0], Rows::each(residual), None)
    }
}
