//! A series of requests of any length, on the caller's thread. Those that run at once share batches.

use std::collections::VecDeque;

use super::diffusion::{self, Hooks};
use super::offline::Engine;
use super::request::{EngineRequest, RunningRequest, run_batch};
use crate::error::Result;
use crate::interrupt::CancelFlag;
use crate::request::{Params, RequestOutput, Trajectory};
use crate::runner::{MAX_SEQUENCES, ModelLoader};

/// A CPU is at full speed well below this, even with the smallest model.
const MAX_CPU_SAMPLES: usize = 32;

/// Enough for what neighbouring requests share, which is a negative prompt and input images. The
/// other entries are never used again, and would only make memory grow with the series.
const ENCODER_CACHE_ENTRIES: usize = 16;

/// While a long completion runs, up to this many batches of later requests may finish and wait for it.
const MAX_BATCHES_AHEAD: usize = 16;

/// How many samples like this request's fill a forward pass. Refuses a request that cannot fit.
pub fn samples_per_batch(loader: &ModelLoader, params: &Params) -> Result<usize> {
    let plan = EngineRequest::new(params, Hooks::default()).plan(&loader.model, loader.budget())?;
    let branches = params.fields().cfg_branches().len();
    let samples = match (params, loader.hardware.kernels.is_gpu()) {
        (Params::Diffusion(_), true) => plan.pass_size / branches,
        (Params::Diffusion(_), false) => (plan.batch_size / branches).min(MAX_CPU_SAMPLES),
        (Params::Sampling(_), true) => MAX_SEQUENCES,
        (Params::Sampling(_), false) => MAX_CPU_SAMPLES,
    };
    Ok(samples.max(1))
}

struct Entry<T> {
    tag: T,
    params: Params,
    state: State,
}

enum State {
    Running(Box<RunningRequest>),
    Finished(Box<Result<RequestOutput>>),
}

impl<T> Entry<T> {
    fn running(&mut self) -> Option<&mut RunningRequest> {
        if let State::Running(running) = &mut self.state { Some(running) } else { None }
    }
}

fn num_samples(params: &Params) -> usize {
    params.fields().sample_seeds().len()
}

impl Engine {
    /// Keeps up to `max_samples` running, and delivers each result with its request's tag, in the
    /// requests' order. It stops at the first error from `requests` or `deliver`.
    pub(crate) fn run_queue<T>(
        &self,
        max_samples: usize,
        requests: impl Iterator<Item = Result<(T, Params)>> + Send,
        mut deliver: impl FnMut(T, Result<Trajectory>) -> Result<()> + Send,
    ) -> Result<()> {
        let runner = self.state.runner();
        runner.check_ready()?;
        self.state.encoder_cache.limit_entries(ENCODER_CACHE_ENTRIES);
        runner.compute.run(move || {
            let mut requests = requests.peekable();
            let mut queue: VecDeque<Entry<T>> = VecDeque::new();
            let mut running_samples = 0;
            loop {
                while queue.len() < max_samples.saturating_mul(MAX_BATCHES_AHEAD) {
                    let fits = |params| running_samples + num_samples(params) <= max_samples;
                    if matches!(requests.peek(), Some(Ok((_, params))) if running_samples > 0 && !fits(params)) {
                        break;
                    }
                    let Some((tag, params)) = requests.next().transpose()? else { break };
                    let request = EngineRequest::new(&params, Hooks::default());
                    let plan = request.plan(&runner.model, runner.budget())?;
                    let running = request.start(plan, &self.state, &CancelFlag::default());
                    running_samples += num_samples(&params);
                    queue.push_back(Entry { tag, params, state: State::Running(running.into()) });
                }
                if queue.is_empty() {
                    return Ok(());
                }
                let running = queue.iter_mut().filter_map(Entry::running);
                run_batch(&self.state, running, &diffusion::forward);
                for entry in &mut queue {
                    if let Some(result) = entry.running().and_then(|running| running.result().take()) {
                        running_samples -= num_samples(&entry.params);
                        entry.state = State::Finished(result.into());
                    }
                }
                while let Some(Entry { tag, params, state: State::Finished(result) }) =
                    queue.pop_front_if(|entry| entry.running().is_none())
                {
                    deliver(tag, result.and_then(|output| params.into_trajectory(output)))?;
                }
            }
        })
    }
}
