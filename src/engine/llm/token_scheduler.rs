//! How many tokens of each sequence go into the next batch, and which sequences give up their pages
//! for that. It deals only in counts and page ids.

use std::collections::HashSet;

use super::sequence::Sequence;
use crate::cache::PagePool;
use crate::runner::{LlmConfig, MAX_SEQUENCES, PageCopy};

/// A longer prompt leaves half of a batch's prefill to waiting prompts of up to this many tokens.
const SHORT_PROMPT_TOKENS: usize = 1024;

/// Sequences are served in this order, and take pages from those after them. So a large call holds
/// up no small one, and the very first sequence always moves on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A short call's, by its number of tokens.
    Short(usize),
    /// Every call's first sequence, oldest call first, then every call's second, and so on.
    NthInCall(usize),
}

const FIRST_IN_CALL: Priority = Priority::NthInCall(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SequenceId {
    pub group: usize,
    pub index: usize,
}

pub struct Candidate<'a> {
    pub id: SequenceId,
    pub priority: Priority,
    pub sequence: &'a mut Sequence,
}

impl Candidate<'_> {
    /// The tokens that it has to prefill, if it leads its call and they are few.
    fn short_prefill(&self) -> usize {
        let tokens = self.sequence.num_to_prefill();
        if self.priority == FIRST_IN_CALL && tokens <= SHORT_PROMPT_TOKENS { tokens } else { 0 }
    }
}

#[derive(Clone, Copy)]
pub struct SequenceTokens {
    pub id: SequenceId,
    pub tokens: usize,
}

#[derive(Default)]
pub struct TokenSchedule {
    pub scheduled: Vec<SequenceTokens>,
    /// To be made, in order, before the batch runs.
    pub page_copies: Vec<PageCopy>,
    /// These have lost their pages, and will be computed again to the same bits.
    pub preempted: Vec<SequenceId>,
    pub cache_hits: Vec<SequenceTokens>,
}

pub fn schedule(
    mut candidates: Vec<Candidate>,
    pool: &mut PagePool,
    config: LlmConfig,
) -> TokenSchedule {
    candidates.sort_by_key(|candidate| candidate.priority);
    TokenScheduler { candidates, pool, config, schedule: TokenSchedule::default() }.run()
}

struct TokenScheduler<'a, 'b> {
    candidates: Vec<Candidate<'a>>,
    pool: &'b mut PagePool,
    config: LlmConfig,
    schedule: TokenSchedule,
}

impl TokenScheduler<'_, '_> {
    fn run(mut self) -> TokenSchedule {
        let mut prefill_budget = self.config.chunked_prefill_size;
        let half_budget = prefill_budget / 2;
        let window = &self.candidates[..self.candidates.len().min(MAX_SEQUENCES)];
        let mut is_idle = window.iter().all(|candidate| candidate.sequence.pages.is_empty());
        let ordinary = window.iter().filter(|candidate| candidate.priority >= FIRST_IN_CALL);
        let ordinary_prefill: usize =
            ordinary.map(|candidate| candidate.sequence.num_to_prefill()).sum();
        let mut short_prefill: usize = window.iter().map(Candidate::short_prefill).sum();
        let mut pages_in_progress = HashSet::new();
        let mut free_for_first = None;
        let mut free_for_rest = None;
        for rank in 0..window.len() {
            let candidate @ &Candidate { id, priority, .. } = &self.candidates[rank];
            short_prefill -= candidate.short_prefill().min(short_prefill);
            let left_for_others = match priority {
                Priority::Short(_) => ordinary_prefill,
                _ if candidate.short_prefill() > 0 => 0,
                _ => short_prefill,
            };
            let allowance = prefill_budget.saturating_sub(left_for_others.min(half_budget));
            if allowance == 0 && candidate.sequence.num_to_prefill() > 0 {
                continue;
            }
            if candidate.sequence.pages.is_empty() && priority >= FIRST_IN_CALL {
                // Once one has to wait for pages, so do all after it that are as far along in their calls.
                let (free, lowest) = match priority {
                    FIRST_IN_CALL => (&mut free_for_first, FIRST_IN_CALL),
                    _ => (&mut free_for_rest, Priority::NthInCall(usize::MAX)),
                };
                let free = free.get_or_insert_with(|| self.free_pages(lowest));
                *free -= candidate.sequence.pages_wanted() as isize;
                if *free < 0 && !is_idle {
                    continue;
                }
            }
            let sequence = &mut *self.candidates[rank].sequence;
            if self.config.prefix_cache && sequence.num_to_prefill() > 0 {
                let tokens = sequence.take_cached_pages(self.pool);
                self.schedule.cache_hits.push(SequenceTokens { id, tokens });
                // If another sequence is computing this one's next page, it will be cached by the next batch.
                let end = sequence.page_end();
                let is_in_progress = sequence.num_to_prefill() > 0
                    && !pages_in_progress.insert(sequence.prefix_hash(end));
                if is_in_progress && sequence.first_needed() + 1 >= end {
                    continue;
                }
            }
            let prefilled = sequence.num_to_prefill().min(allowance);
            let tokens = prefilled.max(1);
            if self.allocate_pages(rank, tokens) {
                prefill_budget -= prefilled;
                is_idle = false;
                self.schedule.scheduled.push(SequenceTokens { id, tokens });
            }
        }
        self.schedule
    }

