//! Turning a request's sampling parameters into the sampling kernel's inputs.

use std::collections::BTreeMap;

use rollflow_kernels::{Adjustment, Choice, SampleRequest, TokenMask};

use super::sequence::Sequence;
use crate::error::{Result, require};
use crate::request::SamplingParams;
use crate::samplers::noise::token_uniform;

/// How a sample chooses the token at `index` in its completion. It depends only on the sample's seed.
pub fn choice(params: &SamplingParams, row: usize, index: usize) -> Choice {
    match params.temperature {
        None => Choice::Greedy,
        Some(_) => {
            Choice::Random(token_uniform(params.fields.sample_seeds()[row], index), params.filter)
        }
    }
}

/// For the token after `ids`, of which the first `prompt_len` are the prompt.
pub fn draw(
    params: &SamplingParams,
    ids: &[u32],
    prompt_len: usize,
    choice: Choice,
) -> SampleRequest {
    let logprobs = &params.logprobs;
    let in_prompt = ids.len() < prompt_len;
    let temperature = params.temperature.filter(|_| logprobs.prompt_uses_temperature || !in_prompt);
    SampleRequest {
        row: 0,
        allowed: None,
        adjustments: if in_prompt { Vec::new() } else { adjustments(params, ids, prompt_len) }
            .into(),
        temperature: temperature.unwrap_or(1.0),
        choice,
        asked: logprobs.token_ids.clone(),
        top: logprobs.top_count,
    }
}

/// Puts a sequence's draws under its grammar. Each `row` is a position after the computed ones.
pub fn apply_grammar(sequence: &Sequence, draws: &mut [SampleRequest]) -> Result<()> {
    let Some(matcher) = &sequence.matcher else { return Ok(()) };
    for draw in draws {
        let end = sequence.num_computed + draw.row + 1;
        // The prompt's tokens are scored without it.
        let Some(completion) = sequence.ids.get(sequence.prompt_len..end) else { continue };
        let mask = match draw.choice {
            Choice::Given(token) => matcher.mask_of(completion, token)?,
            _ => matcher.allowed_after(completion)?,
        };
        let field = matcher.field();
        require!(
            field = field,
            !is_all_banned(&mask, &draw.adjustments),
            "after {} tokens, {field} allows only what min_new_tokens or suppress_tokens bans",
            completion.len()
        );
        draw.allowed = Some(mask);
    }
    Ok(())
}

fn is_all_banned(mask: &TokenMask, adjustments: &[Adjustment]) -> bool {
    let is_banned = |adjustment: &&Adjustment| {
        adjustment.offset == f32::NEG_INFINITY && mask.allows(adjustment.token as usize)
    };
    let banned = adjustments.iter().filter(is_banned).count();
    banned > 0 && banned == mask.0.iter().map(|word| word.count_ones() as usize).sum::<usize>()
}

/// Penalties, biases and bans, by token.
fn adjustments(params: &SamplingParams, ids: &[u32], prompt_len: usize) -> Vec<Adjustment> {
    let fields = &params.fields;
    let completion = &ids[prompt_len..];
    let mut adjustments = BTreeMap::new();
    let penalty = params.repetition_penalty;
    if penalty != 1.0 {
        for &token in if fields.penalize_prompt == Some(false) { completion } else { ids } {
            adjustments.insert(token, Adjustment { token, penalty, offset: 0.0 });
        }
    }
    let mut counts = BTreeMap::<u32, f32>::new();
    if params.frequency_penalty != 0.0 || params.presence_penalty != 0.0 {
        completion.iter().for_each(|&token| *counts.entry(token).or_default() += 1.0);
    }
    let offset = |count: f32| -params.presence_penalty - params.frequency_penalty * count;
    let repeats = counts.into_iter().map(|(token, count)| (token, offset(count)));
    let early_stops =
        params.stop_tokens.iter().filter(|_| completion.len() < params.min_new_tokens);
    let at_start = fields.begin_suppress_tokens.iter().filter(|_| completion.is_empty());
    let banned = early_stops.chain(fields.suppress_tokens.iter().chain(at_start).flatten());
    let banned = banned.map(|&token| (token, f32::NEG_INFINITY));
    for (token, offset) in repeats.chain(params.logit_bias.iter().copied()).chain(banned) {
        let unchanged = Adjustment { token, penalty: 1.0, offset: 0.0 };
        adjustments.entry(token).or_insert(unchanged).offset += offset;
    }
    adjustments.into_values().collect()
}
