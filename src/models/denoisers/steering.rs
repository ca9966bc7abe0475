//! Modulation: how the prompt and the timestep steer each sub-layer (Peebles and Xie, 2023).

use candle_core::{Result, Tensor};
use rollflow_kernels::Rows;

use super::tokens::Tokens;
use crate::layers::{Linear, Norm, Pass};
use crate::weights::Scope;

const NORM: Norm = Norm::unweighted(1e-6);

/// All of a model's modulation layers. Their outputs lie side by side in one table.
pub struct Modulations {
    layers: Vec<Linear>,
    width: usize,
    vectors: usize,
}

/// Where one sub-layer's vectors are in that table, counted in widths.
#[derive(Clone, Copy)]
pub struct Steering {
    shift: usize,
    scale: usize,
}

impl Modulations {
    pub fn new(width: usize) -> Self {
        Self { layers: Vec::new(), width, vectors: 0 }
    }

    /// A layer that gives a shift, a scale and a gate to each of `count` sub-layers.
    pub fn gated(&mut self, scope: Scope, count: usize) -> Vec<Steering> {
        let first = self.push(scope, 3 * count);
        (first..).step_by(3).take(count).map(|shift| Steering { shift, scale: shift + 1 }).collect()
    }

    /// A layer that gives a scale, then a shift, to a last norm.
    pub fn closing(&mut self, scope: Scope) -> Steering {
        let scale = self.push(scope, 2);
        Steering { shift: scale + 1, scale }
    }

    fn push(&mut self, scope: Scope, vectors: usize) -> usize {
        self.layers.push(Linear::new(scope, self.width, vectors * self.width));
        self.vectors += vectors;
        self.vectors - vectors
    }

    /// Returns a row of the table for each row of `conditioning`.
    pub fn forward(&self, pass: Pass, conditioning: &Tensor) -> Result<Tensor> {
        let parts = self.layers.iter().map(|layer| layer.forward(pass, conditioning));
        pass.kernels.concat(&parts.collect::<Result<Vec<_>>>()?, 1)
    }
}

impl Steering {
    pub fn norm(self, pass: Pass, tokens: &Tokens) -> Result<Tensor> {
        let (shift, scale) = (tokens.steering(self.shift)?, tokens.steering(self.scale)?);
        NORM.modulated(pass, &tokens.values, tokens.by_context(&shift), tokens.by_context(&scale))
    }

    /// `tokens += gate · output(x)`, for a sub-layer that has a gate.
    pub fn add(self, pass: Pass, tokens: &mut Tokens, output: &Linear, x: &Tensor) -> Result<()> {
        let gate = tokens.steering(self.scale + 1)?;
        let residual = Rows::each(&tokens.values);
        tokens.values =
            output.added_to(tokens.pass(pass), x, residual, Some(tokens.by_context(&gate)))?;
        Ok(())
    }
}
