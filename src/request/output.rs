//! What the engine returns for a request, before it is made into a trajectory or a replay.

use std::collections::BTreeMap;

use super::array::Arrays;
use super::header::{Completion, Provenance};

/// Every step's noise, mean and guided velocity, each `[samples, steps, …]`. No trajectory has them.
pub const DEBUG_TENSORS: [&str; 3] = ["all_noises", "all_means", "all_velocities"];

#[derive(Default)]
pub struct RequestOutput {
    pub provenance: Provenance,
    pub tensors: Arrays,
    /// A language model's, one for each sample.
    pub completions: Option<Vec<Completion>>,
    pub denoiser_evaluations: u64,
    pub warnings: Vec<String>,
    /// Seconds, by stage.
    pub timings: BTreeMap<String, f64>,
    pub debug_tensors: Arrays,
    pub teacache_observations: Vec<TeaCacheObservation>,
}

/// How much one step changed the input and the residual of an expert's blocks, relative to the step
/// before. A calibration fits its curves to these.
pub struct TeaCacheObservation {
    pub expert: usize,
    pub input_change: f64,
    pub residual_change: f64,
}
