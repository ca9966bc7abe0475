//! Embeddings: learned ones, bare parameter vectors, and the sinusoids of a timestep.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::ForwardContext;
use crate::weights::{Scope, TensorId};

pub struct Embedding {
    weight: TensorId,
    num_embeddings: usize,
}

impl Embedding {
    pub fn new(scope: Scope, num_embeddings: usize, dim: usize) -> Self {
        Self::named(scope, "weight", &[num_embeddings, dim])
    }

    /// An embedding whose rows lie along all axes of `shape` but the last.
    pub fn named(scope: Scope, name: &str, shape: &[usize]) -> Self {
        let num_embeddings = shape[..shape.len() - 1].iter().product();
        Self { weight: scope.embedding(name, shape), num_embeddings }
    }

    pub fn lookup(
        &self,
        ctx: ForwardContext,
        ids: impl IntoIterator<Item = u32>,
    ) -> Result<Tensor> {
        let ids: Vec<u32> = ids.into_iter().collect();
        ctx.sharded_lookup(self.num_embeddings, &ids, |local_ids| {
            if let Some(quantized) = ctx.weights.quantized_embedding(self.weight) {
                return ctx.kernels.gather_packed(quantized, local_ids);
            }
            let weight = ctx.weights.tensor(self.weight);
            ctx.kernels.gather(&weight.flatten_to(weight.rank() - 2)?, local_ids)
        })
    }

    /// Crops a position embedding that is a grid of `side` × `side` rows.
    pub fn crop(
        &self,
        ctx: ForwardContext,
        side: usize,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Tensor> {
        let grid = ctx.weights.tensor(self.weight).reshape((side, side, ()))?;
        let crop =
            grid.narrow(0, rows.start, rows.len())?.narrow(1, columns.start, columns.len())?;
        ctx.kernels.activations(&crop)?.flatten_to(1)
    }
}

/// A bare `nn.Parameter` or buffer, flattened.
pub struct Vector(TensorId);

impl Vector {
    pub fn new(scope: &Scope, name: &str, shape: &[usize]) -> Self {
        Self(scope.flattened(name, shape))
    }

    /// The vector broadcast to `[rows, length]`.
    pub fn broadcast(&self, ctx: ForwardContext, rows: usize) -> Result<Tensor> {
        let vector = ctx.vector(self.0)?;
        vector.broadcast_as((rows, vector.elem_count()))
    }

    pub fn to_host(&self, ctx: ForwardContext) -> Result<Vec<f32>> {
        ctx.kernels.download(&ctx.vector(self.0)?)?.wait()?.to_vec1()
    }
}

/// diffusers' `get_timestep_embedding`: the cosines, then the sines, of `scale · timestep`.
///
/// Frequencies and angles are rounded to f32 where diffusers rounds them: at a timestep of 1000
/// that rounding moves the result more than everything else does.
pub fn timestep_embedding(timestep: f32, scale: f32, dim: usize) -> Result<Tensor> {
    const LOG_PERIOD: f32 = 4.0 * std::f32::consts::LN_10;
    let half = dim / 2;
    let frequency = |i: usize| libm::exp(f64::from(-LOG_PERIOD * i as f32 / half as f32)) as f32;
    let angles = (0..half).map(|i| scale * (timestep * frequency(i)));
    let features = angles.clone().map(libm::cosf).chain(angles.map(libm::sinf));
    Tensor::vector(features)?.reshape((1, dim))
}
