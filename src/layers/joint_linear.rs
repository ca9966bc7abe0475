//! Linear layers that read the same input, and so can share a launch.

use candle_core::Result;
use rollflow_kernels::{self as kernels, Activation, Rows, Tensor};

use super::{ForwardContext, Linear};
use crate::parallel::Axis;

/// Calls `run` with this rank's shard of each layer. `None` if an adapter adds more than pairs.
fn with_shards<T>(
    ctx: ForwardContext,
    layers: &[&Linear],
    rows: usize,
    run: impl FnOnce(&[kernels::Linear]) -> Result<T>,
) -> Result<Option<T>> {
    ctx.check_interrupt()?;
    let adapters = ctx.adapters.read();
    if !layers.iter().all(|layer| ctx.has_only_pairs(&adapters, layer.weight)) {
        return Ok(None);
    }
    let (mut biases, mut loras, mut streamed) = (Vec::new(), Vec::new(), Vec::new());
    for layer in layers {
        let shard = ctx.shard_of(layer.outputs);
        let bias = ctx.vector_if_any(layer.bias)?;
        biases.push(bias.map(|bias| bias.narrow(0, shard.start, shard.len())).transpose()?);
        loras.push(ctx.loras(&adapters, layer.weight, rows)?);
        streamed.push(ctx.streamed(layer.weight)?);
    }
    let ops = layers.iter().enumerate().map(|(index, layer)| {
        let weight = streamed[index].as_ref().unwrap_or(ctx.weights.matrix(layer.weight));
        kernels::Linear {
            loras: &loras[index],
            bias: biases[index].as_ref(),
            ..Linear::bind(ctx, weight)
        }
    });
    run(&ops.collect::<Vec<_>>()).map(Some)
}

impl Linear {
    /// This rank's shard of each layer's outputs.
    pub(super) fn forward_shards(
        ctx: ForwardContext,
        layers: &[&Self],
        x: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let joint = with_shards(ctx, layers, x.dim(0)?, |ops| ctx.kernels.linears(x, ops))?;
        let alone = |layer: &&Self| layer.forward_shard(ctx, x);
        joint.map_or_else(|| layers.iter().map(alone).collect(), Ok)
    }

    /// `activation(self(x)) · up(x)`.
    pub fn gated(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        activation: Activation,
        up: &Self,
    ) -> Result<Tensor> {
        let joint = with_shards(ctx, &[self, up], x.dim(0)?, |ops| {
            let gate = kernels::Linear { activation: Some(activation), ..ops[0] };
            ctx.kernels.gated_linear(x, gate, ops[1])
        })?;
        match (joint, ctx.group(Axis::Tensor)) {
            (Some(shard), Some(group)) => group.gather_columns(ctx.kernels, &shard, self.outputs),
            (Some(output), None) => Ok(output),
            (None, _) => self.activated(ctx, x, activation, Some(Rows::each(&up.forward(ctx, x)?))),
        }
    }
}
