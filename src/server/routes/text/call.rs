//! A call for text, from its prompts to a reply that may stream.

use std::collections::HashSet;
use std::sync::Arc;

use axum::response::Response;
use axum::response::sse::Event;
use futures_util::stream;
use serde_json::json;
use tokio::sync::Notify;

use crate::engine::EngineRequest;
use crate::engine::llm::{CompletionOutput, JsonFootprint, TextRequest};
use crate::error::Result;
use crate::memory::within_limit;
use crate::pipelines::LanguageModel;
use crate::request::{RawRequest, SamplingParams, TextBytes};
use crate::server::body::{self, Reply};
use crate::server::{Failure, Scope};

/// What a prompt holds beside its fields, in the route and in the engine.
const PROMPT_BYTES: f64 = 2048.0;

/// How a call is to be answered.
pub struct Delivery<F> {
    pub format: F,
    pub streams: bool,
    /// A rollout's fields, with the route's names for them where those differ.
    pub names: Vec<(&'static str, &'static str)>,
}

/// How much of a sample its client has been sent.
#[derive(Clone, Copy, Default)]
pub struct Sent {
    pub tokens: usize,
    pub bytes: usize,
    has_ended: bool,
}

/// A sample of a call, of which `sent` has gone out already.
pub struct SampleUpdate<'a> {
    pub language: &'a LanguageModel,
    pub request: &'a TextRequest,
    /// The sample's index among those of its prompt.
    pub row: usize,
    /// The sample's index among those of the whole call.
    pub index: usize,
    /// A copy, so that the engine never waits for a reply to be written. It has only the unsent tokens.
    pub sample: CompletionOutput,
    pub sent: Sent,
}

impl SampleUpdate<'_> {
    pub fn prompt(&self) -> &[u32] {
        prompt_ids(self.request)
    }

    pub fn completion_tokens(&self) -> usize {
        self.sent.tokens + self.sample.tokens.len()
    }
}

fn prompt_ids(request: &TextRequest) -> &[u32] {
    &request.params.fields.prompt_ids()[0]
}

/// The tokens of a whole call.
#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

/// A route's shape of reply. A whole reply is written a sample at a time, so that it is never one tree.
pub trait ReplyFormat: Send + Sync + 'static {
    /// The text that goes before and after the samples' entries.
    fn frame(&self, first: &SampleUpdate, usage: &Usage) -> [String; 2];

    fn entry(&self, update: &SampleUpdate) -> Result<String>;

    /// Whether each event holds all of its sample so far.
    fn is_cumulative(&self) -> bool {
        false
    }

    /// What goes before a sample's first event.
    fn opening(&self, _update: &SampleUpdate) -> Option<String> {
        None
    }

    fn event(&self, update: &SampleUpdate) -> Result<String>;

    fn last_event(&self, _first: &SampleUpdate, _usage: &Usage) -> Option<String> {
        None
    }
}

/// A request, and a row of its group.
type Sample<'a> = (&'a TextRequest, usize);

struct Call<F> {
    language: Arc<LanguageModel>,
    requests: Vec<TextRequest>,
    format: F,
}

impl<F: ReplyFormat> Call<F> {
    /// Every sample of the call, numbered.
    fn samples(&self) -> impl Iterator<Item = (usize, Sample<'_>)> {
        let samples = self.requests.iter().flat_map(|request| {
            (0..request.params.fields.group_size()).map(move |row| (request, row))
        });
        samples.enumerate()
    }

    fn update<'a>(
        &'a self,
        index: usize,
        (request, row): Sample<'a>,
        sent: Sent,
    ) -> SampleUpdate<'a> {
        let sample = request.output.samples()[row].since(sent.tokens);
        SampleUpdate { language: &self.language, request, row, index, sample, sent }
    }

    fn first(&self) -> SampleUpdate<'_> {
        self.update(0, (&self.requests[0], 0), Sent::default())
    }

    fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for request in &self.requests {
            let samples = request.output.samples();
            usage.prompt += prompt_ids(request).len();
            usage.cached += samples[0].cached_tokens;
            usage.completion += samples.iter().map(|sample| sample.tokens.len()).sum::<usize>();
        }
        usage
    }

    fn whole(&self, scope: &Scope) -> Result<Vec<Vec<u8>>> {
        let frame = self.format.frame(&self.first(), &self.usage());
        let updates =
            self.samples().map(|(index, sample)| self.update(index, sample, Sent::default()));
        body::json_list(scope, frame, updates.map(|update| self.format.entry(&update)))
    }

    fn events(&self, scope: &Scope, all_sent: &mut [Sent], is_last: bool) -> Result<Vec<Event>> {
        let event = |json: String| Event::default().data(json);
        let mut length = 0;
        let mut events = Vec::new();
        for ((index, (request, row)), sent) in self.samples().zip(all_sent) {
            let has_update = {
                let sample = &request.output.samples()[row];
                sample.tokens.len() != sent.tokens
                    || sample.finish_reason.is_some() != sent.has_ended
            };
            if has_update {
                let since = if self.format.is_cumulative() { Sent::default() } else { *sent };
                let update = self.update(index, (request, row), since);
                events.extend(self.format.opening(&update).filter(|_| sent.tokens == 0).map(event));
                let json = self.format.event(&update)?;
                length += json.len();
                scope.cover_reply(length)?;
                events.push(event(json));
                *sent = Sent {
                    tokens: update.completion_tokens(),
                    bytes: update.sample.text().len(),
                    has_ended: update.sample.finish_reason.is_some(),
                };
            }
        }
        if is_last {
            events.extend(self.format.last_event(&self.first(), &self.usage()).map(event));
            events.push(done());
        }
        Ok(events)
    }

    /// A call that is aborted keeps its tokens so far.
    async fn run(&self, scope: &Scope) -> Result<(), Failure> {
        let Err(failure) = scope.run(EngineRequest::Text(self.requests.clone())).await else {
            return Ok(());
        };
        let Some(message) = failure.abort_message() else { return Err(failure) };
        self.requests.iter().for_each(|request| request.output.abort(message));
        Ok(())
    }
}

