//! The size of a language model's KV cache and of its batches. None of it changes a result.

use rollflow_kernels::{Kernels, PAGE_TOKENS, Pages};

use crate::error::{Computed, Result, require};
use crate::memory::{self, DeviceBudget};
use crate::options::EngineOptions;
use crate::pipelines::LanguageModel;
use crate::weights::Precision;

/// The most sequences in a batch.
pub const MAX_SEQUENCES: usize = 256;

/// A host's memory has other uses, so by default its KV cache takes the larger of these, and no more.
const HOST_BYTES: usize = 1 << 30;
const HOST_TOKENS: usize = 8192;

#[derive(Clone, Copy, Default)]
pub struct LlmConfig {
    pub num_pages: usize,
    /// The most prompt tokens in a batch.
    pub chunked_prefill_size: usize,
    /// The most sequences that are decoded as a CUDA graph.
    pub max_graph_batch: usize,
    pub prefix_cache: bool,
}

impl LlmConfig {
    /// Also cuts the model's context length to what the options and the KV cache allow.
    pub(super) fn new(
        model: &mut LanguageModel,
        options: &EngineOptions,
        kernels: &Kernels,
        weight_bytes: f64,
    ) -> Result<Self> {
        let longest = model.context_length;
        let context_length = options.context_length.unwrap_or(longest);
        let fits = (1..=longest).contains(&context_length);
        require!(fits, "context_length must be from 1 to the model's own, {longest}");
        let chunked_prefill_size =
            options.chunked_prefill_size.unwrap_or(if kernels.is_gpu() { 4096 } else { 512 });
        let are_positive = chunked_prefill_size > 0 && options.max_total_tokens != Some(0);
        require!(are_positive, "chunked_prefill_size and max_total_tokens must be at least 1");

        let page_bytes = model.page_shape.bytes(kernels);
        let pages_beside = |weights: f64, free: u64| {
            (options.mem_fraction_static * (free as f64 - weights)) as usize / page_bytes
        };
        let default_pages = match DeviceBudget::new(kernels).free_on_gpu(0.0)? {
            Some(free) => pages_beside(weight_bytes, free),
            None => {
                let widening = if options.dtype == Some(Precision::F32) { 2.0 } else { 1.0 };
                let ranks = options.parallel.topology.ranks_per_node() as u64;
                let half = memory::available().map_or(usize::MAX, |free| {
                    pages_beside(weight_bytes * widening, free / ranks) / 2
                });
                half.min((HOST_BYTES / page_bytes).max(HOST_TOKENS / PAGE_TOKENS))
            }
        };
        let default_pages = default_pages.min(MAX_SEQUENCES * context_length.div_ceil(PAGE_TOKENS));
        let asked = options.max_total_tokens.map(|tokens| tokens.div_ceil(PAGE_TOKENS));
        let pages = asked.unwrap_or(default_pages).clamp(1, u32::MAX as usize / PAGE_TOKENS - 1);
        model.context_length = context_length.min(pages * PAGE_TOKENS);
        Ok(Self {
            // One more, since a sequence may have to copy its last page.
            num_pages: pages + 1,
            chunked_prefill_size,
            max_graph_batch: options.cuda_graph_max_bs_decode,
            prefix_cache: options.prefix_cache,
        })
    }

    /// For a command, which runs only these sequences.
    pub fn shrink_to(&mut self, num_sequences: usize, max_tokens: usize) {
        let per_sequence = max_tokens.div_ceil(PAGE_TOKENS) + 2;
        self.num_pages = self.num_pages.min(per_sequence.saturating_mul(num_sequences));
    }

    pub(super) fn allocate_kv_cache(
        &self,
        model: &LanguageModel,
        kernels: &Kernels,
    ) -> Result<Pages> {
        let bytes = self.num_pages as f64 * model.page_shape.bytes(kernels) as f64;
        let advice = "free some, or lower max_total_tokens";
        match kernels.is_gpu() {
            true => DeviceBudget::new(kernels).require_on_gpu(bytes, "the KV cache", advice)?,
            false => memory::require(bytes, "the KV cache", advice)?,
        }
        kernels.pages(model.page_shape, self.num_pages).computed()
    }
}
