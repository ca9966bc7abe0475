//! SGLang's `/generate`.

use std::time::Instant;

use axum::response::Response;
use rollflow_kernels::SampledToken;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::call::{Delivery, ReplyFormat, SampleUpdate, Usage, answer};
use super::prompts::{Prompt, Prompts};
use super::{Each, Seed, adapters, check_rest, sampling_body, with_prompt};
use crate::error::Result;
use crate::request::json::typed;
use crate::request::{FinishReason, LogprobParams, RawRequest, RequestFields};
use crate::server::body::{JsonBody, Reply};
use crate::server::{Failure, Scope, check_field};

sampling_body!(SamplingParams {
    max_new_tokens: Option<usize>,
    min_new_tokens: Option<usize>,
    /// The first sample's seed, from which the others follow.
    sampling_seed: Option<Seed>,
});

/// With a batch of prompts, any field but `stream` may be a list.
#[derive(Deserialize, ToSchema)]
pub struct Generate {
    text: Option<Prompts>,
    input_ids: Option<Prompts>,
    #[serde(default)]
    #[schema(value_type = Option<SamplingParams>)]
    sampling_params: Value,
    rid: Option<Each<String>>,
    stream: Option<bool>,
    /// A loaded adapter's name.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    lora_path: Value,
    /// In place of `lora_path`, a rollout's list of adapters, for all prompts.
    #[schema(value_type = Option<Vec<crate::request::Lora>>)]
    lora: Option<Value>,
    return_logprob: Option<Each<bool>>,
    /// The prompt's tokens are scored from this one on; -1 for none.
    logprob_start_len: Option<Each<i64>>,
    top_logprobs_num: Option<Each<usize>>,
    token_ids_logprob: Option<Each<Vec<u32>>>,
    return_text_in_logprobs: Option<bool>,
    /// Score the prompt at the sampling temperature, as its rollout did, and not at 1.
    temp_scaled_logprobs: Option<bool>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Map<String, Value>,
}

/// A prompt's place in its batch.
#[derive(Clone, Copy)]
struct Position {
    index: usize,
    count: usize,
}

impl Position {
    /// This prompt's entry in a list that has one for each prompt. An empty list gives none.
    fn pick<'a, T>(self, field: &str, values: &'a [T]) -> Result<Option<&'a T>, Failure> {
        let why = format!("must have an entry for each of {} prompts", self.count);
        check_field(field, values.is_empty() || values.len() == self.count, why)?;
        Ok(values.get(self.index))
    }

    fn get<T: Clone>(self, field: &str, given: &Option<Each<T>>) -> Result<Option<T>, Failure> {
        match given {
            Some(Each::One(value)) => Ok(Some(value.clone())),
            Some(Each::Listed(values)) => Ok(self.pick(field, values)?.cloned()),
            None => Ok(None),
        }
    }

    /// For a field that is parsed only afterwards, so that an error can say what in it is wrong.
    fn get_json<'a>(self, field: &str, given: &'a Value) -> Result<&'a Value, Failure> {
        let Some(values) = given.as_array() else { return Ok(given) };
        Ok(self.pick(field, values)?.unwrap_or(&Value::Null))
    }
}

