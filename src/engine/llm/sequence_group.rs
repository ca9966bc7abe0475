//! The sequences of one request for text, and what each batch adds to its output.

use std::time::Instant;

use rollflow_kernels::{Choice, SampleRequest, SampledToken};
use sha2::{Digest, Sha256};

use super::output::CompletionOutput;
use super::request::TextRequest;
use super::sampler;
use super::sequence::Sequence;
use crate::checkpoint::LlmTokenizer;
use crate::engine::policy::Policy;
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt::CancelFlag;
use crate::request::{Completion, FinishReason, RequestOutput, ScoredToken, token_tensors};
use crate::structured_output::GrammarMatcher;

pub struct SequenceGroup {
    request: TextRequest,
    pub policy: Policy,
    pub sequences: Vec<Sequence>,
    pub cancelled: CancelFlag,
    start: Instant,
    pub result: Option<Result<RequestOutput>>,
}

impl SequenceGroup {
    pub fn start(request: TextRequest, policy: Result<Policy>, cancelled: CancelFlag) -> Self {
        let (sequences, policy, result) = match policy {
            Ok(policy) => (remaining_sequences(&request, &policy), policy, None),
            Err(error) => (Vec::new(), Policy::default(), Some(Err(error))),
        };
        Self { request, policy, sequences, cancelled, start: Instant::now(), result }
    }

    pub fn count_preemption(&self, index: usize) {
        let samples = &mut self.request.output.samples()[self.sequences[index].rows.clone()];
        samples.iter_mut().for_each(|sample| sample.preemptions += 1);
    }

    pub fn count_cached_tokens(&self, index: usize, tokens: usize) {
        let sequence = &self.sequences[index];
        let samples = &mut self.request.output.samples()[sequence.rows.clone()];
        for sample in samples.iter_mut().filter(|sample| sample.tokens.is_empty()) {
            sample.cached_tokens = sequence.num_computed.min(sample.cached_tokens + tokens);
        }
    }

    /// What is to be scored or sampled at a sequence's next `count` positions. Each draw's `row` is
    /// its position among those.
    pub fn draws(&self, index: usize, count: usize) -> Vec<SampleRequest> {
        let params = &self.request.params;
        let Sequence { rows, ids, prompt_len, unscored, samples_next, num_computed, .. } =
            &self.sequences[index];
        let scored = unscored.start..unscored.end.min(num_computed + count + 1);
        let score = |position: usize| SampleRequest {
            row: position - 1 - num_computed,
            ..sampler::draw(params, &ids[..position], *prompt_len, Choice::Given(ids[position]))
        };
        let mut draws: Vec<SampleRequest> = scored.map(score).collect();
        if *samples_next && num_computed + count == ids.len() {
            // The samples share the adjustments, which may be a vocabulary long.
            let next = sampler::draw(params, ids, *prompt_len, Choice::Greedy);
            let choice = |row| sampler::choice(params, row, ids.len() - prompt_len);
            draws.extend(rows.clone().map(|row| SampleRequest {
                row: count - 1,
                choice: choice(row),
                ..next.clone()
            }));
        }
        draws
    }

    /// Records the results of a sequence's [`draws`](Self::draws), once it has advanced. A sequence
    /// that stood for several samples forks here, and the new ones are put after it.
    pub fn record(
        &mut self,
        tokenizer: &LlmTokenizer,
        index: usize,
        sampled: Vec<SampledToken>,
    ) -> Result<()> {
        if sampled.iter().any(|sampled| !sampled.log_prob.is_finite()) {
            let message = "a log-probability came to NaN or infinity";
            return Err(Error::new(ErrorKind::Overflow, message));
        }
        let TextRequest { params, output, .. } = &self.request;
        let mut samples = output.samples();
        // Its client may have been answered already.
        if output.has_ended() {
            return Ok(());
        }
        let sequence = &mut self.sequences[index];
        let mut sampled = sampled.into_iter();
        while !sequence.unscored.is_empty()
            && sequence.unscored.start <= sequence.num_computed
            && let Some(score) = sampled.next()
        {
            for sample in &mut samples[sequence.rows.clone()] {
                let is_replay = params.replayed_tokens.is_some();
                if is_replay { &mut sample.tokens } else { &mut sample.prompt_logprobs }
                    .push(score.clone());
            }
            sequence.unscored.start += 1;
        }
        if sampled.len() == 0 {
            return Ok(());
        }
        let rows = sequence.rows.clone();
        let forks = vec![sequence.clone(); sampled.len() - 1];
        self.sequences.splice(index + 1..index + 1, forks);
        let version = &self.policy.provenance.weight_version;
        for ((row, sequence), token) in rows.zip(&mut self.sequences[index..]).zip(sampled) {
            let sample = &mut samples[row];
            if sample.versions.last().is_none_or(|(last, _)| last != version) {
                sample.versions.push((version.clone(), sample.tokens.len()));
            }
            sequence.ids.push(token.token);
            sample.tokens.push(token);
            sample.detokenize(tokenizer, params, &sequence.ids)?;
            sequence.rows = row..row + 1;
            sequence.samples_next = sample.finish_reason.is_none();
        }
        output.changed.notify_one();
        Ok(())
    }

