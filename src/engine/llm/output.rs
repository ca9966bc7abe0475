//! What a request has generated so far. Its caller can read it meanwhile, so a stream needs no
//! queue, and it outlasts an abort or a preemption.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use rollflow_kernels::SampledToken;
use tokio::sync::Notify;

use crate::checkpoint::LlmTokenizer;
use crate::error::Result;
use crate::request::{FinishReason, SamplingParams};
use crate::sync::lock;

/// Some tokenizers decode a token differently at the start of a text, so it is decoded after these.
const CONTEXT_TOKENS: usize = 5;

#[derive(Default)]
pub struct SharedOutput {
    samples: Mutex<Vec<CompletionOutput>>,
    has_ended: AtomicBool,
    pub(super) changed: Arc<Notify>,
}

impl SharedOutput {
    pub(super) fn new(num_samples: usize, changed: Arc<Notify>) -> Self {
        let samples = Mutex::new(vec![CompletionOutput::default(); num_samples]);
        Self { samples, has_ended: false.into(), changed }
    }

    pub fn samples(&self) -> MutexGuard<'_, Vec<CompletionOutput>> {
        lock(&self.samples)
    }

    /// Whether nothing more will be written.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    pub(super) fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    /// Ends the unfinished samples where they are. Any thread may call it, even during a batch.
    pub fn abort(&self, why: &str) {
        let mut samples = self.samples();
        self.end();
        for sample in samples.iter_mut().filter(|sample| sample.finish_reason.is_none()) {
            sample.finish_reason = Some(FinishReason::Abort { message: why.to_owned() });
        }
        self.changed.notify_one();
    }
}

#[derive(Clone, Default)]
pub struct CompletionOutput {
    pub tokens: Vec<SampledToken>,
    /// The prompt's tokens after `prompt_start`.
    pub prompt_logprobs: Vec<SampledToken>,
    pub finish_reason: Option<FinishReason>,
    /// Each weight version, and the index of the first token that it made.
    pub versions: Vec<(String, usize)>,
    pub cached_tokens: usize,
    pub preemptions: usize,
    text: String,
    /// How many bytes of the text can no longer become part of a stop string.
    stable_bytes: usize,
    offsets: Option<DecodeOffsets>,
}

/// Indices into a sequence's ids, for incremental detokenization.
#[derive(Clone, Copy)]
struct DecodeOffsets {
    /// Where decoding starts.
    prefix: usize,
    /// The first id whose text has not been taken yet.
    read: usize,
}

impl CompletionOutput {
    /// A copy that has only the tokens from `first` on, and the prompt's if that is all of them.
    pub fn since(&self, first: usize) -> Self {
        Self {
            tokens: self.tokens[first..].to_vec(),
            prompt_logprobs: if first == 0 { self.prompt_logprobs.clone() } else { Vec::new() },
            finish_reason: self.finish_reason.clone(),
            versions: self.versions.clone(),
            text: self.text.clone(),
            ..*self
        }
    }

    /// It only ever grows, by whole characters.
    pub fn text(&self) -> &str {
        if self.finish_reason.is_some() { &self.text } else { &self.text[..self.stable_bytes] }
    }

    /// Adds the text of the last of `ids`, and ends the sample if that is due.
    pub(super) fn detokenize(
        &mut self,
        tokenizer: &LlmTokenizer,
        params: &SamplingParams,
        ids: &[u32],
    ) -> Result<()> {
        let fields = &params.fields;
        let last = ids.len() - 1;
        let is_stop_token = params.special_stop_tokens.contains(&ids[last])
            || (fields.ignore_eos != Some(true) && params.stop_tokens.contains(&ids[last]));
        let trims_stop = fields.no_stop_trim != Some(true);
        let is_full = self.tokens.len() == params.max_new_tokens;
        let first_offsets =
            DecodeOffsets { prefix: last.saturating_sub(CONTEXT_TOKENS), read: last };
        let DecodeOffsets { prefix, read } = *self.offsets.get_or_insert(first_offsets);
        let decode =
            |end| tokenizer.decode(&ids[prefix..end], fields.skip_special_tokens == Some(true));
        let decoded = decode(if is_stop_token && trims_stop { last } else { ids.len() })?;
        if is_stop_token || is_full || !decoded.ends_with(char::REPLACEMENT_CHARACTER) {
            let already_read = decode(read)?;
            let pairs = already_read.chars().zip(decoded.chars());
            let common: usize = pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
            self.text += &decoded[common..];
            let prefix = if common < decoded.len() { read } else { prefix };
            self.offsets = Some(DecodeOffsets { prefix, read: ids.len() });
        }

        let stops = fields.stop.as_deref().unwrap_or_default();
        let unstable = &self.text[self.stable_bytes..];
        let found = stops.iter().filter_map(|stop| Some((unstable.find(stop)?, stop)));
        self.finish_reason = match found.min_by_key(|(start, stop)| start + stop.len()) {
            Some((start, stop)) => {
                let kept_of_stop = if trims_stop { 0 } else { stop.len() };
                self.text.truncate(self.stable_bytes + start + kept_of_stop);
                Some(FinishReason::Stop { matched: stop.as_str().into() })
            }
            None if is_stop_token => Some(FinishReason::Stop { matched: ids[last].into() }),
            None => {
                let could_begin_stop =
                    |&start: &usize| stops.iter().any(|stop| stop.starts_with(&unstable[start..]));
                let mut starts = unstable.char_indices().map(|(start, _)| start);
                self.stable_bytes += starts.find(could_begin_stop).unwrap_or(unstable.len());
                is_full.then_some(FinishReason::Length { length: self.tokens.len() })
            }
        };
        Ok(())
    }
}
