//! A language model's routes, and what they share: sampling fields, and replies that may stream.

mod choices;
pub mod generate;
pub mod openai;
pub mod tokens;

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::Notify;
use utoipa::ToSchema;

use crate::engine::Order;
use crate::engine::ar::{self, Reports, Sample, Transcript, Writing};
use crate::error::Result;
use crate::memory::within_limit;
use crate::pipelines::Language;
use crate::rollout::request::{Fields, Lora};
use crate::rollout::tokens::Finish;
use crate::server::{App, Failure, body, off_thread};

/// One value, or one for each prompt.
#[derive(Clone, Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected the text, number or token ids (from 0) that /openapi.json names, or a list of them"
)]
pub enum Each<T> {
    Listed(Vec<T>),
    One(T),
}

impl<T: Clone> Each<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::Listed(all) => all,
            Self::One(one) => vec![one],
        }
    }
}

/// Declares a body that has the sampling fields after its own.
macro_rules! sampling_body {
    ($name:ident { $($own:tt)* }) => {
        #[derive(Clone, Default, serde::Deserialize, utoipa::ToSchema)]
        pub struct $name {
            $($own)*
            n: Option<usize>,
            temperature: Option<f64>,
            top_k: Option<i64>,
            top_p: Option<f64>,
            min_p: Option<f64>,
            frequency_penalty: Option<f64>,
            presence_penalty: Option<f64>,
            repetition_penalty: Option<f64>,
            logit_bias: Option<std::collections::BTreeMap<String, f64>>,
            stop: Option<Each<String>>,
            stop_token_ids: Option<Vec<u32>>,
            ignore_eos: Option<bool>,
            no_stop_trim: Option<bool>,
            skip_special_tokens: Option<bool>,
            #[serde(flatten)]
            #[schema(ignore)]
            rest: serde_json::Map<String, serde_json::Value>,
        }

        impl $name {
            fn sampling(&self) -> Result<crate::rollout::request::Fields, Failure> {
                super::check_rest(&self.rest)?;
                Ok(crate::rollout::request::Fields {
                    samples_per_prompt: self.n,
                    temperature: self.temperature,
                    top_k: self.top_k,
                    top_p: self.top_p,
                    min_p: self.min_p,
                    frequency_penalty: self.frequency_penalty,
                    presence_penalty: self.presence_penalty,
                    repetition_penalty: self.repetition_penalty,
                    logit_bias: self.logit_bias.clone(),
                    stop: self.stop.clone().map(Each::into_vec),
                    stop_token_ids: self.stop_token_ids.clone(),
                    ignore_eos: self.ignore_eos,
                    no_stop_trim: self.no_stop_trim,
                    skip_special_tokens: self.skip_special_tokens,
                    ..Default::default()
                })
            }
        }
    };
}
use sampling_body;

/// Fields that cannot change a result here.
const WITHOUT_EFFECT: [&str; 13] = [
    "user",
    "metadata",
    "service_tier",
    "parallel_tool_calls",
    "safety_identifier",
    "prompt_cache_key",
    "spaces_between_special_tokens",
    "stream_interval",
    "log_metrics",
    "priority",
    "routing_key",
    // sglang-router adds these to every chat. SGLang too heeds them only with a reasoning parser.
    "separate_reasoning",
    "stream_reasoning",
];

/// Any other field passes only if it asks for nothing.
fn check_rest(rest: &Map<String, Value>) -> Result<(), Failure> {
    let asks = |(name, value): &(&String, &Value)| {
        let harmless = match name.as_str() {
            "response_format" => json!({"type": "text"}),
            "tool_choice" => json!("none"),
            "best_of" => json!(1),
            _ => json!(""),
        };
        !WITHOUT_EFFECT.contains(&name.as_str())
            && ![json!(null), json!(false), json!([]), json!({}), harmless].contains(value)
    };
    rest.iter()
        .find(asks)
        .map_or(Ok(()), |(name, _)| Err(Failure::of_field(name, "is not supported")))
}

