use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::Tensor;

use super::ForwardContext;
use crate::weights::{Scope, TensorId};

/// A table of rows.
pub struct Embedding {
    table: TensorId,
    height: usize,
}

impl Embedding {
    pub fn new(scope: Scope, rows: usize, width: usize) -> Self {
        Self::named(scope, "weight", &[rows, width])
    }

    /// A table whose rows lie along all axes but the last.
    pub fn named(scope: Scope, name: &str, shape: &[usize]) -> Self {
        Self {
            table: scope.embedding(name, shape),
            height: shape[..shape.len() - 1].iter().product(),
        }
    }

    pub fn lookup(
        &self,
        ctx: ForwardContext,
        rows: impl IntoIterator<Item = u32>,
    ) -> Result<Tensor> {
        let table = ctx.weights.tensor(self.table);
        let rows: Vec<u32> = rows.into_iter().collect();
        let table = table.flatten_to(table.rank() - 2)?;
        ctx.look_up(self.height, &rows, |own| ctx.kernels.gather(&table, own))
    }

    /// The rows in a window, where the table is a square grid with this `side`.
    pub fn window(
        &self,
        ctx: ForwardContext,
        side: usize,
        down: Range<usize>,
        across: Range<usize>,
    ) -> Result<Tensor> {
        let grid = ctx.weights.tensor(self.table).reshape((side, side, ()))?;
        let window =
            grid.narrow(0, down.start, down.len())?.narrow(1, across.start, across.len())?;
        ctx.kernels.activations(&window)?.flatten_to(1)
    }
}

/// A few values that are used whole.
pub struct Vector(TensorId);

impl Vector {
    pub fn new(scope: &Scope, name: &str, shape: &[usize]) -> Self {
        Self(scope.flattened(name, shape))
    }

    /// A view that has it in each of its rows.
    pub fn repeated(&self, ctx: ForwardContext, rows: usize) -> Result<Tensor> {
        let vector = ctx.vector(self.0)?;
        vector.broadcast_as((rows, vector.elem_count()))
    }

    pub fn on_host(&self, ctx: ForwardContext) -> Result<Vec<f32>> {
        ctx.kernels.download(&ctx.vector(self.0)?)?.wait()?.to_vec1()
    }
}

/// The cosines, then the sines, of `scale · value` at frequencies falling from 1 towards 1/10000.
///
/// Frequencies and angles are rounded to f32 where diffusers rounds them: at a timestep of 1000
/// that rounding moves the result more than everything else does.
pub fn sinusoids(value: f32, scale: f32, width: usize) -> Result<Tensor> {
    const LOG_PERIOD: f32 = 4.0 * std::f32::consts::LN_10;
    let half = width / 2;
    let frequency = |i: usize| libm::exp(f64::from(-LOG_PERIOD * i as f32 / half as f32)) as f32;
    let angles = (0..half).map(|i| scale * (value * frequency(i)));
    let features = angles.clone().map(libm::cosf).chain(angles.map(libm::sinf));
    Tensor::vector(features)?.reshape((1, width))
}