fn done() -> Event {
    Event::default().data("[DONE]")
}

/// Checks the prompts one at a time, so that a call that cannot fit is refused before it has been built.
fn check_prompts(
    scope: &Scope,
    prompts: impl Iterator<Item = Result<RawRequest, Failure>>,
    changed: &Arc<Notify>,
) -> Result<Vec<TextRequest>, Failure> {
    let language = scope.app.language()?;
    let limits = scope.app.engine()?.limits;
    let mut footprint = JsonFootprint::default();
    let mut samples = 0.0;
    let mut requests = Vec::new();
    let mut grammars = HashSet::new();
    for prompt in prompts {
        let prompt = prompt?;
        samples += prompt.fields.group_size() as f64;
        within_limit("samples", samples, "max_rows", limits.rows as f64)
            .map_err(|error| error.for_field("n"))?;
        let params = SamplingParams::check(language, limits, prompt)?;
        footprint.add(&params);
        limits.check_bytes(footprint.bytes())?;
        let lists = params.num_samples() * size_of::<CompletionOutput>()
            + size_of_val(&params.logprobs.token_ids[..])
            + size_of_val(&params.logit_bias[..]);
        // The prompts of a call mostly have the same grammar, which is compiled once.
        let grammar =
            params.grammar.as_ref().filter(|grammar| grammars.insert(Arc::as_ptr(grammar)));
        let grammar_bytes = grammar.map_or(0, |grammar| grammar.heap_bytes());
        scope
            .reserve(PROMPT_BYTES + params.fields.heap_bytes() + (lists + grammar_bytes) as f64)?;
        requests.push(TextRequest::streamed(params, changed.clone()));
    }
    Ok(requests)
}

/// `prompts` owns the parsed body, and is read on a worker thread.
pub async fn answer<F: ReplyFormat>(
    scope: Scope,
    prompts: impl Iterator<Item = Result<RawRequest, Failure>> + Send + 'static,
    text: TextBytes,
    delivery: Delivery<F>,
) -> Reply<Response> {
    let Delivery { format, streams, mut names } = delivery;
    names.extend([("id", "rid"), ("samples_per_prompt", "n"), ("lora", "lora_path")]);
    let changed = Arc::new(Notify::new());
    let notify = changed.clone();
    let language = scope.app.language()?.clone();
    let requests = scope.compute(text.prompt_scratch_bytes(&language), move |scope| {
        let body_bytes = scope.reserved();
        check_prompts(scope, prompts, &notify).inspect(|_| scope.release(body_bytes))
    });
    let requests = requests.await.map_err(|failure| failure.renaming(&names))?;
    let call = Arc::new(Call { language, requests, format });
    let running = Box::pin({
        let call = call.clone();
        let scope = scope.clone();
        async move { call.run(&scope).await.map_err(|failure| failure.renaming(&names)) }
    });
    if !streams {
        running.await?;
        let pieces = scope.compute(0.0, move |scope| call.whole(scope)).await?;
        return Ok(body::streamed("application/json", pieces));
    }

    // A slow reader gets fewer and larger events, so nothing queues up for it.
    let start = Some((running, vec![Sent::default(); call.samples().count()]));
    let batches = stream::unfold(start, move |state| {
        let call = call.clone();
        let changed = changed.clone();
        let scope = scope.clone();
        async move {
            let (mut running, mut sent) = state?;
            let is_last = tokio::select! {
                biased;
                ended = &mut running => ended.map(|()| true),
                () = changed.notified() => Ok(false),
            };
            let is_last = match is_last {
                Ok(is_last) => is_last,
                Err(failure) => return Some((Err(failure), None)),
            };
            let events = scope.compute(0.0, move |scope| {
                call.events(scope, &mut sent, is_last).map(|events| (events, sent))
            });
            Some(match events.await {
                Ok((events, sent)) => (Ok(events), (!is_last).then_some((running, sent))),
                Err(failure) => (Err(failure), None),
            })
        }
    });
    let on_failure = |failure| vec![Event::default().data(json!(failure).to_string()), done()];
    body::event_stream(batches, on_failure).await
}
