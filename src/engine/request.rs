//! A request inside the engine, for either kind of model: as it waits, and as it runs.

use std::sync::Arc;

use super::diffusion::{self, Forward, Hooks, MemoryPlan, RunningDiffusion};
use super::llm::{self, RunningText, TextRequest};
use super::state::EngineState;
use crate::error::Result;
use crate::interrupt::CancelFlag;
use crate::memory::DeviceBudget;
use crate::pipelines::Model;
use crate::request::{DiffusionParams, Lora, Params, RequestFields, RequestOutput};
use crate::sync::lock;

/// A checked request. It can be started any number of times, always with the same result.
pub enum EngineRequest {
    Diffusion(Arc<DiffusionParams>, Arc<Hooks>),
    /// Prompts that one caller sent together share one place in the queue.
    Text(Vec<TextRequest>),
}

impl EngineRequest {
    /// A rollout or a replay. Only a diffusion model calls `hooks`.
    pub fn new(params: &Params, hooks: Hooks) -> Self {
        match params {
            Params::Diffusion(params) => Self::Diffusion(params.clone(), hooks.into()),
            Params::Sampling(params) => Self::Text(vec![TextRequest::rollout(params.clone())]),
        }
    }

    pub(super) fn fields(&self) -> Vec<&RequestFields> {
        match self {
            Self::Diffusion(params, _) => vec![&params.fields],
            Self::Text(prompts) => prompts.iter().map(|prompt| &prompt.params.fields).collect(),
        }
    }

    /// The adapters that its prompts ask for. `None` stands for the active ones.
    pub(super) fn loras(&self) -> Vec<Option<&[Lora]>> {
        let mut loras: Vec<_> = self.fields().iter().map(|fields| fields.lora.as_deref()).collect();
        loras.dedup();
        loras
    }

    /// What it holds while it waits. The caller of a replay has a second copy of the fields.
    pub(super) fn input_bytes(&self) -> f64 {
        let fields: f64 = self.fields().into_iter().map(RequestFields::heap_bytes).sum();
        match self {
            Self::Diffusion(params, _) => {
                let tensors = params.tensors.values().map(|array| array.bytes().len() as f64);
                2.0 * fields + tensors.sum::<f64>()
            }
            Self::Text(_) if self.resumes() => fields,
            Self::Text(_) => 2.0 * fields,
        }
    }

    /// Works out the memory that it will run in, or refuses it if it can never fit.
    pub fn plan(&self, model: &Model, budget: DeviceBudget) -> Result<MemoryPlan> {
        match self {
            Self::Diffusion(params, _) => MemoryPlan::new(params, model.pipeline()?, budget),
            Self::Text(prompts) => {
                let bytes = llm::running_bytes(prompts, budget.limits)?;
                Ok(MemoryPlan { bytes, ..MemoryPlan::default() })
            }
        }
    }

    /// Its tokens, if it is a request for text that is over in a few batches.
    pub(super) fn short_size(&self) -> Option<usize> {
        if let Self::Text(prompts) = self { llm::short_size(prompts) } else { None }
    }

    /// Whether it keeps its tokens when it is preempted. Any other request starts again.
    pub(super) fn resumes(&self) -> bool {
        matches!(self, Self::Text(prompts) if prompts.iter().any(|prompt| prompt.is_streamed))
    }

    /// The policy is chosen now, since the active adapters may be others by the first step.
    pub(super) fn start(
        &self,
        plan: MemoryPlan,
        state: &EngineState,
        cancelled: &CancelFlag,
    ) -> RunningRequest {
        match self {
            Self::Diffusion(params, hooks) => {
                let job = diffusion::Job {
                    params: params.clone(),
                    hooks: hooks.clone(),
                    plan,
                    executor: state.executor.clone(),
                    encoder_cache: state.encoder_cache.clone(),
                };
                let policy =
                    state.policy_at_start(params.fields.lora.as_deref(), params.replayed_dtype);
                RunningRequest::Diffusion(RunningDiffusion::start(job, policy, cancelled.clone()))
            }
            Self::Text(prompts) => {
                let policy = |TextRequest { params, .. }: &TextRequest| {
                    state.policy_at_start(params.fields.lora.as_deref(), params.replayed_dtype)
                };
                RunningRequest::Text(RunningText::start(prompts, policy, cancelled))
            }
        }
    }
}

/// Dropping it frees all that it holds.
pub enum RunningRequest {
    Diffusion(RunningDiffusion),
    Text(RunningText),
}

impl RunningRequest {
    /// Set once it has finished or failed.
    pub fn result(&mut self) -> &mut Option<Result<RequestOutput>> {
        match self {
            Self::Diffusion(running) => &mut running.result,
            Self::Text(running) => &mut running.result,
        }
    }

    /// Whether it was interrupted where it cannot go on, and has to start again.
    pub fn must_restart(&self) -> bool {
        matches!(self, Self::Diffusion(running) if running.must_restart)
    }
}

/// Draws one batch from the running requests, runs it, and returns its size.
pub fn run_batch<'a>(
    state: &EngineState,
    requests: impl Iterator<Item = &'a mut RunningRequest>,
    forward: Forward,
) -> usize {
    let mut images = Vec::new();
    let mut texts = Vec::new();
    for request in requests {
        match request {
            RunningRequest::Diffusion(running) => images.push(running),
            RunningRequest::Text(running) => texts.push(running),
        }
    }
    if texts.is_empty() {
        diffusion::run_batch(&state.executor, images, forward)
    } else {
        llm::run_batch(&state.executor, &mut lock(&state.page_pool), texts)
    }
}
