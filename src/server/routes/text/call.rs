//! A call for text, from its prompts to a reply that may stream.

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::IntoResponse;
use axum::response::Response;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::Notify;

use crate::engine::Order;
use crate::engine::ar::{self, JsonFootprint, Reports, Sample, TextBytes, Transcript, Writing};
use crate::error::Result;
use crate::memory::within_limit;
use crate::pipelines::{DefaultLength, LanguageModel};
use crate::rollout::request::Fields;
use crate::server::{Failure, Scope, body};

/// What a prompt holds beside its fields, in the route and in the engine.
const PROMPT_BYTES: f64 = 2048.0;

/// One prompt of a call, as its route has read it.
pub struct Asked {
    pub fields: Fields,
    pub reports: Reports,
    pub default_length: DefaultLength,
}

/// How a call is to be answered.
pub struct Delivery<F> {
    pub form: F,
    pub streams: bool,
    /// The engine's fields by the route's own names, where those differ.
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
pub struct News<'a> {
    pub language: &'a LanguageModel,
    pub item: &'a Writing,
    /// Among its siblings, and among all of the call's.
    pub row: usize,
    pub index: usize,
    /// A copy, so that the engine never waits for a reply to be written. It has only the unsent tokens.
    pub sample: Sample,
    pub sent: Sent,
}

impl News<'_> {
    pub fn prompt(&self) -> &[u32] {
        prompt_ids(self.item)
    }

    pub fn completion_tokens(&self) -> usize {
        self.sent.tokens + self.sample.drawn.len()
    }
}

fn prompt_ids(item: &Writing) -> &[u32] {
    item.fields.input_ids.iter().flatten().next().map_or(&[], Vec::as_slice)
}

/// The tokens of a whole call.
#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

/// A route's shape of reply. A whole reply is written a sample at a time, so that it is never one tree.
pub trait Form: Send + Sync + 'static {
    /// The text that goes before and after the samples' entries.
    fn frame(&self, first: &News, usage: &Usage) -> [String; 2];

    fn entry(&self, news: &News) -> Result<String>;

    /// Whether each event holds all of its sample so far.
    fn is_cumulative(&self) -> bool {
        false
    }

    /// What goes before a sample's first event.
    fn opening(&self, _news: &News) -> Option<String> {
        None
    }

    fn event(&self, news: &News) -> Result<String>;

    fn last_event(&self, _first: &News, _usage: &Usage) -> Option<String> {
        None
    }
}

struct Call<F> {
    language: Arc<LanguageModel>,
    items: Vec<Writing>,
    form: F,
}

impl<F: Form> Call<F> {
    fn samples(&self) -> impl Iterator<Item = (usize, (&Writing, usize))> {
        self.items
            .iter()
            .flat_map(|item| (0..item.fields.group_size()).map(move |row| (item, row)))
            .enumerate()
    }

    fn news<'a>(&'a self, item: &'a Writing, row: usize, index: usize, sent: Sent) -> News<'a> {
        let sample = item.transcript.samples()[row].since(sent.tokens);
        News { language: &self.language, item, row, index, sample, sent }
    }

    fn first(&self) -> News<'_> {
        self.news(&self.items[0], 0, 0, Sent::default())
    }

    fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        for item in &self.items {
            let samples = item.transcript.samples();
            usage.prompt += prompt_ids(item).len();
            usage.cached += samples[0].cached_tokens;
            usage.completion += samples.iter().map(|sample| sample.drawn.len()).sum::<usize>();
        }
        usage
    }

    fn whole(&self, scope: &Scope) -> Result<Vec<Vec<u8>>> {
        let frame = self.form.frame(&self.first(), &self.usage());
        let entries = self.samples().map(|(index, (item, row))| {
            self.form.entry(&self.news(item, row, index, Sent::default()))
        });
        body::json_list(scope, frame, entries)
    }

    fn events(&self, scope: &Scope, all_sent: &mut [Sent], is_last: bool) -> Result<Vec<Event>> {
        let event = |json: String| Event::default().data(json);
        let mut length = 0;
        let mut events = Vec::new();
        for ((index, (item, row)), sent) in self.samples().zip(all_sent) {
            let has_news = {
                let sample = &item.transcript.samples()[row];
                sample.drawn.len() != sent.tokens || sample.finish.is_some() != sent.has_ended
            };
            if has_news {
                let news = self.news(
                    item,
                    row,
                    index,
                    if self.form.is_cumulative() { Sent::default() } else { *sent },
                );
                events.extend(self.form.opening(&news).filter(|_| sent.tokens == 0).map(event));
                let json = self.form.event(&news)?;
                length += json.len();
                scope.cover_reply(length)?;
                events.push(event(json));
                *sent = Sent {
                    tokens: news.completion_tokens(),
                    bytes: news.sample.text().len(),
                    has_ended: news.sample.finish.is_some(),
                };
            }
        }
        if is_last {
            events.extend(self.form.last_event(&self.first(), &self.usage()).map(event));
            events.push(done());
        }
        Ok(events)
    }

    /// A call that is aborted keeps its tokens so far.
    async fn run(&self, scope: &Scope) -> Result<(), Failure> {
        let Err(failure) = scope.run(Order::Write(self.items.clone())).await else { return Ok(()) };
        let Some(message) = failure.abortion() else { return Err(failure) };
        self.items.iter().for_each(|item| item.transcript.abort(message));
        Ok(())
    }
}