impl Generate {
    fn request(&self, prompt: Prompt, position: Position) -> Result<RawRequest, Failure> {
        let params = position.get_json("sampling_params", &self.sampling_params)?;
        let params = typed::<Option<SamplingParams>>(params.clone())?.unwrap_or_default();
        let adapter =
            typed::<Option<String>>(position.get_json("lora_path", &self.lora_path)?.clone());
        let adapter = adapter.map_err(|error| Failure::from(error).for_field("lora_path"))?;
        let fields = RequestFields {
            id: position.get("rid", &self.rid)?,
            lora: adapters(adapter.as_deref(), self.lora.as_ref())?,
            max_new_tokens: params.max_new_tokens,
            min_new_tokens: params.min_new_tokens,
            seed: params.sampling_seed.and_then(Seed::given),
            ..params.sampling()?
        };
        let start = position.get("logprob_start_len", &self.logprob_start_len)?.unwrap_or(-1);
        check_field("logprob_start_len", start >= -1, "must be -1 or more")?;
        let token_ids = position.get("token_ids_logprob", &self.token_ids_logprob)?;
        let logprobs = LogprobParams {
            returns_logprobs: true,
            returns_prompt: false,
            prompt_start: start.try_into().ok(),
            prompt_uses_temperature: self.temp_scaled_logprobs == Some(true),
            top_count: position.get("top_logprobs_num", &self.top_logprobs_num)?.unwrap_or(0),
            token_ids: token_ids.unwrap_or_default(),
        };
        let is_scored = position.get("return_logprob", &self.return_logprob)? == Some(true);
        let mut request = RawRequest::from(fields);
        if is_scored {
            request.options.logprobs = logprobs;
        }
        Ok(with_prompt(request, prompt))
    }
}

struct GenerateFormat {
    /// Whether the prompts came as a list, or there are several samples of one.
    is_batch: bool,
    names_tokens: bool,
    is_incremental: bool,
    /// For a request that ended before its first token.
    version: String,
    since: Instant,
}

/// Generates text, or scores it.
#[utoipa::path(
    post, path = "/generate", request_body = Generate,
    responses((status = 200, description = "`text`, `output_ids` and `meta_info`: one, a list, or a stream of events"), (status = "default", body = Failure)),
)]
pub async fn generate(scope: Scope, JsonBody(mut body): JsonBody<Generate>) -> Reply<Response> {
    let app = &scope.app;
    app.language()?;
    check_rest(&body.rest)?;
    let (field, prompts) = match (body.text.take(), body.input_ids.take()) {
        (Some(text), None) => ("text", text),
        (None, Some(ids)) => ("input_ids", ids),
        _ => return Err(Failure::of_field("text", "or input_ids is needed, but not both")),
    };
    let count = prompts.as_slice().len();
    let max_prompts = app.options.max_queued_requests;
    let why = format!("must have from 1 to {max_prompts} prompts, not {count}");
    check_field(field, (1..=max_prompts).contains(&count), why)?;
    let is_text = field == "text";
    let is_uniform = prompts.as_slice().iter().all(|prompt| prompt.text().is_some() == is_text);
    let kind = if is_text { "text" } else { "token ids" };
    check_field(field, is_uniform, format!("must hold only {kind}"))?;
    let first_params =
        Position { index: 0, count }.get_json("sampling_params", &body.sampling_params)?;
    let format = GenerateFormat {
        is_batch: prompts.is_batch() || first_params["n"].as_f64() > Some(1.0),
        names_tokens: body.return_text_in_logprobs == Some(true),
        is_incremental: app.options.incremental_streaming_output,
        version: app.engine()?.status().version,
        since: Instant::now(),
    };
    let names = vec![("input_ids", field), ("seed", "sampling_seed")];
    let delivery = Delivery { format, streams: body.stream == Some(true), names };
    let text_bytes = prompts.text_bytes();
    let prompts = prompts.into_vec().into_iter().enumerate();
    let requests =
        prompts.map(move |(index, prompt)| body.request(prompt, Position { index, count }));
    answer(scope, requests, text_bytes, delivery).await
}

impl ReplyFormat for GenerateFormat {
    fn frame(&self, _: &SampleUpdate, _: &Usage) -> [String; 2] {
        if self.is_batch { ["[", "]"] } else { ["", ""] }.map(str::to_owned)
    }

    fn entry(&self, update: &SampleUpdate) -> Result<String> {
        Ok(self.describe(update)?.to_string())
    }

    fn is_cumulative(&self) -> bool {
        !self.is_incremental
    }

