//! The most memory that a resolved request for text holds, from its start until its reply is sent.

use super::task::Reports;
use crate::rollout::request::Fields;

/// A sample's record, its sequence and the fixed part of its reply.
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

struct Counts {
    samples: f64,
    prompt_tokens: f64,
    new_tokens: f64,
}

impl Counts {
    fn of(fields: &Fields) -> Self {
        Self {
            samples: fields.seeds.as_ref().map_or(0, Vec::len) as f64,
            prompt_tokens: fields.input_ids.iter().flatten().map(Vec::len).max().unwrap_or(0)
                as f64,
            new_tokens: fields.max_new_tokens.unwrap_or(0) as f64,
        }
    }
}

/// Of the sequences and the transcript. Each sibling has its own copy of the prompt's ids.
fn decoding(fields: &Fields, draws_per_sample: f64) -> f64 {
    let Counts { samples, prompt_tokens, new_tokens } = Counts::of(fields);
    let adjusted = fields.logit_bias.as_ref().map_or(0, |biases| biases.len())
        + fields.suppress_tokens.as_ref().map_or(0, Vec::len);
    samples * (SAMPLE_BYTES + 8.0 * prompt_tokens + TOKEN_BYTES * new_tokens)
        + (samples * draws_per_sample).min(MAX_DRAWS) * adjusted as f64 * ADJUSTMENT_BYTES
}

/// For a rollout or a replay.
pub fn of_trajectory(fields: &Fields, is_replay: bool) -> f64 {
    let Counts { samples, new_tokens, .. } = Counts::of(fields);
    decoding(fields, if is_replay { new_tokens } else { 1.0 })
        + samples * new_tokens * TRAJECTORY_TOKEN_BYTES
        + fields.echo_bytes()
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
    pub fn add(&mut self, fields: &Fields, reports: &Reports) {
        let Counts { samples, prompt_tokens, new_tokens } = Counts::of(fields);
        let scored_prompt =
            reports.prompt_from.map_or(0.0, |from| (prompt_tokens - from as f64).max(0.0));
        let per_token = usize::from(reports.has_log_probs) + reports.top + reports.asked.len();
        let scores = (new_tokens + scored_prompt) * per_token as f64;
        let tokens = new_tokens + if reports.returns_prompt { prompt_tokens } else { 0.0 };
        // Each sample's entry or events repeat the id, and name the string that stopped it.
        let longest_stop = fields.stop.iter().flatten().map(String::len).max().unwrap_or(0);
        let repeated = 2 * (fields.id.as_ref().map_or(0, String::len) + longest_stop);
        self.held += decoding(fields, 1.0)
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
