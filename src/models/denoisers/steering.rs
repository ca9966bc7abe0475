//! Modulation: how the prompt and the timestep steer each sub-layer (Peebles and Xie, 2023).

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Activation, Rows, Span};

use super::{TimestepCondition, Tokens};
use crate::layers::{ForwardContext, Linear, Norm};
use crate::weights::Scope;

pub const EPS: f32 = 1e-6;
pub const TIME_FEATURES: usize = 256;

const NORM: Norm = Norm::unweighted(EPS);

/// Two layers, which take a timestep's features or a pooled prompt to the model's width.
pub struct Embedder {
    first: Linear,
    second: Linear,
    activation: Activation,
    keeps_f32: bool,
}

impl Embedder {
    pub fn new(scope: &Scope, inputs: usize, width: usize) -> Self {
        Self::with(scope, inputs, width, true, Activation::Silu)
    }

    pub fn with(
        scope: &Scope,
        inputs: usize,
        width: usize,
        has_bias: bool,
        activation: Activation,
    ) -> Self {
        Self {
            first: Linear::biased_if(has_bias, scope.at("linear_1"), inputs, width),
            second: Linear::biased_if(has_bias, scope.at("linear_2"), width, width),
            activation,
            keeps_f32: scope.keeps_f32(),
        }
    }

    /// A timestep's features come in f32, and are rounded here unless the layers are f32 too.
    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        let is_ready = self.keeps_f32 || x.dtype() == ctx.kernels.activation_type();
        let x = &if is_ready { x.clone() } else { ctx.kernels.activations(x)? };
        self.second.forward(ctx, &self.first.activated(ctx, x, self.activation, None)?)
    }
}

/// Gives `table` all moments' times and pooled prompts at once, and deals its rows out again.
pub fn for_moments(
    ctx: ForwardContext,
    moments: &[TimestepCondition],
    table: impl FnOnce(ForwardContext, TimestepCondition) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let each = moments[0].time.dim(0)?;
    let spans: Vec<Span> =
        (0..moments.len()).map(|at| Span::from(at * each..(at + 1) * each)).collect();
    let time = &ctx.kernels.concat(&moments.iter().map(|own| own.time).collect::<Vec<_>>(), 0)?;
    let pooled = moments.iter().map(|own| own.pooled).collect::<Option<Vec<_>>>();
    let pooled = pooled.map(|rows| ctx.kernels.concat(&rows, 0)).transpose()?;
    let table = table(ctx.with_spans(&spans), TimestepCondition { time, pooled: pooled.as_ref() })?;
    spans.iter().map(|span| table.narrow(0, span.rows.start, each)).collect()
}

/// All of a model's modulation layers. Their outputs lie side by side in one table.
pub struct Modulations {
    layers: Vec<Linear>,
    width: usize,
    has_bias: bool,
    vectors: usize,
}

/// Where one sub-layer's vectors are in that table, counted in widths.
#[derive(Clone, Copy)]
pub struct Steering {
    shift: usize,
    scale: usize,
}

impl Modulations {
    pub fn new(width: usize, has_bias: bool) -> Self {
        Self { layers: Vec::new(), width, has_bias, vectors: 0 }
    }

    /// A layer that gives a shift, a scale and a gate to each of `count` sub-layers.
    pub fn gated(&mut self, scope: Scope, count: usize) -> Vec<Steering> {
        let first = self.push(scope, 3 * count);
        (first..).step_by(3).take(count).map(Steering::starting_at).collect()
    }

    /// A layer that gives a scale, then a shift, to a last norm.
    pub fn closing(&mut self, scope: Scope) -> Steering {
        let scale = self.push(scope, 2);
        Steering { shift: scale + 1, scale }
    }

    fn push(&mut self, scope: Scope, vectors: usize) -> usize {
        self.layers.push(Linear::biased_if(self.has_bias, scope, self.width, vectors * self.width));
        self.vectors += vectors;
        self.vectors - vectors
    }

    /// Returns a row of the table for each row of the embedded time, plus any pooled prompt.
    pub fn forward(
        &self,
        ctx: ForwardContext,
        time: &Tensor,
        pooled: Option<&Tensor>,
    ) -> Result<Tensor> {
        let sum = pooled.map_or(Ok(time.clone()), |pooled| ctx.kernels.add(time, pooled))?;
        let conditioning = ctx.kernels.activate(&sum, Activation::Silu)?;
        let parts = self.layers.iter().map(|layer| layer.forward(ctx, &conditioning));
        ctx.kernels.concat(&parts.collect::<Result<Vec<_>>>()?, 1)
    }
}

impl Steering {
    /// A shift, then a scale, then perhaps a gate.
    pub fn starting_at(shift: usize) -> Self {
        Self { shift, scale: shift + 1 }
    }

    pub fn norm(self, ctx: ForwardContext, tokens: &Tokens) -> Result<Tensor> {
        let (shift, scale) = (tokens.steering(self.shift)?, tokens.steering(self.scale)?);
        NORM.modulated(ctx, &tokens.hidden, tokens.by_context(&shift), tokens.by_context(&scale))
    }

    /// `tokens += gate · output(x)`, for a sub-layer that has a gate.
    pub fn add(
        self,
        ctx: ForwardContext,
        tokens: &mut Tokens,
        output: &Linear,
        x: &Tensor,
    ) -> Result<()> {
        let gate = tokens.steering(self.scale + 1)?;
        let residual = Rows::each(&tokens.hidden);
        tokens.hidden =
            output.added_to(tokens.ctx(ctx), x, residual, Some(tokens.by_context(&gate)))?;
        Ok(())
    }
}
