//! A list of tokens with its pages in the KV cache. A prompt's samples are one sequence until their
//! first tokens are drawn.

use std::ops::Range;

use rollflow_kernels::PAGE_TOKENS;
use sha2::{Digest, Sha256};

use crate::cache::{Page, PagePool, PrefixHash};
use crate::runner::SequenceChunk;
use crate::structured_output::GrammarMatcher;
use crate::weights::LoraStack;

#[derive(Clone)]
pub struct Sequence {
    /// The request's samples that it stands for.
    pub rows: Range<usize>,
    pub ids: Vec<u32>,
    pub prompt_len: usize,
    /// The positions of the ids that are still to be scored.
    pub unscored: Range<usize>,
    /// Whether a token is to be sampled after the last.
    pub samples_next: bool,
    /// How many ids have their keys and values in the pages.
    pub num_computed: usize,
    pub pages: Vec<Page>,
    pub matcher: Option<GrammarMatcher>,
    /// The hash of all that comes before each page, as far as it is known. The first stands for the policy.
    prefix_hashes: Vec<PrefixHash>,
}

impl Sequence {
    /// A prompt that is to be continued.
    pub fn new(row: usize, ids: Vec<u32>, policy_hash: PrefixHash) -> Self {
        Self {
            rows: row..row + 1,
            prompt_len: ids.len(),
            ids,
            unscored: 0..0,
            samples_next: true,
            num_computed: 0,
            pages: Vec::new(),
            matcher: None,
            prefix_hashes: vec![policy_hash],
        }
    }

    pub fn is_done(&self) -> bool {
        self.unscored.is_empty() && !self.samples_next
    }

    /// How many ids have yet to go through the model. The last need not, if it is only scored.
    pub fn num_pending(&self) -> usize {
        self.ids.len() - usize::from(!self.samples_next) - self.num_computed
    }

    /// The tokens that it has to prefill, which a sequence that is decoding has none of.
    pub fn num_to_prefill(&self) -> usize {
        Some(self.num_pending()).filter(|&pending| pending > 1).unwrap_or(0)
    }

    /// The first position whose logits are needed. The prefix cache does not keep logits.
    pub fn first_needed(&self) -> usize {
        (if self.unscored.is_empty() { self.ids.len() } else { self.unscored.start }) - 1
    }

    /// The hash of the policy and of the ids up to `end`.
    pub fn prefix_hash(&mut self, end: usize) -> PrefixHash {
        let extended = |before: &PrefixHash, ids: &[u32]| {
            let hasher = Sha256::new_with_prefix(before).chain_update(bytemuck::cast_slice(ids));
            hasher.finalize().into()
        };
        let page = (end - 1) / PAGE_TOKENS;
        for known in self.prefix_hashes.len() - 1..page {
            let ids = &self.ids[known * PAGE_TOKENS..][..PAGE_TOKENS];
            self.prefix_hashes.push(extended(&self.prefix_hashes[known], ids));
        }
        extended(&self.prefix_hashes[page], &self.ids[page * PAGE_TOKENS..end])
    }

    /// Where the page that is being filled would end, with the ids that are known.
    pub fn page_end(&self) -> usize {
        self.ids.len().min((self.num_computed + 1).next_multiple_of(PAGE_TOKENS))
    }

    /// Takes its next pages from the prefix cache, and returns how many tokens that saves.
    pub fn take_cached_pages(&mut self, pool: &mut PagePool) -> usize {
        let before = self.num_computed;
        while self.num_computed == self.pages.len() * PAGE_TOKENS
            && self.num_computed < self.first_needed()
            && let Some(page) = pool.lookup_prefix(&self.prefix_hash(self.page_end()))
        {
            self.pages.push(page);
            self.num_computed = self.page_end().min(self.first_needed());
        }
        self.num_computed - before
    }

    /// Counts `count` more ids as computed. Whole pages go into the prefix cache, and so does the
    /// prompt's last.
    pub fn advance(&mut self, count: usize, prefix_cache: Option<&mut PagePool>) {
        let ends = self.num_computed + 1..=self.num_computed + count;
        self.num_computed += count;
        let Some(pool) = prefix_cache else { return };
        for end in ends {
            let ends_prompt = end == self.prompt_len && end == self.num_computed;
            if end.is_multiple_of(PAGE_TOKENS) || ends_prompt {
                pool.cache_prefix(self.prefix_hash(end), &self.pages[..end.div_ceil(PAGE_TOKENS)]);
            }
        }
    }

    /// The index of a page that it needs, new or as a copy, before it can write `count` more tokens.
    pub fn missing_page(&self, count: usize) -> Option<usize> {
        let mut written =
            self.num_computed / PAGE_TOKENS..(self.num_computed + count).div_ceil(PAGE_TOKENS);
        written.find(|&index| self.pages.get(index).is_none_or(Page::is_shared))
    }

    /// The new pages that its known ids and one more page of tokens would take.
    pub fn pages_wanted(&self) -> usize {
        (self.ids.len().div_ceil(PAGE_TOKENS) + 1).saturating_sub(self.pages.len())
    }

    /// Its next `count` tokens, for a batch.
    pub fn chunk(&self, count: usize, lora: &LoraStack) -> SequenceChunk {
        let positions = self.num_computed..self.num_computed + count;
        SequenceChunk {
            token_ids: self.ids[positions.clone()].to_vec(),
            positions,
            page_table: self.pages.iter().map(Page::id).collect(),
            lora: lora.clone(),
        }
    }
}
