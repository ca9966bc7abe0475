//! Continuous batching for text: schedule tokens, run them as one [`DecodeBatch`], sample, record.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::iter::repeat_n;

use rayon::prelude::*;
use rollflow_kernels::{ComputeDtype, SampleRequest, SampledToken};

use super::request::{TextRequest, short_size};
use super::sampler::apply_grammar;
use super::sequence_group::SequenceGroup;
use super::token_scheduler::{self, Candidate, Priority, SequenceId, SequenceTokens};
use crate::cache::PagePool;
use crate::engine::policy::Policy;
use crate::error::{Computed, Error, Result, catch_panic, failed};
use crate::executor::Executor;
use crate::interrupt::{BatchMember, CancelFlag};
use crate::request::RequestOutput;
use crate::runner::{DecodeBatch, LogitsBatch};

/// So many short calls go before all others, and may run beyond `max_running_requests`.
pub const MAX_SHORT_REQUESTS: usize = 8;

/// Each draw takes a vocabulary's worth of logits, so they go through the head this many at a time.
const MAX_DRAWS: usize = 256;

/// The prompts that one caller sent together. They get one share of each batch.
pub struct RunningText {
    /// Those that have not ended.
    groups: Vec<SequenceGroup>,
    priority: i64,
    short_size: Option<usize>,
    pub result: Option<Result<RequestOutput>>,
}

impl RunningText {
    pub fn start(
        call: &[TextRequest],
        policy: impl Fn(&TextRequest) -> Result<Policy>,
        cancelled: &CancelFlag,
    ) -> Self {
        let start = |request: &TextRequest| {
            SequenceGroup::start(request.clone(), policy(request), cancelled.clone())
        };
        let groups = call.iter().map(start).collect();
        let priority = call.iter().find_map(|request| request.params.fields.priority).unwrap_or(0);
        Self { groups, priority, short_size: short_size(call), result: None }
    }

    /// The call has its result once all of its prompts have ended, or one has failed.
    fn drop_finished(&mut self) {
        self.groups.iter_mut().for_each(SequenceGroup::drop_finished);
        let ended = self.groups.extract_if(.., |group| group.result.is_some());
        let result = ended.filter_map(|group| group.result).reduce(Result::and);
        if matches!(result, Some(Err(_))) {
            self.groups.clear();
        }
        if self.groups.is_empty() && result.is_some() {
            self.result = result;
        }
    }
}

/// Runs one batch, and returns how many tokens it had.
pub fn run_batch(
    executor: &Executor,
    pool: &mut PagePool,
    mut calls: Vec<&mut RunningText>,
) -> usize {
    calls.iter_mut().for_each(|call| call.drop_finished());
    calls.sort_by_key(|call| Reverse(call.priority));
    let tokens = catch_panic(|| {
        let schedule = token_scheduler::schedule(candidates(&mut calls), pool, executor.runner.llm);
        let mut groups: Vec<_> = calls.iter_mut().flat_map(|call| &mut call.groups).collect();
        schedule.preempted.iter().for_each(|id| groups[id.group].count_preemption(id.index));
        for SequenceTokens { id, tokens } in schedule.cache_hits {
            groups[id.group].count_cached_tokens(id.index, tokens);
        }
        if !schedule.page_copies.is_empty() {
            executor.copy_pages(&schedule.page_copies)?;
        }
        run(executor, pool, &mut groups, schedule.scheduled)
    });
    for call in calls {
        if let Err(error) = &tokens {
            call.groups.iter_mut().for_each(|group| group.result = Some(Err(failed!("{error}"))));
        }
        call.drop_finished();
    }
    tokens.unwrap_or(0)
}

/// Every sequence of the calls, which come with the highest priority first. Groups are numbered across all calls.
fn candidates<'a>(calls: &'a mut [&mut RunningText]) -> Vec<Candidate<'a>> {
    let sizes = calls.iter().zip(0..).filter_map(|(call, index)| Some((call.short_size?, index)));
    let mut shortest: Vec<_> = sizes.collect();
    shortest.sort_unstable();
    shortest.truncate(MAX_SHORT_REQUESTS);
    let mut candidates = Vec::new();
    let mut group = 0;
    let mut current_priority = None;
    let mut more_urgent = 0;
    for (call_index, call) in calls.iter_mut().enumerate() {
        let short = call.short_size.filter(|&size| shortest.contains(&(size, call_index)));
        let first = candidates.len();
        // A call's sequences count as coming after all those of a higher priority.
        if current_priority.replace(call.priority) != Some(call.priority) {
            more_urgent = first;
        }
        for SequenceGroup { sequences, .. } in &mut call.groups {
            for (index, sequence) in sequences.iter_mut().enumerate() {
                let place = Priority::NthInCall(more_urgent + candidates.len() - first);
                let priority = short.map_or(place, Priority::Short);
                candidates.push(Candidate { id: SequenceId { group, index }, priority, sequence });
            }
            group += 1;
        }
    }
    candidates
}

