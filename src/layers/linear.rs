//! The linear layer, which also applies adapters and tensor parallelism.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::{self as kernels, Activation, GemmKind, Matrix, Rows, Tensor};

use super::ForwardContext;
use super::adapted::{AdaptedLayer, Additions};
use crate::parallel::Axis;
use crate::weights::{LoraStack, MatrixId, Scope, TensorId};

pub struct Linear {
    pub(super) weight: MatrixId,
    pub(super) bias: Option<TensorId>,
    pub(super) outputs: usize,
}

impl Linear {
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::with_shape(scope, &[outputs, inputs])
    }

    pub fn without_bias(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::shaped_without_bias(scope, &[outputs, inputs])
    }

    pub fn shaped_without_bias(scope: Scope, shape: &[usize]) -> Self {
        Self { weight: scope.matrix("weight", shape), bias: None, outputs: shape[0] }
    }

    pub fn maybe_biased(has_bias: bool, scope: Scope, inputs: usize, outputs: usize) -> Self {
        (if has_bias { Self::new } else { Self::without_bias })(scope, inputs, outputs)
    }

    /// A convolution whose stride equals its `patch_size`, applied to flattened patches.
    pub fn from_conv(scope: Scope, channels: usize, outputs: usize, patch_size: usize) -> Self {
        Self::with_shape(scope, &[outputs, channels, patch_size, patch_size])
    }

    /// A layer whose stored weight has several input axes, as a convolution's does.
    pub fn with_shape(scope: Scope, shape: &[usize]) -> Self {
        let weight = scope.matrix("weight", shape);
        Self { weight, bias: Some(scope.vector("bias", shape[0])), outputs: shape[0] }
    }

    fn run(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        activation: Option<Activation>,
        gate: Option<Rows>,
        residual: Option<Rows>,
    ) -> Result<Tensor> {
        let shard = self.run_shard(ctx, x, activation, gate, residual)?;
        let Some(group) = ctx.group(Axis::Tensor) else { return Ok(shard) };
        group.gather_columns(ctx.kernels, &shard, self.outputs)
    }

    fn run_shard(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        activation: Option<Activation>,
        gate: Option<Rows>,
        residual: Option<Rows>,
    ) -> Result<Tensor> {
        ctx.check_interrupt()?;
        let streamed = ctx.streamed(self.weight)?;
        let weight = streamed.as_ref().unwrap_or(ctx.weights.matrix(self.weight));
        // The weight and LoRA's B are already sharded by output; the other operands are cut here.
        let shard = ctx.shard_of(self.outputs);
        let run = |ctx: ForwardContext, rows: &Range<usize>| {
            let cut = |operand: Option<_>| {
                operand.map(|operand| Rows::narrow(operand, rows, &shard)).transpose()
            };
            let [gate, residual] = [cut(gate)?, cut(residual)?];
            let [gate, residual] =
                [&gate, &residual].map(|cut| cut.as_ref().map(|(table, rows)| rows.through(table)));
            let op = kernels::Linear { activation, gate, residual, ..Self::bind(ctx, weight) };
            self.adapted(ctx, &x.narrow(0, rows.start, rows.len())?, op)
        };
        let runs = match ctx.has_only_pairs(&ctx.adapters.read(), self.weight) {
            true => Vec::new(),
            false => ctx.runs(x.dim(0)?)?,
        };
        if runs.len() < 2 {
            return run(ctx, &(0..x.dim(0)?));
        }
        let alone = |(rows, stack): &(_, &LoraStack)| {
            run(ctx.with_adapters(ctx.adapters, std::slice::from_ref(stack)), rows)
        };
        ctx.kernels.concat(&runs.iter().map(alone).collect::<Result<Vec<_>>>()?, 0)
    }

    /// The layer without its bias or any adapter.
    pub(super) fn bind<'a>(ctx: ForwardContext, weight: &'a Matrix) -> kernels::Linear<'a> {
        kernels::Linear {
            gemm_kind: ctx.gemm_kind,
            samples: ctx.num_samples(),
            compute_dtype: ctx.compute_dtype,
            ..kernels::Linear::new(weight, None)
        }
    }

    fn adapted(&self, ctx: ForwardContext, x: &Tensor, op: kernels::Linear) -> Result<Tensor> {
        let adapters = &ctx.adapters.read();
        let shard = ctx.shard_of(self.outputs);
        let layer = AdaptedLayer { ctx, adapters, id: self.weight, weight: op.weight, shard };
        let Additions { bias, magnitude, addend } =
            layer.additions(x, ctx.vector_if_any(self.bias)?)?;
        let [bias, magnitude, addend] = [&bias, &magnitude, &addend].map(Option::as_ref);
        let loras = &ctx.loras(adapters, self.weight, x.dim(0)?)?;
        ctx.kernels.linear(x, kernels::Linear { loras, bias, magnitude, addend, ..op })
    }

    /// Only this rank's shard of the outputs, which needs no collective.
    pub fn forward_shard(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        self.run_shard(ctx, x, None, None, None)
    }

    pub fn forward(&self, ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        self.run(ctx, x, None, None, None)
    }

    /// The output in f32 on every device. A row's bits do not depend on the batch.
    pub fn forward_f32(&self, mut ctx: ForwardContext, x: &Tensor) -> Result<Tensor> {
        ctx.gemm_kind = GemmKind::BatchInvariantF32;
        self.forward(ctx, x)
    }

    /// Uses the weight as an embedding, for `tie_word_embeddings`.
    pub fn lookup(&self, ctx: ForwardContext, ids: &[u32]) -> Result<Tensor> {
        let weight = ctx.weights.matrix(self.weight);
        ctx.sharded_lookup(self.outputs, ids, |local_ids| {
            ctx.kernels.gather_packed(weight, local_ids)
        })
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
    pub fn forward_add(
        &self,
        ctx: ForwardContext,
        x: &Tensor,
        residual: Rows,
        gate: Option<Rows>,
    ) -> Result<Tensor> {
        self.run(ctx, x, None, gate, Some(residual))
    }
}