fn done() -> Event {
    Event::default().data("[DONE]")
}

/// Makes the prompts one at a time, so that a call that cannot fit is refused before it has been built.
fn prepare(
    scope: &Scope,
    prompts: impl Iterator<Item = Result<Asked, Failure>>,
    changed: &Arc<Notify>,
) -> Result<Vec<Writing>, Failure> {
    let (language, limits) = (scope.app.language()?, scope.app.service()?.limits());
    let mut footprint = JsonFootprint::default();
    let mut samples = 0.0;
    let mut items = Vec::new();
    for prompt in prompts {
        let Asked { fields, reports, default_length } = prompt?;
        samples += fields.group_size() as f64;
        within_limit("samples", samples, "max_rows", limits.rows as f64)?;
        let fields = ar::resolve(language, limits, fields, default_length)?;
        reports.check(language, &fields)?;
        footprint.add(&fields, &reports);
        limits.check_bytes(footprint.bytes())?;
        let records =
            fields.group_size() * size_of::<Sample>() + 2 * size_of_val(&reports.asked[..]);
        scope.reserve(PROMPT_BYTES + fields.heap_bytes() + records as f64)?;
        let transcript = Arc::new(Transcript::new(fields.group_size(), changed.clone()));
        items.push(Writing { fields: Arc::new(fields), reports, transcript });
    }
    Ok(items)
}

/// `prompts` owns the parsed body, and is read on a worker thread.
pub async fn answer<F: Form>(
    scope: Scope,
    prompts: impl Iterator<Item = Result<Asked, Failure>> + Send + 'static,
    text: TextBytes,
    delivery: Delivery<F>,
) -> Result<Response, Failure> {
    let Delivery { form, streams, mut names } = delivery;
    names.extend([("samples_per_prompt", "n"), ("max_rows", "n"), ("lora", "lora_path")]);
    let reports = ["top_logprobs_num", "token_ids_logprob", "logprob_start_len"];
    names.extend(Fields::NAMES.iter().chain(&reports).map(|&name| (name, name)));
    let changed = Arc::new(Notify::new());
    let told = changed.clone();
    let language = scope.app.language()?.clone();
    let items = scope.compute(text.tokenizing_bytes(&language), move |scope| {
        let body_bytes = scope.reserved();
        prepare(scope, prompts, &told).inspect(|_| scope.release(body_bytes))
    });
    let items = items.await.map_err(|failure| failure.translated(&names))?;
    let call = Arc::new(Call { language, items, form });
    let running = Box::pin({
        let (call, scope) = (call.clone(), scope.clone());
        async move { call.run(&scope).await.map_err(|failure| failure.translated(&names)) }
    });
    if !streams {
        running.await?;
        return Ok(body::streamed(
            "application/json",
            scope.compute(0.0, move |scope| call.whole(scope)).await?,
        ));
    }

    // A slow reader gets fewer and larger events, so nothing queues up for it.
    let start = Some((running, vec![Sent::default(); call.samples().count()]));
    let mut batches = Box::pin(stream::unfold(start, move |state| {
        let (call, changed, scope) = (call.clone(), changed.clone(), scope.clone());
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
    }));
    // The reply begins with the first event, so that a bad request still gets its status.
    let first = batches.next().await.transpose()?.unwrap_or_default();
    let later = batches.map(|batch| {
        batch.unwrap_or_else(|failure| {
            vec![Event::default().data(json!(failure).to_string()), done()]
        })
    });
    let events = stream::iter([first]).chain(later).flat_map(stream::iter);
    Ok(Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default()).into_response())
}