    fn event(&self, update: &SampleUpdate) -> Result<String> {
        let mut event = self.describe(update)?;
        if self.is_batch {
            event["index"] = update.index.into();
        }
        Ok(event.to_string())
    }
}

impl GenerateFormat {
    fn describe(&self, update: &SampleUpdate) -> Result<Value> {
        let SampleUpdate { sample, sent, .. } = update;
        let fields = &update.request.params.fields;
        let starts = sample.versions.iter().map(|(_, start)| *start);
        let spans = sample.versions.iter().zip(starts.skip(1).chain([update.completion_tokens()]));
        let versions = spans
            .map(|((version, start), end)| json!({"version": version, "start": start, "end": end}));
        let mut finish = json!(sample.finish_reason);
        if let Some(FinishReason::Abort { .. }) = sample.finish_reason {
            finish["status_code"] = Value::Null;
            finish["err_type"] = Value::Null;
        }
        let mut meta = json!({
            "id": fields.id, "finish_reason": finish, "prompt_tokens": update.prompt().len(), "completion_tokens": update.completion_tokens(),
            "cached_tokens": sample.cached_tokens, "num_retractions": sample.preemptions,
            "weight_version": sample.versions.last().map_or(&self.version, |(version, _)| version),
            "weight_versions": versions.collect::<Value>(),
            "sampling_seed": fields.sample_seeds()[update.row],
        });
        if sample.finish_reason.is_some() {
            meta["e2e_latency"] = self.since.elapsed().as_secs_f64().into();
        }
        let logprobs = &update.request.params.logprobs;
        if logprobs.returns_logprobs {
            let start = logprobs.prompt_start.filter(|_| sent.tokens == 0);
            let first = start.and_then(|start| update.prompt().get(start).copied());
            let scored = first.map_or(&[][..], |_| &sample.prompt_logprobs);
            self.report(update, "input", first, scored, &mut meta)?;
            self.report(update, "output", None, &sample.tokens, &mut meta)?;
        }
        let ids: Vec<u32> = sample.tokens.iter().map(|sampled| sampled.token).collect();
        Ok(json!({"text": sample.text()[sent.bytes..], "output_ids": ids, "meta_info": meta}))
    }

    /// Adds one side's log-probabilities to `meta`. `first` is an unscored token before the `scored` ones.
    fn report(
        &self,
        update: &SampleUpdate,
        side: &str,
        first: Option<u32>,
        scored: &[SampledToken],
        meta: &mut Value,
    ) -> Result<()> {
        let LogprobParams { top_count, token_ids, .. } = &update.request.params.logprobs;
        let triple = |token: u32, log_prob: Option<f32>| {
            let text = self.names_tokens.then(|| update.language.tokenizer.decode(&[token], false));
            Ok(json!([log_prob, token, text.transpose()?]))
        };
        let mut list = |name: &str,
                        unscored: Option<Value>,
                        entry: &dyn Fn(&SampledToken) -> Result<Value>| {
            let entries = unscored.map(Ok).into_iter().chain(scored.iter().map(entry));
            entries.collect::<Result<Value>>().map(|list| meta[format!("{side}_{name}")] = list)
        };
        list("token_logprobs", first.map(|token| triple(token, None)).transpose()?, &|sampled| {
            triple(sampled.token, Some(sampled.log_prob))
        })?;
        let unscored = || first.map(|_| Value::Null);
        if *top_count > 0 {
            list("top_logprobs", unscored(), &|sampled| {
                sampled.top.iter().map(|&(token, log_prob)| triple(token, Some(log_prob))).collect()
            })?;
        }
        if !token_ids.is_empty() {
            list("token_ids_logprobs", unscored(), &|sampled| {
                let asked = token_ids.iter().zip(&sampled.asked);
                asked.map(|(&token, &log_prob)| triple(token, Some(log_prob))).collect()
            })?;
        }
        Ok(())
    }
}