/// These routes name an adapter that has been loaded.
fn adapter(name: Option<&str>) -> Option<Vec<Lora>> {
    name.map(|name| vec![Lora { name: name.to_owned(), scale: 1.0 }])
}

/// One prompt of a call, with its samples.
struct Item {
    fields: Fields,
    reports: Reports,
    transcript: Arc<Transcript>,
}

impl Item {
    fn prompt(&self) -> &[u32] {
        self.fields.input_ids.iter().flatten().next().map_or(&[], Vec::as_slice)
    }

    /// A copy, so that the engine never waits for a reply to be written.
    fn sample(&self, row: usize) -> Sample {
        self.transcript.samples()[row].clone()
    }

    /// How many tokens a sample has, and whether it has ended.
    fn progress(&self, row: usize) -> (usize, bool) {
        let sample = &self.transcript.samples()[row];
        (sample.drawn.len(), sample.finish.is_some())
    }
}

/// How much of a sample its client has been sent.
#[derive(Clone, Copy, Default)]
struct Sent {
    tokens: usize,
    bytes: usize,
    has_ended: bool,
}

/// A sample of a call, of which `sent` has gone out already.
struct News<'a> {
    language: &'a Language,
    item: &'a Item,
    /// Among its siblings, and among all of the call's.
    row: usize,
    index: usize,
    sample: Sample,
    sent: Sent,
}

/// A route's shape of reply.
trait Form: Send + Sync + 'static {
    fn whole(&self, all: &[News]) -> Result<Value>;

    /// What goes before a sample's first event.
    fn opening(&self, _news: &News) -> Option<Value> {
        None
    }

    fn event(&self, news: &News) -> Result<Value>;

    fn last_event(&self, _all: &[News]) -> Option<Value> {
        None
    }
}

struct Call<F> {
    language: Arc<Language>,
    items: Vec<Item>,
    form: F,
}

impl<F: Form> Call<F> {
    fn samples(&self) -> impl Iterator<Item = (usize, (&Item, usize))> {
        self.items
            .iter()
            .flat_map(|item| (0..item.fields.group_size()).map(move |row| (item, row)))
            .enumerate()
    }

    fn all(&self) -> Vec<News<'_>> {
        let news = |(index, (item, row))| self.news(item, row, index, Sent::default());
        self.samples().map(news).collect()
    }

    fn news<'a>(&'a self, item: &'a Item, row: usize, index: usize, sent: Sent) -> News<'a> {
        News { language: &self.language, item, row, index, sample: item.sample(row), sent }
    }

    fn events(&self, sent: &mut [Sent], is_last: bool) -> Result<Vec<String>> {
        let mut events = Vec::new();
        for ((index, (item, row)), sent) in self.samples().zip(sent) {
            if item.progress(row) != (sent.tokens, sent.has_ended) {
                let news = self.news(item, row, index, *sent);
                events.extend(
                    self.form
                        .opening(&news)
                        .filter(|_| sent.tokens == 0)
                        .map(|own| own.to_string()),
                );
                events.push(self.form.event(&news)?.to_string());
                let sample = news.sample;
                *sent = Sent {
                    tokens: sample.drawn.len(),
                    bytes: sample.text().len(),
                    has_ended: sample.finish.is_some(),
                };
            }
        }
        if is_last {
            events.extend(self.form.last_event(&self.all()).map(|own| own.to_string()));
            events.push("[DONE]".to_owned());
        }
        Ok(events)
    }

    /// Each prompt is a request of its own. One that is aborted keeps its tokens so far.
    async fn run(&self, app: &App) -> Result<(), Failure> {
        let run = async |Item { fields, reports, transcript }: &Item| {
            let writing = Writing {
                fields: fields.clone(),
                reports: reports.clone(),
                transcript: transcript.clone(),
            };
            let Err(failure) = app.run(Order::Write(writing)).await else { return Ok(()) };
            let Some(message) = failure.abortion() else { return Err(failure) };
            for sample in transcript.samples().iter_mut() {
                sample.finish.get_or_insert_with(|| Finish::Abort { message: message.to_owned() });
            }
            Ok(())
        };
        try_join_all(self.items.iter().map(run).collect::<Vec<_>>()).await.map(drop)
    }
}

