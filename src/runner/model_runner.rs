//! A loaded model, and the forward passes that it can run.

use std::sync::Arc;

use rollflow_kernels::{Kernels, Pages, Tensor};
use serde::{Deserialize, Serialize};

use super::batch::*;
use super::decode::{DecoderForward, OnLogits};
use super::denoise::DenoiserForward;
use super::forward::Forward;
use super::hardware::ComputePool;
use super::llm_config::LlmConfig;
use super::store::WeightStore;
use crate::error::{Computed, Result, failed, wrong_state};
use crate::interrupt::Interrupt;
use crate::layers::ForwardContext;
use crate::memory::DeviceBudget;
use crate::models::denoisers::{PreparedPrompt, PromptInput};
use crate::parallel::{Mesh, Topology};
use crate::pipelines::Model;
use crate::weights::{LoraStack, Weights};

/// What can be put to sleep, by SGLang's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MemoryTag {
    Weights,
    KvCache,
    CudaGraph,
}

impl MemoryTag {
    pub const ALL: [Self; 3] = [Self::Weights, Self::KvCache, Self::CudaGraph];

    /// An empty list stands for all tags.
    pub fn is_among(self, tags: &[Self]) -> bool {
        tags.is_empty() || tags.contains(&self)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::KvCache => "kv_cache",
            Self::CudaGraph => "cuda_graph",
        }
    }
}

/// Nothing of the checkpoint's files is held open.
pub struct ModelRunner {
    /// The other ranks. Dropping it tells them to exit, so it comes before anything is freed.
    pub mesh: Option<Arc<Mesh>>,
    pub model: Model,
    pub weights: WeightStore,
    pub llm: LlmConfig,
    /// A language model's, unless it is asleep.
    pub(super) kv_cache: Option<Pages>,
    pub asleep: Vec<MemoryTag>,
    pub cuda_graphs: bool,
    /// Whether graphs can hold the collectives of a forward pass, if it has any.
    pub(super) ranks_allow_graphs: bool,
    pub interrupt: Arc<Interrupt>,
    pub compute: Arc<ComputePool>,
}

impl ModelRunner {
    pub fn kernels(&self) -> &Kernels {
        &self.compute.kernels
    }

    pub fn topology(&self) -> Topology {
        self.mesh.as_ref().map_or(Topology::SINGLE, |mesh| mesh.topology)
    }

    pub fn budget(&self) -> DeviceBudget<'_> {
        let pending_weight_bytes = self.weights.pending_bytes();
        DeviceBudget { pending_weight_bytes, ..DeviceBudget::new(self.kernels()) }
    }

    /// Fails with the reason why nothing can be generated, if there is one.
    pub fn check_ready(&self) -> Result<()> {
        if !self.asleep.is_empty() {
            let tags = serde_json::json!(self.asleep);
            return Err(wrong_state!("the engine is asleep, with the tags {tags}; wake it first"));
        }
        self.weights.check_complete()
    }

    /// For the text encoders and the VAE, which only rank 0 has.
    pub fn local_context<'a>(&'a self, lora: &'a LoraStack) -> ForwardContext<'a> {
        let forward = Forward { mesh: None, ..self.forward(&self.weights.base) };
        forward.context(std::slice::from_ref(lora))
    }

    fn forward<'a>(&'a self, weights: &'a Weights) -> Forward<'a> {
        // A GPU is given a whole pass long before it has run it, so there is nothing to interrupt.
        let interrupt = (!self.kernels().is_gpu()).then_some(&*self.interrupt);
        Forward {
            base: ForwardContext::new(self.kernels(), weights)
                .with_interrupt(interrupt)
                .with_stream(self.weights.stream.as_ref()),
            adapters: &self.weights.adapters,
            mesh: self.mesh.as_deref(),
            // An upload cannot be part of a graph.
            uses_graphs: self.cuda_graphs
                && self.ranks_allow_graphs
                && self.weights.stream.is_none(),
        }
    }

    fn with_denoiser<T>(
        &self,
        expert: usize,
        work: impl FnOnce(DenoiserForward) -> candle_core::Result<T>,
    ) -> Result<T> {
        let denoiser = self.model.pipeline()?.experts[expert].as_ref();
        let uploaded = self.weights.upload_expert(self.kernels(), expert).computed()?;
        let forward = self.forward(uploaded.as_deref().unwrap_or(&self.weights.base));
        work(DenoiserForward { denoiser, forward }).computed()
    }

    pub fn prepare_prompt(&self, batch: &PromptBatch) -> Result<PreparedPrompt> {
        let names = self.model.pipeline()?.conditions.iter().map(|&(name, _)| name);
        let conditions =
            names.filter_map(|name| Some((name, batch.conditions.get(name)?.clone()))).collect();
        self.with_denoiser(batch.expert, |DenoiserForward { denoiser, forward }| {
            let ctx = forward.context(std::slice::from_ref(&batch.lora));
            let input = PromptInput {
                conditions: &conditions,
                ref_images: &batch.images,
                latent_shape: &batch.latent_shape,
                compute_dtype: batch.compute_dtype,
            };
            denoiser.prepare(ctx, input)
        })
    }

    pub fn modulation(&self, batch: &ModulationBatch) -> Result<Vec<Tensor>> {
        self.with_denoiser(batch.expert, |denoiser| denoiser.modulation(batch))
    }

    pub fn denoise(&self, batch: &DenoiseBatch) -> Result<Vec<Tensor>> {
        self.with_denoiser(batch.expert, |denoiser| denoiser.denoise(batch))
    }

    pub fn teacache_input(&self, expert: usize, sample: &DenoiseSample) -> Result<Tensor> {
        self.with_denoiser(expert, |denoiser| denoiser.teacache_input(sample))
    }

    pub fn head(&self, batch: &HeadBatch) -> Result<HeadOutput> {
        self.with_denoiser(batch.expert, |denoiser| denoiser.head(batch))
    }

    fn decoder(&self) -> Result<DecoderForward<'_>> {
        let decoder = &self.model.language()?.decoder;
        let kv_cache =
            self.kv_cache.as_ref().ok_or_else(|| failed!("the engine has no KV cache"))?;
        let forward = self.forward(&self.weights.base);
        Ok(DecoderForward { decoder, kv_cache, forward, max_graph_batch: self.llm.max_graph_batch })
    }

    pub fn decode(&self, batch: &DecodeBatch, on_logits: OnLogits) -> Result<()> {
        let mut decoder = self.decoder()?;
        decoder.forward.base = decoder.forward.base.with_compute_dtype(batch.compute_dtype);
        self.kernels().keep_threads_awake();
        decoder.decode(batch, on_logits).computed()
    }

    pub fn copy_pages(&self, copies: &[PageCopy]) -> Result<()> {
        copies.iter().try_for_each(|copy| {
            self.kernels().copy_page(self.decoder()?.kv_cache, copy.from, copy.to).computed()
        })
    }
}
