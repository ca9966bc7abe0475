use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{self as kernels, Activation, Rows, Sums};

use super::ForwardContext;
use super::context::BiasedRows;
use crate::parallel::Axis;
use crate::weights::{MatrixId, Scope, TensorId};

pub struct Linear {
    weight: MatrixId,
    bias: Option<TensorId>,
    outputs: usize,
}

impl Linear {
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::shaped(scope, &[outputs, inputs])
    }

    pub fn without_bias(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self { weight: scope.matrix("weight", &[outputs, inputs]), bias: None, outputs }
    }

    pub fn biased_if(has_bias: bool, scope: Scope, inputs: usize, outputs: usize) -> Self {
        (if has_bias { Self::new } else { Self::without_bias })(scope, inputs, outputs)
    }

    /// A convolution whose stride equals its `side`, applied to flattened patches.
    pub fn over_patches(scope: Scope, channels: usize, outputs: usize, side: usize) -> Self {
        Self::shaped(scope, &[outputs, channels, side, side])
    }

    /// One whose inputs are published along several axes.
    pub fn shaped(scope: Scope, shape: &[usize]) -> Self {
        let (weight, outputs) = (scope.matrix("weight", shape), shape[0]);
        Self { weight, bias: Some(scope.vector("bias", outputs)), outputs }
    }

    fn run(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        activation: Option<Activation>,
        gate: Option<Rows>,
        residual: Option<Rows>,
    ) -> Result<Tensor> {
        ctx.check_interrupt()?;
        let adapters = ctx.adapters.read();
        let mut biases = ctx.biases(&adapters, self.weight, self.bias, x.dim(0)?)?;
        let op = kernels::Linear {
            weight: ctx.weights.matrix(self.weight),
            low_ranks: &ctx.low_ranks(&adapters, self.weight, x.dim(0)?)?,
            bias: None,
            activation,
            gate,
            residual,
            sums: ctx.sums,
        };
        let Some(group) = ctx.group(Axis::Tensor) else { return product(ctx, x, op, &biases) };

        // The weight and each pair's second half are this rank's outputs; all else is whole.
        let own = group.rank.shard(self.outputs);
        for bias in biases.iter_mut().filter_map(|run| run.bias.as_mut()) {
            *bias = bias.narrow(0, own.start, own.len())?;
        }
        let [gates, residuals] =
            [gate, residual].map(|rows| rows.map(|rows| rows.columns(&own)).transpose());
        let (gates, residuals) = (gates?, residuals?);
        let op = kernels::Linear {
            gate: gate.zip(gates.as_ref()).map(|(rows, table)| rows.through(table)),
            residual: residual.zip(residuals.as_ref()).map(|(rows, table)| rows.through(table)),
            ..op
        };
        group.all_gather(ctx.kernels, &product(ctx, x, op, &biases)?, 1)
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        self.run(ctx, x, None, None, None)
    }

    /// f32 on every device, and for each row the same among any others.
    pub fn unrounded(&self, mut ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        ctx.sums = Sums::Unrounded;
        self.forward(ctx, x)
    }

    /// Rows of its weight.
    pub fn lookup(&self, ctx: ForwardContext, rows: &[u32]) -> Result<Tensor> {
        let table = ctx.weights.matrix(self.weight);
        ctx.look_up(self.outputs, rows, |own| ctx.kernels.gather_packed(table, own))
    }

    /// `gate · activation(self(x))`.
    pub fn activated(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        activation: Activation,
        gate: Option<Rows>,
    ) -> Result<Tensor> {
        self.run(ctx, x, Some(activation), gate, None)
    }

    /// `residual + gate · self(x)`.
    pub fn added_to(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        residual: Rows,
        gate: Option<Rows>,
    ) -> Result<Tensor> {
        self.run(ctx, x, None, gate, Some(residual))
    }
}

/// A kernel takes one bias, so rows whose biases differ are cut from products of their own.
fn product(
    ctx: ForwardContext,
    x: &Tensor,
    op: kernels::Linear,
    biases: &[BiasedRows],
) -> Result<Tensor> {
    let with_bias =
        |run: &BiasedRows| ctx.kernels.linear(x, kernels::Linear { bias: run.bias.as_ref(), ..op });
    if let [all] = biases {
        return with_bias(all);
    }
    // Joined as they come, so that the whole products are not all held at once.
    let cut = |run: &BiasedRows| with_bias(run)?.narrow(0, run.rows.start, run.rows.len());
    let join = |joined: Tensor, run| ctx.kernels.concat(&[joined, cut(run)?], 0);
    biases[1..].iter().try_fold(cut(&biases[0])?, join)
}
