//! The most memory that a request for text holds, from its start until its reply is sent. The KV
//! cache is shared by all requests, and is not counted.

use super::request::TextRequest;
use crate::error::Result;
use crate::memory::{self, Limits};
use crate::request::SamplingParams;
use crate::runner::MAX_SEQUENCES;

/// A sample's output, its sequence and the fixed part of its reply.
const SAMPLE_BYTES: f64 = 1500.0;

/// A token's record and its id, in lists that may have twice the room they need, and its text.
const TOKEN_BYTES: f64 = 160.0;

/// A token in a trajectory's tensors and header, and the copies that those are made through.
const TRAJECTORY_TOKEN_BYTES: f64 = 64.0;

/// A log-probability with its token: as the engine records it, as JSON text, and as a JSON tree.
const RECORDED_SCORE_BYTES: f64 = 16.0;
const WRITTEN_SCORE_BYTES: f64 = 100.0;
const TREE_SCORE_BYTES: f64 = 500.0;

/// A token's id and text in a reply, and its id in a JSON tree.
const WRITTEN_TOKEN_BYTES: f64 = 16.0;
const TREE_TOKEN_BYTES: f64 = 80.0;

/// A biased or suppressed token has an adjustment in each draw of a batch, which has up to this many.
const MAX_DRAWS: f64 = 512.0;
const ADJUSTMENT_BYTES: f64 = 12.0;

/// A token's rows in a grammar's parser.
const PARSED_TOKEN_BYTES: f64 = 256.0;

/// The grammars' matchers, which only sequences that are in a batch have.
fn matcher_bytes(call: &[TextRequest]) -> f64 {
    let samples = call.iter().flat_map(|TextRequest { params, .. }| {
        let parsed = PARSED_TOKEN_BYTES * params.max_new_tokens as f64;
        let bytes = params.grammar.as_ref().map(|grammar| grammar.heap_bytes() as f64 + parsed);
        bytes.into_iter().flat_map(|bytes| std::iter::repeat_n(bytes, params.num_samples()))
    });
    samples.take(MAX_SEQUENCES).sum()
}

/// Refuses a call that can never fit.
pub fn running_bytes(call: &[TextRequest], limits: Limits) -> Result<f64> {
    let bytes = match call {
        [TextRequest { params, is_streamed: false, .. }] => trajectory_bytes(params),
        _ => {
            let mut footprint = JsonFootprint::default();
            call.iter().for_each(|request| footprint.add(&request.params));
            footprint.bytes()
        }
    } + matcher_bytes(call);
    limits.check_bytes(bytes)?;
    if limits.budget_bytes.is_infinite() {
        memory::require(bytes, "the request", "ask for fewer samples or tokens")?;
    }
    Ok(bytes)
}

/// The sequences and the output. Each sample has its own copy of the prompt's ids.
fn decoding_bytes(params: &SamplingParams, draws_per_sample: f64) -> f64 {
    let samples = params.num_samples() as f64;
    let adjusted =
        params.logit_bias.len() + params.fields.suppress_tokens.as_ref().map_or(0, Vec::len);
    let tokens =
        8.0 * params.fields.longest_prompt() as f64 + TOKEN_BYTES * params.max_new_tokens as f64;
    samples * (SAMPLE_BYTES + tokens)
        + (samples * draws_per_sample).min(MAX_DRAWS) * adjusted as f64 * ADJUSTMENT_BYTES
}

fn trajectory_bytes(params: &SamplingParams) -> f64 {
    let new_tokens = params.max_new_tokens as f64;
    decoding_bytes(params, if params.replayed_tokens.is_some() { new_tokens } else { 1.0 })
        + params.num_samples() as f64 * new_tokens * TRAJECTORY_TOKEN_BYTES
        + params.fields.echo_bytes()
}

/// For a route that answers in JSON.
#[derive(Clone, Copy, Default)]
pub struct JsonFootprint {
    held: f64,
    /// Replies are built a sample at a time, so only the largest sample's tree counts.
    largest_tree: f64,
}

impl JsonFootprint {
    /// Adds one prompt of the call.
    pub fn add(&mut self, params: &SamplingParams) {
        let SamplingParams { fields, logprobs, .. } = params;
        let samples = params.num_samples() as f64;
        let prompt_tokens = params.fields.longest_prompt() as f64;
        let new_tokens = params.max_new_tokens as f64;
        let scored_prompt =
            logprobs.prompt_start.map_or(0.0, |start| (prompt_tokens - start as f64).max(0.0));
        let per_token =
            usize::from(logprobs.returns_logprobs) + logprobs.top_count + logprobs.token_ids.len();
        let scores = (new_tokens + scored_prompt) * per_token as f64;
        let tokens = new_tokens + if logprobs.returns_prompt { prompt_tokens } else { 0.0 };
        // Each sample's entry or events repeat the id, and name the string that stopped it.
        let longest_stop = fields.stop.iter().flatten().map(String::len).max().unwrap_or(0);
        let repeated = 2 * (fields.id.as_ref().map_or(0, String::len) + longest_stop);
        self.held += decoding_bytes(params, 1.0)
            + samples * repeated as f64
            + samples * scored_prompt * TOKEN_BYTES
            + samples * scores * (RECORDED_SCORE_BYTES + WRITTEN_SCORE_BYTES)
            + samples * tokens * WRITTEN_TOKEN_BYTES;
        self.largest_tree =
            self.largest_tree.max(scores * TREE_SCORE_BYTES + tokens * TREE_TOKEN_BYTES);
    }

    pub fn bytes(self) -> f64 {
        self.held + self.largest_tree
    }
}
