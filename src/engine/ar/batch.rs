//! Continuous batching: which sequences run next, and which give up their pages to them.

use std::collections::HashSet;

use super::forward::{Part, forward};
use super::running::Running;
use super::sequence::Sequence;
use super::settings::{MOST_SEQUENCES, Settings};
use super::stages::Stage;
use crate::cache::Pool;
use crate::engine::Engine;
use crate::engine::work::contained;
use crate::error::{Result, failed};

/// A request's number, and that of one of its sequences.
type Place = (usize, usize);

/// Runs one batch, and returns how many tokens it had.
pub fn tick(engine: &Engine, mut requests: Vec<&mut Running>) -> usize {
    requests.iter_mut().for_each(|own| own.settle());
    let mut pool = engine.pool();
    let ran = contained(|| {
        let pool = pool.as_mut().ok_or_else(|| failed!("the engine has no KV cache"))?;
        let planned = Planner::new(engine, pool, &mut requests).plan()?;
        run(engine, pool, &mut requests, &planned)
            .map(|()| planned.iter().map(|(_, count)| count).sum())
    });
    for request in &mut requests {
        if let Err(error) = &ran {
            request.fail(failed!("{error}"));
        }
        request.settle();
    }
    ran.unwrap_or(0)
}

struct Planner<'a, 'b, 'c> {
    engine: &'a Engine,
    pool: &'a mut Pool,
    requests: &'a mut [&'b mut Running<'c>],
    /// Every request's first sequence, oldest first, then every one's second, and so on. So a large
    /// group holds up no small request, and the very first always moves on.
    order: Vec<Place>,
}

impl<'a, 'b, 'c> Planner<'a, 'b, 'c> {
    fn new(
        engine: &'a Engine,
        pool: &'a mut Pool,
        requests: &'a mut [&'b mut Running<'c>],
    ) -> Self {
        let places = requests
            .iter()
            .enumerate()
            .flat_map(|(number, own)| (0..own.sequences.len()).map(move |at| (number, at)));
        let mut order: Vec<Place> = places.collect();
        order.sort_by_key(|&(_, at)| at);
        Self { engine, pool, requests, order }
    }

    fn sequence(&self, (request, at): Place) -> &Sequence {
        &self.requests[request].sequences[at]
    }

    /// Each chosen sequence, and how many of its tokens.
    fn plan(mut self) -> Result<Vec<(Place, usize)>> {
        let Settings { mut prefill, caches_prefixes, .. } = self.engine.text;
        let window = self.order[..self.order.len().min(MOST_SEQUENCES)].to_vec();
        let mut is_idle = window.iter().all(|&place| self.sequence(place).pages.is_empty());
        let (mut planned, mut claimed, mut spare) = (Vec::new(), HashSet::new(), None);
        for (rank, place @ (request, at)) in window.into_iter().enumerate() {
            if prefill == 0 && self.sequence(place).pending() > 1 {
                continue;
            }
            if self.sequence(place).pages.is_empty() {
                // Once one has to wait for pages, so do all after it.
                let spare = spare.get_or_insert_with(|| self.spare_pages());
                *spare -= self.sequence(place).wants() as isize;
                if *spare < 0 && !is_idle {
                    continue;
                }
            }
            let sequence = &mut self.requests[request].sequences[at];
            if caches_prefixes && sequence.pending() > 1 {
                let (recalled, end) = (sequence.recall(self.pool), sequence.page_end());
                // If another is computing its next page, that will be there for the next batch.
                let is_claimed = sequence.pending() > 1 && !claimed.insert(sequence.prefix(end));
                let waits = is_claimed && sequence.first_needed() + 1 >= end;
                self.requests[request].note_recalled(at, recalled);
                if waits {
                    continue;
                }
            }
            let pending = self.sequence(place).pending();
            let count = if pending == 1 { 1 } else { pending.min(prefill) };
            if self.make_room(rank, count, planned.is_empty())? {
                prefill -= if pending == 1 { 0 } else { count };
                is_idle = false;
                planned.push((place, count));
            }
        }
        Ok(planned)
    }

    /// The pages that no sequence holds, less those that the started ones will soon want.
    fn spare_pages(&self) -> isize {
        let started = || {
            self.order.iter().map(|&place| self.sequence(place)).filter(|own| !own.pages.is_empty())
        };
        let held: HashSet<u32> =
            started().flat_map(|own| own.pages.iter().map(|page| page.number())).collect();
        self.engine.text.pages as isize
            - (held.len() + started().map(Sequence::wants).sum::<usize>()) as isize
    }

    /// Gives the sequence at `rank` pages of its own to write to, from the last in the order if need be.
    fn make_room(&mut self, rank: usize, count: usize, mut may_forget: bool) -> Result<bool> {
        let place @ (request, at) = self.order[rank];
        while let Some(lacking) = self.sequence(place).lacks(count) {
            let Some(page) = self.pool.take() else {
                match self.order[rank + 1..]
                    .iter()
                    .rfind(|&&other| !self.sequence(other).pages.is_empty())
                {
                    Some(&(request, at)) => self.requests[request].retract(at),
                    // What is remembered of its own pages can pin others.
                    None if std::mem::take(&mut may_forget) => self.pool.forget(),
                    None => return Ok(false),
                }
                continue;
            };
            let pages = &mut self.requests[request].sequences[at].pages;
            if let Some(shared) = pages.get_mut(lacking) {
                let copy = Stage::CopyPage { from: shared.number(), to: page.number() };
                copy.lead(self.engine, &self.pool.pages, &[])?;
                *shared = page;
            } else {
                pages.push(page);
            }
        }
        Ok(true)
    }
}

fn run(
    engine: &Engine,
    pool: &mut Pool,
    requests: &mut [&mut Running],
    planned: &[(Place, usize)],
) -> Result<()> {
    let language = engine.model.language()?;
    let mut planned = planned.to_vec();
    // Last first, so that a sequence that splits moves none that is still to be recorded.
    planned.sort_unstable_by(|one, other| other.cmp(one));
    let answer = |requests: &[&mut Running], planned: &[(Place, usize)]| {
        let part = |&((request, at), count): &(Place, usize)| {
            let request = &requests[request];
            Part {
                run: request.sequences[at].run(count, &request.stack),
                draws: request.draws(at, count),
            }
        };
        contained(|| forward(engine, &pool.pages, planned.iter().map(part).collect()))
    };
    let mut answers = Vec::new();
    match answer(requests, &planned) {
        Ok(all) => answers.extend(planned.iter().zip(all)),
        // Each again by itself, which changes no bit, so that only the one at fault fails.
        Err(_) => {
            for own in planned.chunk_by(|one, next| one.0.0 == next.0.0) {
                match answer(requests, own) {
                    Ok(all) => answers.extend(own.iter().zip(all)),
                    Err(error) => requests[own[0].0.0].fail(error),
                }
            }
        }
    }
    for (&((request, at), count), answers) in answers {
        let request = &mut *requests[request];
        request.sequences[at].advance(count, engine.text.caches_prefixes.then_some(&mut *pool));
        match contained(|| request.record(language, at, answers)) {
            Ok(siblings) => drop(request.sequences.splice(at + 1..at + 1, siblings)),
            Err(error) => request.fail(error),
        }
    }
    Ok(())
}