fn run(
    executor: &Executor,
    pool: &mut PagePool,
    groups: &mut [&mut SequenceGroup],
    mut scheduled: Vec<SequenceTokens>,
) -> Result<usize> {
    // Last first, so that a sequence that forks moves none that is still to be recorded.
    scheduled.sort_unstable_by_key(|part| Reverse(part.id));
    let members = scheduled.iter().map(|part| BatchMember {
        cancelled: groups[part.id.group].cancelled.clone(),
        cost: part.tokens as f64,
    });
    let whole_batch = || catch_panic(|| forward(executor, groups, &scheduled));
    let mut results = Vec::new();
    match executor.runner.interrupt.run_batch(members.collect(), whole_batch) {
        Some(Ok(sampled)) => results.extend(scheduled.iter().zip(sampled)),
        // Each request runs again alone, which changes no bit, so that only the one at fault fails.
        Some(Err(_)) => {
            for parts in scheduled.chunk_by(|one, next| one.id.group == next.id.group) {
                match catch_panic(|| forward(executor, groups, parts)) {
                    Ok(sampled) => results.extend(parts.iter().zip(sampled)),
                    Err(error) => groups[parts[0].id.group].result = Some(Err(error)),
                }
            }
        }
        // The batch was interrupted. No sequence has advanced, so those still wanted are scheduled again.
        None => return Ok(0),
    }
    let tokenizer = &executor.runner.model.language()?.tokenizer;
    for (&SequenceTokens { id, tokens }, sampled) in results {
        let group = &mut *groups[id.group];
        group.sequences[id.index]
            .advance(tokens, executor.runner.llm.prefix_cache.then_some(&mut *pool));
        if let Err(error) = catch_panic(|| group.record(tokenizer, id.index, sampled)) {
            group.result = Some(Err(error));
        }
    }
    Ok(scheduled.iter().map(|part| part.tokens).sum())
}

/// Returns what was sampled for each scheduled sequence. A replay may have another compute dtype
/// than its neighbours, and then has its own pass.
fn forward(
    executor: &Executor,
    groups: &[&mut SequenceGroup],
    scheduled: &[SequenceTokens],
) -> Result<Vec<Vec<SampledToken>>> {
    let dtype =
        |part: &SequenceTokens| groups[part.id.group].policy.provenance.engine.compute_dtype();
    let mut sampled = Vec::new();
    for parts in scheduled.chunk_by(|one, next| dtype(one) == dtype(next)) {
        sampled.extend(forward_pass(executor, groups, parts, dtype(&parts[0]))?);
    }
    Ok(sampled)
}

/// Runs the decoder, its head and the sampler.
fn forward_pass(
    executor: &Executor,
    groups: &[&mut SequenceGroup],
    scheduled: &[SequenceTokens],
    compute_dtype: ComputeDtype,
) -> Result<Vec<Vec<SampledToken>>> {
    let mut batch = DecodeBatch { chunks: Vec::new(), logits: Vec::new(), compute_dtype };
    let mut parts = Vec::new();
    let mut rows = Vec::new();
    let mut first_row = 0;
    for &SequenceTokens { id, tokens } in scheduled {
        let group = &groups[id.group];
        let sequence = &group.sequences[id.index];
        batch.chunks.push(sequence.chunk(tokens, &group.policy.lora));
        let draws = group.draws(id.index, tokens);
        rows.extend(draws.iter().map(|draw| ((first_row + draw.row) as u32, &group.policy.lora)));
        parts.push((sequence, draws));
        first_row += tokens;
    }
    // For each draw, its row among the logits of its `LogitsBatch`.
    let mut logit_rows = Vec::new();
    for rows in rows.chunks(MAX_DRAWS) {
        // The samples of one prompt draw from the same row, whose logits are computed once.
        let by_row: Vec<_> = rows.chunk_by(|(one, _), (next, _)| one == next).collect();
        let (rows, loras) = by_row.iter().map(|same| (same[0].0, same[0].1.clone())).unzip();
        batch.logits.push(LogitsBatch { rows, loras });
        logit_rows
            .extend(by_row.iter().enumerate().flat_map(|(row, same)| repeat_n(row, same.len())));
    }
    let draw_counts: Vec<usize> = parts.iter().map(|(_, draws)| draws.len()).collect();
    // It is first needed once a GPU has been given the pass, so the two work at the same time.
    let requests = LazyCell::new(|| -> Result<Vec<SampleRequest>> {
        if parts.iter().any(|(sequence, _)| sequence.matcher.is_some()) {
            parts
                .par_iter_mut()
                .try_for_each(|(sequence, draws)| apply_grammar(sequence, draws))?;
        }
        let draws = parts.into_iter().flat_map(|(_, draws)| draws).zip(logit_rows);
        Ok(draws.map(|(draw, row)| SampleRequest { row, ..draw }).collect())
    });
    let kernels = executor.runner.kernels();
    let mut sampled = Vec::new();
    executor.decode(&batch, &mut |index, logits| {
        let requests = requests.as_ref().ok().and_then(|all| all.chunks(MAX_DRAWS).nth(index));
        sampled.extend(requests.map(|requests| kernels.sample(logits, requests)))
    })?;
    requests.as_ref().map_err(Error::clone)?;
    let sampled = sampled.into_iter().collect::<candle_core::Result<Vec<_>>>().computed()?;
    let mut sampled = sampled.into_iter().flatten();
    Ok(draw_counts.into_iter().map(|count| sampled.by_ref().take(count).collect()).collect())
}
