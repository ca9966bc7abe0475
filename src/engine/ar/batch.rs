//! Continuous batching: each tick plans a batch, runs it and records what it drew.

use std::cmp::Reverse;

use super::call::Call;
use super::forward::{Part, forward};
use super::planner::{self, Planned, Planner};
use super::running::Running;
use crate::cache::PagePool;
use crate::engine::Engine;
use crate::engine::work::contained;
use crate::error::{Result, failed};
use crate::interrupt::BatchMember;

/// Runs one batch, and returns how many tokens it had.
pub fn tick(engine: &Engine, mut calls: Vec<&mut Call>) -> usize {
    calls.iter_mut().for_each(|call| call.settle());
    let order = planner::order(&calls);
    let mut prompts: Vec<_> = calls.iter_mut().flat_map(|call| &mut call.prompts).collect();
    let mut pool = engine.pool();
    let ran = contained(|| {
        let pool = pool.as_mut().ok_or_else(|| failed!("the engine has no KV cache"))?;
        let planned = Planner { engine, pool, prompts: &mut prompts, order }.plan()?;
        run(engine, pool, &mut prompts, planned)
    });
    if let Err(error) = &ran {
        prompts.iter_mut().for_each(|prompt| prompt.fail(failed!("{error}")));
    }
    calls.iter_mut().for_each(|call| call.settle());
    ran.unwrap_or(0)
}

fn run(
    engine: &Engine,
    pool: &mut PagePool,
    prompts: &mut [&mut Running],
    mut planned: Vec<Planned>,
) -> Result<usize> {
    let language = engine.model.language()?;
    // Last first, so that a sequence that splits moves none that is still to be recorded.
    planned.sort_unstable_by_key(|planned| Reverse(planned.place));
    let answer = |prompts: &[&mut Running], planned: &[Planned]| {
        let part = |&Planned { place, tokens }: &Planned| {
            let prompt = &prompts[place.prompt];
            Part {
                run: prompt.sequences[place.sequence].run(tokens, &prompt.stack),
                draws: prompt.draws(place.sequence, tokens),
            }
        };
        contained(|| forward(engine, &pool.pages, planned.iter().map(part).collect()))
    };
    let members = planned.iter().map(|planned| BatchMember {
        cancelled: prompts[planned.place.prompt].cancelled.clone(),
        cost: planned.tokens as f64,
    });
    let mut answers = Vec::new();
    match engine.interrupt.run_batch(members.collect(), || answer(prompts, &planned)) {
        // No sequence has advanced, so those that are still wanted are planned again.
        None => return Ok(0),
        Some(Ok(all)) => answers.extend(planned.iter().zip(all)),
        // Each again by itself, which changes no bit, so that only the one at fault fails.
        Some(Err(_)) => {
            for of_prompt in planned.chunk_by(|one, next| one.place.prompt == next.place.prompt) {
                match answer(prompts, of_prompt) {
                    Ok(all) => answers.extend(of_prompt.iter().zip(all)),
                    Err(error) => prompts[of_prompt[0].place.prompt].fail(error),
                }
            }
        }
    }
    for (&Planned { place, tokens }, answers) in answers {
        let prompt = &mut *prompts[place.prompt];
        let at = place.sequence;
        prompt.sequences[at].advance(tokens, engine.text.caches_prefixes.then_some(&mut *pool));
        match contained(|| prompt.record(language, at, answers)) {
            Ok(siblings) => drop(prompt.sequences.splice(at + 1..at + 1, siblings)),
            Err(error) => prompt.fail(error),
        }
    }
    Ok(planned.iter().map(|planned| planned.tokens).sum())
}
