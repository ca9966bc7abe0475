//! Which sequences run next, and which give up their pages to them.

use std::collections::HashSet;

use super::call::Call;
use super::running::Running;
use super::sequence::Sequence;
use super::settings::{MAX_SEQUENCES, Settings};
use super::stages::Stage;
use crate::cache::PagePool;
use crate::engine::Engine;
use crate::error::Result;

/// So many brief calls go before all others, and may run beyond `max_running_requests`.
pub const BRIEF_CALLS: usize = 8;

/// A longer prompt leaves half of a batch's prefill to waiting prompts of up to this many tokens.
const SHORT_PROMPT_TOKENS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Among the prompts of all calls.
    pub prompt: usize,
    /// Among that prompt's sequences.
    pub sequence: usize,
}

/// Sequences are served in this order, and take pages from those after them. So a large call holds
/// up no small one, and the very first sequence always moves on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    /// By the size of the call.
    Brief(usize),
    /// Every call's first sequence, oldest first, then every call's second, and so on.
    InCall(usize),
}

const FIRST: Turn = Turn::InCall(0);

#[derive(Clone, Copy)]
pub struct Slot {
    turn: Turn,
    place: Place,
}

/// A sequence that is in the batch, and how many of its tokens are.
#[derive(Clone, Copy)]
pub struct Planned {
    pub place: Place,
    pub tokens: usize,
}

/// Every sequence of the calls, in the order of their turns.
pub fn order(calls: &[&mut Call]) -> Vec<Slot> {
    let sizes =
        calls.iter().enumerate().filter_map(|(number, call)| Some((call.brief_size?, number)));
    let mut smallest: Vec<_> = sizes.collect();
    smallest.sort_unstable();
    smallest.truncate(BRIEF_CALLS);
    let mut slots = Vec::new();
    let mut prompt = 0;
    for (number, call) in calls.iter().enumerate() {
        let brief =
            call.brief_size.filter(|&size| smallest.contains(&(size, number))).map(Turn::Brief);
        let start = slots.len();
        for running in &call.prompts {
            for sequence in 0..running.sequences.len() {
                let turn = brief.unwrap_or(Turn::InCall(slots.len() - start));
                slots.push(Slot { turn, place: Place { prompt, sequence } });
            }
            prompt += 1;
        }
    }
    slots.sort_by_key(|slot| slot.turn);
    slots
}

pub struct Planner<'a, 'b, 'c> {
    pub engine: &'a Engine,
    pub pool: &'a mut PagePool,
    pub prompts: &'a mut [&'b mut Running<'c>],
    pub order: Vec<Slot>,
}

