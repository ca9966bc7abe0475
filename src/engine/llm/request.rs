//! A checked request for text, with the output that it writes to.

use std::sync::Arc;

use tokio::sync::Notify;

use super::output::SharedOutput;
use crate::request::SamplingParams;

/// A call within both of these is over in a few batches, so it need not wait its turn.
const SHORT_NEW_TOKENS: usize = 8;
const SHORT_PROMPT_TOKENS: usize = 1024;

#[derive(Clone)]
pub struct TextRequest {
    pub params: Arc<SamplingParams>,
    pub output: Arc<SharedOutput>,
    /// Whether the caller reads `output` itself. Such a request goes on where it was after a weight
    /// update. A rollout starts again, since a trajectory has one weight version.
    pub is_streamed: bool,
}

impl TextRequest {
    /// Also for a replay.
    pub fn rollout(params: Arc<SamplingParams>) -> Self {
        Self { params, output: Arc::default(), is_streamed: false }
    }

    /// `changed` is notified after every batch that adds to the output.
    pub fn streamed(params: SamplingParams, changed: Arc<Notify>) -> Self {
        let output = Arc::new(SharedOutput::new(params.num_samples(), changed));
        Self { params: Arc::new(params), output, is_streamed: true }
    }
}

/// The tokens of a call that is short. Among short calls, the smallest go first.
pub fn short_size(call: &[TextRequest]) -> Option<usize> {
    let params = || call.iter().map(|request| &request.params);
    let new_tokens: usize =
        params().map(|params| params.num_samples() * params.max_new_tokens.max(1)).sum();
    let prompt_tokens: usize =
        params().flat_map(|params| params.fields.prompt_ids()).map(Vec::len).sum();
    (new_tokens <= SHORT_NEW_TOKENS && prompt_tokens <= SHORT_PROMPT_TOKENS)
        .then_some(new_tokens + prompt_tokens)
}
