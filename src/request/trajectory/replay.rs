//! The result of scoring a trajectory again.

use std::path::Path;

use serde::Serialize;

use super::file::Trajectory;
use crate::error::Result;
use crate::request::array::{Array, Arrays, ElementType};
use crate::request::fields::{Lora, Output, SdeSteps};
use crate::request::header::{FORMAT, Provenance};
use crate::request::message::Message;
use crate::request::output::RequestOutput;

#[derive(Default)]
pub struct ReplayOptions {
    /// Any of means and velocities.
    pub outputs: Vec<Output>,
    /// By default, the trajectory's adapters as they are now.
    pub lora: Option<Vec<Lora>>,
}

/// A trajectory's log-probabilities under the engine's current weights.
#[derive(Clone, Debug)]
pub struct Replay {
    pub(crate) summary: Summary,
    pub(crate) tensors: Arrays,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Summary {
    format: u32,
    drift: Drift,
    pub sde_steps: SdeSteps,
    #[serde(flatten)]
    provenance: Provenance,
    rollout_model: String,
    rollout_weight_version: String,
    denoiser_evaluations: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// Absolute differences between a replay's log-probabilities and the rollout's.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Drift {
    pub mean: f64,
    pub max: f64,
    /// The mean over samples, for each stochastic step or each position in a completion.
    pub per_step: Vec<f64>,
}

impl Replay {
    pub(crate) fn new(rollout: &Trajectory, output: RequestOutput) -> Result<Self> {
        let RequestOutput { mut tensors, provenance, denoiser_evaluations, .. } = output;
        let request = &rollout.header.request;
        let sde_steps = match request.per_prompt_windows() {
            Some(_) => SdeSteps::PerPrompt(request.all_sde_steps().map(<[_]>::to_vec).collect()),
            None => SdeSteps::Shared(request.sde_steps(0).to_vec()),
        };
        // A trajectory with no stochastic step can be replayed for its velocities.
        let none = || Array::zeros(ElementType::F32, &[rollout.rows(), 0]);
        tensors.entry("log_probs".to_owned()).or_insert_with(none);
        let old = rollout.tensor("log_probs").map_or(Vec::new(), Array::to_f32);
        let gap = |(old, new): (f32, f32)| (f64::from(new) - f64::from(old)).abs();
        let gaps: Vec<f64> = old.into_iter().zip(tensors["log_probs"].to_f32()).map(gap).collect();
        // A completion's padding does not count.
        let width = gaps.len() / rollout.rows();
        let lengths =
            rollout.tensor("lengths").map_or(vec![width as f32; rollout.rows()], Array::to_f32);
        let column = |step: usize| {
            let rows = lengths.iter().filter(|&&length| length > step as f32).count();
            (rows > 0).then(|| gaps.iter().skip(step).step_by(width).sum::<f64>() / rows as f64)
        };
        let drift = Drift {
            mean: gaps.iter().sum::<f64>()
                / lengths.iter().map(|&length| f64::from(length)).sum::<f64>().max(1.0),
            max: gaps.iter().copied().fold(0.0, f64::max),
            per_step: (0..width).map_while(column).collect(),
        };
        let before = &rollout.header.provenance;
        let summary = Summary {
            format: FORMAT,
            drift,
            sde_steps,
            warnings: provenance.cause_of_drift(before).into_iter().collect(),
            provenance,
            rollout_model: before.model.clone(),
            rollout_weight_version: before.weight_version.clone(),
            denoiser_evaluations,
        };
        Ok(Self { summary, tensors })
    }

    pub fn drift(&self) -> &Drift {
        &self.summary.drift
    }

    /// One for each sample and stochastic step, or token.
    pub fn log_probs(&self) -> &Array {
        &self.tensors["log_probs"]
    }

    /// The steps' means, if they were asked for.
    pub fn means(&self) -> Option<&Array> {
        self.tensors.get("means")
    }

    /// The drift and both weight versions.
    pub fn json(&self) -> String {
        serde_json::to_string(&self.summary).expect("a summary has only string keys")
    }

    /// Writes a tensor message, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Message::save(&self.summary, &self.tensors, path.as_ref())
    }
}