impl Planner<'_, '_, '_> {
    fn sequence(&self, place: Place) -> &Sequence {
        &self.prompts[place.prompt].sequences[place.sequence]
    }

    /// The tokens that it has to prefill, which a sequence that is decoding has none of.
    fn backlog(&self, slot: &Slot) -> usize {
        Some(self.sequence(slot.place).pending()).filter(|&pending| pending > 1).unwrap_or(0)
    }

    fn short_backlog(&self, slot: &Slot) -> usize {
        Some(self.backlog(slot))
            .filter(|&tokens| slot.turn == FIRST && tokens <= SHORT_PROMPT_TOKENS)
            .unwrap_or(0)
    }

    pub fn plan(mut self) -> Result<Vec<Planned>> {
        let Settings { mut prefill, caches_prefixes, .. } = self.engine.text;
        let half = prefill / 2;
        let window = self.order[..self.order.len().min(MAX_SEQUENCES)].to_vec();
        let mut is_idle = window.iter().all(|slot| self.sequence(slot.place).pages.is_empty());
        let ordinary = window.iter().filter(|slot| slot.turn >= FIRST);
        let ordinary_backlog: usize = ordinary.map(|slot| self.backlog(slot)).sum();
        let mut short_backlog: usize = window.iter().map(|slot| self.short_backlog(slot)).sum();
        let mut planned = Vec::new();
        let mut claimed = HashSet::new();
        let (mut spare_for_first, mut spare_for_rest) = (None, None);
        for (rank, slot @ Slot { turn, place }) in window.into_iter().enumerate() {
            short_backlog -= self.short_backlog(&slot).min(short_backlog);
            let left_for_others = match turn {
                Turn::Brief(_) => ordinary_backlog,
                _ if self.short_backlog(&slot) > 0 => 0,
                _ => short_backlog,
            };
            let allowance = prefill.saturating_sub(left_for_others.min(half));
            if allowance == 0 && self.backlog(&slot) > 0 {
                continue;
            }
            if self.sequence(place).pages.is_empty() && turn >= FIRST {
                // Once one has to wait for pages, so do all after it that are as far along in their calls.
                let spare = match turn {
                    FIRST => spare_for_first.get_or_insert_with(|| self.spare_pages(FIRST)),
                    _ => spare_for_rest
                        .get_or_insert_with(|| self.spare_pages(Turn::InCall(usize::MAX))),
                };
                *spare -= self.sequence(place).wants() as isize;
                if *spare < 0 && !is_idle {
                    continue;
                }
            }
            let sequence = &mut self.prompts[place.prompt].sequences[place.sequence];
            if caches_prefixes && sequence.pending() > 1 {
                let (recalled, end) = (sequence.recall(self.pool), sequence.page_end());
                // If another is computing its next page, that will be there for the next batch.
                let is_claimed = sequence.pending() > 1 && !claimed.insert(sequence.prefix(end));
                let waits = is_claimed && sequence.first_needed() + 1 >= end;
                self.prompts[place.prompt].note_recalled(place.sequence, recalled);
                if waits {
                    continue;
                }
            }
            let prefilled = self.backlog(&slot).min(allowance);
            let tokens = prefilled.max(1);
            if self.make_room(rank, tokens, planned.is_empty())? {
                prefill -= prefilled;
                is_idle = false;
                planned.push(Planned { place, tokens });
            }
        }
        Ok(planned)
    }

    /// The pages that the started sequences up to this turn neither hold nor will soon want.
    fn spare_pages(&self, last_turn: Turn) -> isize {
        let started = || {
            let slots = self.order.iter().take_while(|slot| slot.turn <= last_turn);
            slots
                .map(|slot| self.sequence(slot.place))
                .filter(|sequence| !sequence.pages.is_empty())
        };
        let held: HashSet<u32> =
            started().flat_map(|sequence| sequence.pages.iter().map(|page| page.id())).collect();
        self.engine.text.pages as isize
            - (held.len() + started().map(Sequence::wants).sum::<usize>()) as isize
    }

    /// Gives the sequence at `rank` pages of its own to write to, from the last in the order if need be.
    fn make_room(&mut self, rank: usize, tokens: usize, mut may_forget: bool) -> Result<bool> {
        let place = self.order[rank].place;
        let mut victims = (rank + 1..self.order.len()).rev();
        while let Some(lacking) = self.sequence(place).lacks(tokens) {
            let Some(page) = self.pool.allocate() else {
                let mut places = victims.by_ref().map(|rank| self.order[rank].place);
                match places.find(|&other| !self.sequence(other).pages.is_empty()) {
                    Some(victim) => self.prompts[victim.prompt].retract(victim.sequence),
                    // What is remembered of its own pages can pin others.
                    None if std::mem::take(&mut may_forget) => self.pool.reset_prefix_cache(),
                    None => return Ok(false),
                }
                continue;
            };
            let pages = &mut self.prompts[place.prompt].sequences[place.sequence].pages;
            if let Some(shared) = pages.get_mut(lacking) {
                let copy = Stage::CopyPage { from: shared.id(), to: page.id() };
                copy.lead(self.engine, &self.pool.pages, &[])?;
                *shared = page;
            } else {
                pages.push(page);
            }
        }
        Ok(true)
    }
}
