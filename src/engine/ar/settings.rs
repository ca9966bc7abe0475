//! How much room a language model's pages get, and how large its batches are.

use rollflow_kernels::{Kernels, PAGE_TOKENS};

use crate::cache::PagePool;
use crate::error::{Computed, Result, require};
use crate::memory::{self, DeviceBudget};
use crate::options::EngineOptions;
use crate::pipelines::LanguageModel;
use crate::rollout::request::Fields;
use crate::weights::Precision;

/// The most sequences in a batch.
pub(super) const MAX_SEQUENCES: usize = 256;

/// A host's memory has other uses, so by default the pages take the larger of these, and no more.
const HOST_BYTES: usize = 1 << 30;
const HOST_TOKENS: usize = 8192;

/// None of this changes a result.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub pages: usize,
    /// The most tokens of prompts in a batch.
    pub(super) prefill: usize,
    /// The most rows that are decoded as a graph.
    pub(super) graph_rows: usize,
    pub(super) caches_prefixes: bool,
}

impl Settings {
    /// Also cuts the model's context to what the options and the pages allow.
    pub fn new(
        language: &mut LanguageModel,
        options: &EngineOptions,
        kernels: &Kernels,
        weight_bytes: f64,
    ) -> Result<Self> {
        let (own, asked) =
            (language.context_length, options.context_length.unwrap_or(language.context_length));
        require!(
            (1..=own).contains(&asked),
            "context_length must be from 1 to the model's own, {own}"
        );
        let prefill =
            options.chunked_prefill_size.unwrap_or(if kernels.is_gpu() { 4096 } else { 512 });
        require!(
            prefill > 0 && options.max_total_tokens != Some(0),
            "chunked_prefill_size and max_total_tokens must be at least 1"
        );

        let page_bytes = language.page_shape.bytes(kernels);
        let fitting = |free: u64, weights: f64| {
            (options.mem_fraction_static * (free as f64 - weights)) as usize / page_bytes
        };
        let usual = match DeviceBudget::new(kernels).free_on_gpu(0.0)? {
            Some(free) => fitting(free, weight_bytes),
            None => {
                let weights =
                    weight_bytes * if options.dtype == Some(Precision::F32) { 2.0 } else { 1.0 };
                let own = memory::available()
                    .map(|all| all / options.parallel.topology.ranks_per_node() as u64);
                let half = own.map_or(usize::MAX, |free| fitting(free, weights) / 2);
                half.min((HOST_BYTES / page_bytes).max(HOST_TOKENS / PAGE_TOKENS))
            }
        };
        let usual = usual.min(MAX_SEQUENCES * asked.div_ceil(PAGE_TOKENS));
        let pages = options
            .max_total_tokens
            .map_or(usual, |tokens| tokens.div_ceil(PAGE_TOKENS))
            .clamp(1, u32::MAX as usize / PAGE_TOKENS - 1);
        language.context_length = asked.min(pages * PAGE_TOKENS);
        // One more, since a sequence may have to copy its last page.
        Ok(Self {
            pages: pages + 1,
            prefill,
            graph_rows: options.cuda_graph_max_bs_decode,
            caches_prefixes: options.prefix_cache,
        })
    }

    /// Keeps only the pages that this resolved request could use.
    pub fn shrink_to(&mut self, request: &Fields) {
        let prompt = request.input_ids.iter().flatten().map(Vec::len).max().unwrap_or(0);
        let each =
            prompt.saturating_add(request.max_new_tokens.unwrap_or(0)).div_ceil(PAGE_TOKENS) + 2;
        self.pages =
            self.pages.min(each.saturating_mul(request.seeds.as_ref().map_or(1, Vec::len)));
    }

    pub fn pool(&self, language: &LanguageModel, kernels: &Kernels) -> Result<PagePool> {
        let bytes = self.pages as f64 * language.page_shape.bytes(kernels) as f64;
        let (what, advice) = ("the KV cache", "free some, or lower max_total_tokens");
        match kernels.is_gpu() {
            true => DeviceBudget::new(kernels).require_on_gpu(bytes, what, advice)?,
            false => memory::require(bytes, what, advice)?,
        }
        Ok(PagePool::new(kernels.pages(language.page_shape, self.pages).computed()?, self.pages))
    }
}
