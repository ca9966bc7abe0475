//! TeaCache (Liu et al., 2024): while the first block's modulated input has hardly changed, the
//! blocks are skipped and their last residual is reused.

use candle_core::Result;
use rollflow_kernels::{Kernels, Tensor};

use super::Curve;

/// The state of one guidance branch of one sample.
#[derive(Clone, Default)]
pub struct TeaCache {
    previous_input: Option<Tensor>,
    /// The blocks' output minus their input, when they last ran.
    pub residual: Option<Tensor>,
    /// The sum of the residual's predicted relative changes since then.
    accumulated: f64,
}

impl TeaCache {
    /// Takes a step's modulated input, and returns its relative change since the previous step.
    pub fn observe(
        &mut self,
        kernels: &Kernels,
        input: Tensor,
        curve: &Curve,
    ) -> Result<Option<f64>> {
        let before = self.previous_input.replace(input.clone());
        let change = before.map(|before| kernels.relative_change(&input, &before)).transpose()?;
        self.accumulated += change.map_or(f64::INFINITY, |change| curve.at(change));
        Ok(change)
    }

    /// The residual, if it may be used again. A published curve can dip below zero, which must not
    /// make a threshold of 0 skip.
    pub fn reusable(&self, threshold: f64) -> Option<&Tensor> {
        self.residual.as_ref().filter(|_| threshold > 0.0 && self.accumulated < threshold)
    }

    pub fn refresh(&mut self, residual: Tensor) {
        self.residual = Some(residual);
        self.accumulated = 0.0;
    }
}
