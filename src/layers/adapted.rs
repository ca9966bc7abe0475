//! What adapters add to a linear layer beside LoRA pairs: a bias, DoRA's magnitudes, and LoKr.
//!
//! A GEMM takes one of each, so its rows must all have the same adapters.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::{GemmKind, Linear, Matrix, Tensor};

use super::ForwardContext;
use crate::weights::{Adapter, AdapterSlots, MatrixId};

/// For this rank's shard of the outputs.
pub(super) struct Additions {
    pub bias: Option<Tensor>,
    pub magnitude: Option<Tensor>,
    pub addend: Option<Tensor>,
}

pub(super) struct AdaptedLayer<'a> {
    pub ctx: ForwardContext<'a>,
    pub adapters: &'a AdapterSlots,
    pub id: MatrixId,
    pub weight: &'a Matrix,
    /// This rank's outputs, among all the layer's.
    pub shard: Range<usize>,
}

impl<'a> AdaptedLayer<'a> {
    /// Each adapter with its strength.
    fn active(&self) -> impl Iterator<Item = (&'a Adapter, f32)> {
        let adapters = self.adapters;
        self.ctx.first_stack().iter().map(move |&(slot, strength)| (&adapters[slot], strength))
    }

    /// `start` plus each adapter's vector, times its scale and its strength.
    fn sum(
        &self,
        start: Option<Tensor>,
        term: impl Fn(&'a Adapter) -> Option<(&'a Tensor, f32)>,
    ) -> Result<Option<Tensor>> {
        let kernels = self.ctx.kernels;
        let mut sum = start;
        for (adapter, strength) in self.active() {
            let Some((vector, scale)) = term(adapter) else { continue };
            let term = kernels.affine(&vector.unsqueeze(0)?, scale * strength, 0.0)?;
            let added =
                sum.map_or(Ok(term.clone()), |sum| kernels.add(&sum.unsqueeze(0)?, &term))?;
            sum = Some(added.squeeze(0)?);
        }
        Ok(sum)
    }

    pub fn additions(&self, x: &Tensor, bias: Option<Tensor>) -> Result<Additions> {
        let kernels = self.ctx.kernels;
        let magnitude =
            |by_input| self.sum(None, |adapter| Some((adapter.magnitude(self.id, by_input)?, 1.0)));
        let mut addends = Vec::new();
        if let Some(by_input) = magnitude(true)? {
            let scaled = kernels.multiply(&kernels.activations(x)?, &by_input)?;
            addends.push(kernels.activations(&self.gemm(&scaled, self.weight)?)?);
        }
        for (adapter, strength) in self.active() {
            if let Some((factors, scale, first_row)) = adapter.kronecker(self.id) {
                addends.push(self.kronecker(x, factors, scale * strength, first_row)?);
            }
        }
        let mut addends = addends.into_iter();
        let addend = addends
            .next()
            .map(|first| addends.try_fold(first, |sum, next| kernels.add(&sum, &next)));
        let local_shard = |vector: Option<Tensor>| {
            vector.map(|all| all.narrow(0, self.shard.start, self.shard.len())).transpose()
        };
        Ok(Additions {
            bias: local_shard(self.sum(bias, |adapter| adapter.bias(self.id))?)?,
            magnitude: local_shard(magnitude(false)?)?,
            addend: addend.transpose()?,
        })
    }

    fn gemm(&self, x: &Tensor, weight: &Matrix) -> Result<Tensor> {
        self.ctx
            .kernels
            .linear(x, Linear { gemm_kind: GemmKind::BatchInvariant, ..Linear::new(weight, None) })
    }

    /// With each row of `x` as a matrix X, the product with `left ⊗ right` is `left·X·rightᵀ`.
    fn kronecker(
        &self,
        x: &Tensor,
        [left, right]: [&Matrix; 2],
        scale: f32,
        first_row: usize,
    ) -> Result<Tensor> {
        let (kernels, rows) = (self.ctx.kernels, x.dim(0)?);
        let x = kernels.activations(x)?.reshape((rows * left.inputs(), right.inputs()))?;
        let half = self.gemm(&x, right)?.reshape((rows, left.inputs(), right.outputs()))?;
        let half = kernels.activations(&half.transpose(1, 2)?)?.flatten_to(1)?;
        let whole = self.gemm(&half, left)?.reshape((rows, right.outputs(), left.outputs()))?;
        let whole = kernels.affine(&whole.transpose(1, 2)?, scale, 0.0)?.flatten_from(1)?;
        // The rows of a layer whose halves are exchanged wrap around.
        let total = whole.dim(1)?;
        let start = (first_row + self.shard.start) % total;
        let head = whole.narrow(1, start, self.shard.len().min(total - start))?;
        match self.shard.len() - head.dim(1)? {
            0 => Ok(head),
            rest => kernels.concat(&[head, whole.narrow(1, 0, rest)?], 1),
        }
    }
}