/// What a route has made of its body.
struct Asked<F> {
    prompts: Vec<(Fields, Reports)>,
    usual_new_tokens: usize,
    streams: bool,
    form: F,
    /// The engine's fields by the route's own names, where those differ.
    names: Vec<(&'static str, &'static str)>,
}

async fn answer<F: Form>(app: Arc<App>, asked: Asked<F>) -> Result<Response, Failure> {
    let Asked { prompts, usual_new_tokens, streams, form, mut names } = asked;
    names.extend([("samples_per_prompt", "n"), ("max_rows", "n"), ("lora", "lora_path")]);
    names.extend(
        Fields::NAMES
            .iter()
            .chain(&["top_logprobs_num", "token_ids_logprob", "logprob_start_len"])
            .map(|&name| (name, name)),
    );
    let (language, limits, changed) =
        (app.language()?.clone(), app.service()?.limits(), Arc::new(Notify::new()));
    let rows: f64 = prompts.iter().map(|(fields, _)| fields.group_size() as f64).sum();
    within_limit("samples", rows, "max_rows", limits.rows as f64)?;
    let told = changed.clone();
    let prepare = move || {
        let mut bytes = 0.0;
        let item = |(fields, reports): (Fields, Reports)| {
            let fields = ar::resolve(&language, limits, fields, usual_new_tokens)?;
            reports.check(&language, &fields)?;
            bytes += reports.bytes(&fields);
            limits.check_bytes(bytes)?;
            Ok(Item {
                transcript: Transcript::new(fields.group_size(), told.clone()).into(),
                fields,
                reports,
            })
        };
        Ok(Arc::new(Call {
            items: prompts.into_iter().map(item).collect::<Result<_>>()?,
            language,
            form,
        }))
    };
    let call =
        off_thread(prepare).await.map_err(|error| Failure::from(error).translated(&names))?;
    let (own_app, own_call) = (app.clone(), call.clone());
    let running = Box::pin(async move {
        own_call.run(&own_app).await.map_err(|failure| failure.translated(&names))
    });
    if !streams {
        running.await?;
        let reply =
            off_thread(move || Ok(call.form.whole(&call.all())?.to_string().into_bytes())).await?;
        return Ok(body::streamed(&app, "application/json", vec![reply]));
    }

    // A slow reader gets fewer and larger events, so nothing queues up for it.
    let start = Some((running, vec![Sent::default(); rows as usize]));
    let mut batches = Box::pin(stream::unfold(start, move |state| {
        let (call, changed) = (call.clone(), changed.clone());
        async move {
            let (mut running, mut sent) = state?;
            let is_last = tokio::select! {
                biased;
                ended = &mut running => ended.map(|()| true),
                () = changed.notified() => Ok(false),
            };
            let made = async {
                let is_last = is_last?;
                Ok::<_, Failure>((
                    is_last,
                    off_thread(move || Ok((call.events(&mut sent, is_last)?, sent))).await?,
                ))
            };
            Some(match made.await {
                Ok((is_last, (events, sent))) => {
                    (Ok(events), (!is_last).then_some((running, sent)))
                }
                Err(failure) => (Err(failure), None),
            })
        }
    }));
    // The reply begins with the first event, so that a bad request still gets its status.
    let first = batches.next().await.transpose()?.unwrap_or_default();
    let later = batches.map(|batch| {
        batch.unwrap_or_else(|failure| vec![json!(failure).to_string(), "[DONE]".to_owned()])
    });
    let events = stream::iter([first]).chain(later).flat_map(stream::iter);
    Ok(Sse::new(events.map(|data| Ok::<_, Infallible>(Event::default().data(data))))
        .keep_alive(KeepAlive::default())
        .into_response())
}