    /// The pages that the started sequences up to this priority neither hold nor will soon want.
    fn free_pages(&self, lowest: Priority) -> isize {
        let ahead = self.candidates.iter().take_while(|candidate| candidate.priority <= lowest);
        let sequences = ahead.map(|candidate| &*candidate.sequence);
        let started = sequences.filter(|sequence| !sequence.pages.is_empty());
        let pages = started.clone().flat_map(|sequence| &sequence.pages);
        let held: HashSet<u32> = pages.map(|page| page.id()).collect();
        let wanted: usize = started.map(Sequence::pages_wanted).sum();
        self.config.num_pages as isize - (held.len() + wanted) as isize
    }

    /// Gives the sequence at `rank` unshared pages for its next tokens. If none are free, it preempts
    /// sequences from the end of the order.
    fn allocate_pages(&mut self, rank: usize, tokens: usize) -> bool {
        let (ahead, behind) = self.candidates.split_at_mut(rank + 1);
        let sequence = &mut *ahead[rank].sequence;
        let mut victims =
            behind.iter_mut().rev().filter(|victim| !victim.sequence.pages.is_empty());
        let mut may_reset_cache = self.schedule.scheduled.is_empty();
        while let Some(index) = sequence.missing_page(tokens) {
            let Some(page) = self.pool.allocate() else {
                match victims.next() {
                    Some(victim) => {
                        victim.sequence.num_computed = 0;
                        victim.sequence.pages.clear();
                        self.schedule.preempted.push(victim.id);
                    }
                    // The cache's entries for this sequence's own pages can pin other pages.
                    None if std::mem::take(&mut may_reset_cache) => self.pool.reset_prefix_cache(),
                    None => return false,
                }
                continue;
            };
            if let Some(shared) = sequence.pages.get_mut(index) {
                self.schedule.page_copies.push(PageCopy { from: shared.id(), to: page.id() });
                *shared = page;
            } else {
                sequence.pages.push(page);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use rollflow_kernels::PAGE_TOKENS;

    use super::*;

    fn prompt(token: u32, length: usize) -> Sequence {
        Sequence::new(0, vec![token; length], [0; 32])
    }

    /// Schedules one call for each sequence, and advances them as a batch would.
    fn step(
        sequences: &mut [Sequence],
        pool: &mut PagePool,
        num_pages: usize,
    ) -> (Vec<usize>, TokenSchedule) {
        let config = LlmConfig {
            num_pages,
            chunked_prefill_size: 256,
            max_graph_batch: 0,
            prefix_cache: true,
        };
        let candidates = sequences.iter_mut().enumerate().map(|(group, sequence)| Candidate {
            id: SequenceId { group, index: 0 },
            priority: FIRST_IN_CALL,
            sequence,
        });
        let schedule = schedule(candidates.collect(), pool, config);
        let mut counts = vec![0; sequences.len()];
        for &SequenceTokens { id, tokens } in &schedule.scheduled {
            let sequence = &mut sequences[id.group];
            sequence.advance(tokens, Some(pool));
            sequence.ids.extend((sequence.num_pending() == 0).then_some(9));
            counts[id.group] = tokens;
        }
        (counts, schedule)
    }

    #[test]
    fn a_long_prompt_is_chunked_and_leaves_room_for_a_short_one() {
        let mut pool = PagePool::new(1000);
        let mut sequences = [prompt(1, 2000), prompt(2, 20)];
        assert_eq!(step(&mut sequences, &mut pool, 1000).0, [236, 20]);
        assert_eq!(step(&mut sequences, &mut pool, 1000).0, [256, 1]);
    }

    #[test]
    fn an_equal_prompt_waits_for_the_first_and_then_copies_its_last_page() {
        let mut pool = PagePool::new(100);
        let mut sequences = [prompt(1, PAGE_TOKENS + 3), prompt(1, PAGE_TOKENS + 3)];
        assert_eq!(step(&mut sequences, &mut pool, 100).0, [PAGE_TOKENS + 3, 0]);
        let (counts, schedule) = step(&mut sequences, &mut pool, 100);
        assert_eq!((counts, schedule.page_copies.len()), (vec![1, 1], 2));
        assert_eq!(schedule.cache_hits[0].tokens, PAGE_TOKENS + 2);
        assert_eq!(sequences[0].pages[0].id(), sequences[1].pages[0].id());
    }

    #[test]
    fn the_last_sequence_is_preempted_when_pages_run_out() {
        let mut pool = PagePool::new(4);
        let mut sequences = [prompt(1, PAGE_TOKENS), prompt(2, PAGE_TOKENS)];
        let mut steps =
            std::iter::repeat_with(|| step(&mut sequences, &mut pool, 4)).take(3 * PAGE_TOKENS);
        let (counts, schedule) =
            steps.find(|(_, schedule)| !schedule.preempted.is_empty()).unwrap();
        assert_eq!(counts, [1, 0]);
        assert_eq!(schedule.preempted, [SequenceId { group: 1, index: 0 }]);
    }
}
