//! A run of tokens with its pages. Siblings are one sequence until their first tokens are drawn.

use std::ops::Range;

use rollflow_kernels::PAGE_TOKENS;
use sha2::{Digest, Sha256};

use super::stages::Run;
use crate::cache::{Page, PagePool, PrefixHash};
use crate::weights::LoraStack;

#[derive(Clone)]
pub struct Sequence {
    /// The request's samples that it stands for.
    pub rows: Range<usize>,
    pub ids: Vec<u32>,
    /// How many of those are the prompt.
    pub prompt: usize,
    /// The places of the ids that are still to be scored.
    pub unscored: Range<usize>,
    /// Whether a token is to be drawn after the last.
    pub goes_on: bool,
    /// How many ids have their keys and values in the pages.
    pub computed: usize,
    pub pages: Vec<Page>,
    /// What comes before each page, as far as that has been worked out. It starts with the adapters.
    pub prefixes: Vec<PrefixHash>,
}

impl Sequence {
    pub fn is_done(&self) -> bool {
        self.unscored.is_empty() && !self.goes_on
    }

    /// How many ids have yet to go through the model. The last need not, if it is only scored.
    pub fn pending(&self) -> usize {
        self.ids.len() - usize::from(!self.goes_on) - self.computed
    }

    /// The first position whose logits are needed, which the pages do not keep.
    pub fn first_needed(&self) -> usize {
        (if self.unscored.is_empty() { self.ids.len() } else { self.unscored.start }) - 1
    }

    /// Of the ids up to `end`.
    pub fn prefix(&mut self, end: usize) -> PrefixHash {
        let extended = |before: &PrefixHash, ids: &[u32]| {
            Sha256::new_with_prefix(before)
                .chain_update(bytemuck::cast_slice(ids))
                .finalize()
                .into()
        };
        let page = (end - 1) / PAGE_TOKENS;
        for known in self.prefixes.len() - 1..page {
            self.prefixes.push(extended(
                &self.prefixes[known],
                &self.ids[known * PAGE_TOKENS..][..PAGE_TOKENS],
            ));
        }
        extended(&self.prefixes[page], &self.ids[page * PAGE_TOKENS..end])
    }

    /// Where the page that is being filled would end, with the ids that are known.
    pub fn page_end(&self) -> usize {
        self.ids.len().min((self.computed + 1).next_multiple_of(PAGE_TOKENS))
    }

    /// Takes the next pages from those that are remembered, and returns how many tokens that saves.
    pub fn recall(&mut self, pool: &mut PagePool) -> usize {
        let before = self.computed;
        while self.computed == self.pages.len() * PAGE_TOKENS
            && self.computed < self.first_needed()
            && let Some(page) = pool.lookup_prefix(&self.prefix(self.page_end()))
        {
            self.pages.push(page);
            self.computed = self.page_end().min(self.first_needed());
        }
        self.computed - before
    }

    /// Counts `count` more ids as computed. Whole pages are remembered, and so is the prompt's last.
    pub fn advance(&mut self, count: usize, pool: Option<&mut PagePool>) {
        let ends = self.computed + 1..=self.computed + count;
        self.computed += count;
        let Some(pool) = pool else { return };
        for end in ends {
            if end.is_multiple_of(PAGE_TOKENS) || (end == self.prompt && end == self.computed) {
                pool.cache_prefix(self.prefix(end), &self.pages[..end.div_ceil(PAGE_TOKENS)]);
            }
        }
    }

    /// The place of a page that it needs, new or as a copy, before it can write `count` more tokens.
    pub fn lacks(&self, count: usize) -> Option<usize> {
        let mut written =
            self.computed / PAGE_TOKENS..(self.computed + count).div_ceil(PAGE_TOKENS);
        written.find(|&at| self.pages.get(at).is_none_or(Page::is_shared))
    }

    /// The new pages that its known ids and one more page's worth would take.
    pub fn wants(&self) -> usize {
        (self.ids.len().div_ceil(PAGE_TOKENS) + 1).saturating_sub(self.pages.len())
    }

    pub fn run(&self, count: usize, stack: &LoraStack) -> Run {
        Run {
            ids: self.ids[self.computed..][..count].to_vec(),
            stack: stack.clone(),
            positions: self.computed..self.computed + count,
            pages: self.pages.iter().map(Page::id).collect(),
        }
    }
}
