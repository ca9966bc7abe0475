//! What an engine has once its model is loaded.

use std::sync::{Arc, Mutex};

use rollflow_kernels::ComputeDtype;

use super::diffusion::EncoderCache;
use super::policy::{Policies, Policy};
use crate::cache::PagePool;
use crate::error::Result;
use crate::executor::Executor;
use crate::request::Lora;
use crate::runner::{MemoryTag, ModelRunner};
use crate::sync::lock;
use crate::weights::AdapterMetadata;

pub struct EngineState {
    /// Each running diffusion request holds a clone.
    pub executor: Arc<Executor>,
    pub policies: Policies,
    pub encoder_cache: Arc<EncoderCache>,
    /// Which pages of a language model's KV cache are in use. The pages are the runner's.
    pub page_pool: Mutex<PagePool>,
}

/// The state that the last change left, as other threads may read it.
#[derive(Clone)]
pub struct EngineStatus {
    /// Of the last commit.
    pub version: String,
    pub asleep: Vec<MemoryTag>,
    /// Why nothing can be generated, if that is so.
    pub why_not_ready: Option<String>,
    pub adapters: Vec<Arc<AdapterMetadata>>,
    pub active: Vec<Lora>,
    /// Each of `adapters`, as a request gets it by naming it as its model.
    pub selectable: Vec<Lora>,
}

impl EngineState {
    pub fn runner(&self) -> &ModelRunner {
        &self.executor.runner
    }

    /// What a request that asks for these adapters, or for none in particular, would run with now.
    pub fn policy(&self, lora: Option<&[Lora]>) -> Result<Policy> {
        self.policies.select(&self.runner().weights.adapters, lora)
    }

    /// The same for a request that starts. On a CPU, a replay has its rollout's compute dtype.
    pub fn policy_at_start(
        &self,
        lora: Option<&[Lora]>,
        replayed: Option<ComputeDtype>,
    ) -> Result<Policy> {
        let mut policy = self.policy(lora)?;
        if let Some(dtype) = replayed.filter(|_| !self.runner().kernels().is_gpu()) {
            policy.provenance.engine.set_compute_dtype(dtype);
        }
        Ok(policy)
    }

    pub fn status(&self) -> EngineStatus {
        let runner = self.runner();
        let adapters = runner.weights.adapters.read();
        EngineStatus {
            version: self.policies.latest_version().to_owned(),
            asleep: runner.asleep.clone(),
            why_not_ready: runner.check_ready().err().map(|error| error.to_string()),
            adapters: adapters.iter().map(|adapter| adapter.metadata.clone()).collect(),
            active: self.policies.active.clone(),
            selectable: adapters
                .iter()
                .map(|adapter| self.policies.at_last_scale(&adapter.metadata.name))
                .collect(),
        }
    }

    /// Drops the encoders' outputs and the cached prefixes.
    pub fn clear_caches(&self) {
        self.encoder_cache.clear();
        lock(&self.page_pool).reset_prefix_cache();
    }
}