    /// Drops the sequences that are done. Once all are, the group has its result.
    pub fn drop_finished(&mut self) {
        let output = &self.request.output;
        if self.result.is_some() {
            return self.sequences.clear();
        }
        if self.request.is_streamed && output.has_ended() {
            self.sequences.clear();
        }
        for done in self.sequences.extract_if(.., |sequence| sequence.is_done()) {
            for sample in &mut output.samples()[done.rows] {
                let length = sample.tokens.len();
                sample.finish_reason.get_or_insert(FinishReason::Length { length });
            }
        }
        if self.sequences.is_empty() {
            output.end();
            self.result = Some(self.final_output());
        }
    }

    fn final_output(&self) -> Result<RequestOutput> {
        if self.request.is_streamed {
            return Ok(RequestOutput::default());
        }
        let samples = self.request.output.samples();
        let scored = |sampled: &SampledToken| ScoredToken {
            token: sampled.token,
            log_prob: sampled.log_prob,
        };
        let rows: Vec<_> =
            samples.iter().map(|sample| sample.tokens.iter().map(scored).collect()).collect();
        let completion = |sample: &CompletionOutput| {
            let finish_reason = sample.finish_reason.clone()?;
            Some(Completion { text: sample.text().to_owned(), finish_reason })
        };
        Ok(RequestOutput {
            provenance: self.policy.provenance.clone(),
            tensors: token_tensors(&rows, self.request.params.max_new_tokens)?,
            completions: samples.iter().map(completion).collect(),
            timings: [("generate".to_owned(), self.start.elapsed().as_secs_f64())].into(),
            ..RequestOutput::default()
        })
    }
}

/// The work that is left, given what the request's output already has.
fn remaining_sequences(request: &TextRequest, policy: &Policy) -> Vec<Sequence> {
    let params = &request.params;
    let group_size = params.fields.group_size();
    let mut samples = request.output.samples();
    if !request.is_streamed {
        *samples = vec![CompletionOutput::default(); params.num_samples()];
    }
    let compute_dtype = policy.provenance.engine.compute_dtype();
    let policy_hash = Sha256::digest(format!("{compute_dtype:?} {}", policy.cache_key)).into();
    let mut sequences: Vec<Sequence> = Vec::new();
    let samples = samples.iter_mut().enumerate();
    for (row, sample) in samples.filter(|(_, sample)| sample.finish_reason.is_none()) {
        let replayed = params.replayed_tokens.as_ref().map(|rows| &rows[row]);
        let is_fresh = sample.tokens.is_empty() && replayed.is_none();
        if is_fresh {
            // Any that it has may be from other weights.
            sample.prompt_logprobs.clear();
        }
        sample.preemptions += usize::from(!sample.tokens.is_empty());
        let joins_group = is_fresh && !row.is_multiple_of(group_size);
        if joins_group && let Some(shared) = sequences.last_mut() {
            shared.rows.end += 1;
            continue;
        }
        let prompt = &params.fields.prompt_ids()[row / group_size];
        let mut sequence = Sequence::new(row, prompt.clone(), policy_hash);
        sequence.matcher = params.grammar.clone().map(GrammarMatcher::new);
        sequence.ids.extend(replayed.into_iter().flatten());
        sequence.unscored = match params.logprobs.prompt_start.filter(|_| is_fresh) {
            Some(start) => start.saturating_add(1).min(prompt.len())..prompt.len(),
            None => prompt.len()..sequence.ids.len(),
        };
        sequence.ids.extend(sample.tokens.iter().map(|sampled| sampled.token));
        sequence.samples_next = replayed.is_none() && params.max_new_tokens > 0;
        sequences.push(sequence);
    }
    sequences
}
