//! The engine: a loaded model that runs requests.

mod blueprint;
mod diffusion;
mod hardware;
mod options;

use std::sync::{Mutex, PoisonError};

use rollflow_kernels::Kernels;

use crate::cache::Recent;
use crate::error::Result;
use crate::layers::Pass;
use crate::pipelines::{Defaults, Encoded, Pipeline};
use crate::progress::{Report, SILENT};
use crate::rollout::{Provenance, Replay, Request, Trajectory};
use crate::weights::Weights;
pub(crate) use blueprint::Blueprint;
pub(crate) use diffusion::replay_selection;
pub(crate) use hardware::Hardware;
pub use options::{Device, EngineOptions, KernelChoice, Offload};

/// Encoded prompts are kept up to this size: about fifty of SD3's.
const PROMPT_CACHE_BYTES: usize = 256 << 20;

/// A model with its weights in memory. Nothing of the checkpoint's files is held open.
pub struct Engine {
    pipeline: Box<dyn Pipeline>,
    weights: Weights,
    kernels: Kernels,
    pub(crate) cuda_graphs: bool,
    threads: rayon::ThreadPool,
    provenance: Provenance,
    /// By prompt and `max_sequence_length`.
    encoded: Mutex<Recent<(String, usize), Encoded>>,
}

impl Engine {
    /// Loads the components that `options` names, or all of them.
    pub fn load(options: &EngineOptions) -> Result<Self> {
        Blueprint::open(options, options.selection(true, true), SILENT)?.load()
    }

    pub fn rollout(&self, request: &Request) -> Result<Trajectory> {
        self.rollout_reporting(request, SILENT)
    }

    /// Scores a trajectory's stochastic steps under this engine's weights.
    pub fn replay(&self, trajectory: &Trajectory) -> Result<Replay> {
        self.replay_reporting(trajectory, false, SILENT)
    }

    /// [`replay`](Self::replay), also returning each step's mean.
    pub fn replay_with_means(&self, trajectory: &Trajectory) -> Result<Replay> {
        self.replay_reporting(trajectory, true, SILENT)
    }

    pub(crate) fn rollout_reporting(
        &self,
        request: &Request,
        report: Report,
    ) -> Result<Trajectory> {
        self.run(|| diffusion::rollout(self, request, report))
    }

    pub(crate) fn replay_reporting(
        &self,
        trajectory: &Trajectory,
        means: bool,
        report: Report,
    ) -> Result<Replay> {
        self.run(|| diffusion::replay(self, trajectory, means, report))
    }

    pub(crate) fn defaults(&self) -> Defaults {
        self.pipeline.defaults()
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.kernels.is_gpu()
    }

    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        // Outside the pool, whose threads take on other work while they wait.
        let _turn = self.kernels.take_turn();
        self.threads.install(work)
    }

    fn pass(&self) -> Pass<'_> {
        Pass { kernels: &self.kernels, weights: &self.weights }
    }

    fn encode(&self, prompt: &str, max_sequence_length: usize) -> Result<Encoded> {
        // The lock is never held while encoding, so a poisoned one still guards a whole cache.
        let cache = || self.encoded.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (prompt.to_owned(), max_sequence_length);
        if let Some(encoded) = cache().get(&key) {
            return Ok(encoded);
        }
        let encoded = self.pipeline.encode(self.pass(), prompt, max_sequence_length)?;
        let values: usize = encoded.conditions.values().map(|tensor| tensor.elem_count()).sum();
        cache().insert(key, encoded.clone(), prompt.len() + values * size_of::<f32>());
        Ok(encoded)
    }
}
