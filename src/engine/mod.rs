//! The engine: a loaded model that runs requests.

mod blueprint;
mod diffusion;
mod hardware;
mod options;
mod queue;
mod service;

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rollflow_kernels::Kernels;

use crate::cache::Recent;
use crate::error::Result;
use crate::layers::Pass;
use crate::memory::Room;
use crate::pipelines::{Defaults, Encoded, Pipeline};
use crate::progress::{Report, SILENT};
use crate::rollout::{Provenance, Replay, Request, Trajectory};
use crate::weights::Weights;
pub(crate) use blueprint::Blueprint;
pub(crate) use diffusion::{Extras, INTERNALS, Order, Outcome, Previews, replay_selection};
use diffusion::{Running, Task};
pub(crate) use hardware::Hardware;
pub use options::{Device, EngineOptions, KernelChoice, Offload};
pub(crate) use queue::Pause;
pub(crate) use service::{Capacity, Service};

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
        Ok(self
            .run_alone(Order::Rollout(Cow::Borrowed(request), Extras::default()), report)?
            .rolled()?
            .0)
    }

    pub(crate) fn replay_reporting(
        &self,
        trajectory: &Trajectory,
        means: bool,
        report: Report,
    ) -> Result<Replay> {
        self.run_alone(Order::Replay { trajectory: Cow::Borrowed(trajectory), means }, report)?
            .replayed()
    }

    fn run_alone(&self, order: Order, report: Report) -> Result<Outcome> {
        self.run(|| {
            let task = Task::new(self.pipeline.as_ref(), Room::new(&self.kernels), order)?;
            let mut running = Running::start(self, Rc::new(task), report);
            loop {
                diffusion::tick(vec![&mut running], &|batch, lanes| {
                    diffusion::evaluate(self, batch, lanes)
                });
                if let Some(result) = running.result.take() {
                    return result;
                }
            }
        })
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

    fn prompts(&self) -> MutexGuard<'_, Recent<(String, usize), Encoded>> {
        // The lock is never held while encoding, so a poisoned one still guards a whole cache.
        self.encoded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn encode(&self, prompt: &str, max_sequence_length: usize) -> Result<Encoded> {
        let key = (prompt.to_owned(), max_sequence_length);
        if let Some(encoded) = self.prompts().get(&key) {
            return Ok(encoded);
        }
        let encoded = self.pipeline.encode(self.pass(), prompt, max_sequence_length)?;
        let values: usize = encoded.conditions.values().map(|tensor| tensor.elem_count()).sum();
        self.prompts().insert(key, encoded.clone(), prompt.len() + values * size_of::<f32>());
        Ok(encoded)
    }
}
