//! SGLang's `/generate`.

use std::time::Instant;

use axum::response::Response;
use rollflow_kernels::Drawn;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::call::{Delivery, ReplyFormat, SampleUpdate, Usage, answer};
use super::prompts::{Prompt, Prompts};
use super::{Each, Seed, adapters, check_rest, sampling_body, with_prompt};
use crate::error::Result;
use crate::request::FinishReason;
use crate::request::json::typed;
use crate::request::{LogprobParams, RawRequest, RequestFields};
use crate::server::{Failure, Scope, body};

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
    /// In its position, a rollout's list of adapters, for all prompts.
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

/// The value of a field for prompt `index` of `count`.
fn nth<T: Clone>(
    field: &str,
    each: &Option<Each<T>>,
    [index, count]: [usize; 2],
) -> Result<Option<T>, Failure> {
    match each {
        Some(Each::One(one)) => Ok(Some(one.clone())),
        Some(Each::Listed(all)) if all.len() == count => Ok(Some(all[index].clone())),
        Some(Each::Listed(all)) if !all.is_empty() => {
            Err(Failure::of_field(field, format!("must have an entry for each of {count} prompts")))
        }
        _ => Ok(None),
    }
}

/// The same for a field that is read only now, so that an error can say what in it is wrong.
fn nth_value<'a>(
    field: &str,
    value: &'a Value,
    [index, count]: [usize; 2],
) -> Result<&'a Value, Failure> {
    match value.as_array() {
        None => Ok(value),
        Some(all) if all.len() == count => Ok(&all[index]),
        Some(all) if all.is_empty() => Ok(&Value::Null),
        Some(_) => {
            Err(Failure::of_field(field, format!("must have an entry for each of {count} prompts")))
        }
    }
}

impl Generate {
    /// `position` is the prompt's number, and how many there are.
    fn request(&self, prompt: Prompt, position: [usize; 2]) -> Result<RawRequest, Failure> {
        let params = nth_value("sampling_params", &self.sampling_params, position)?;
        let params = typed::<Option<SamplingParams>>(params.clone())?.unwrap_or_default();
        let adapter =
            typed::<Option<String>>(nth_value("lora_path", &self.lora_path, position)?.clone());
        let adapter = adapter.map_err(|error| Failure::from(error).for_field("lora_path"))?;
        let fields = RequestFields {
            id: nth("rid", &self.rid, position)?,
            lora: adapters(adapter.as_deref(), self.lora.as_ref())?,
            max_new_tokens: params.max_new_tokens,
            min_new_tokens: params.min_new_tokens,
            seed: params.sampling_seed.and_then(Seed::given),
            ..params.sampling()?
        };
        let start = nth("logprob_start_len", &self.logprob_start_len, position)?.unwrap_or(-1);
        if start < -1 {
            return Err(Failure::of_field("logprob_start_len", "must be -1 or more"));
        }
        let logprobs = LogprobParams {
            returns_logprobs: true,
            returns_prompt: false,
            prompt_start: start.try_into().ok(),
            prompt_uses_temperature: self.temp_scaled_logprobs == Some(true),
            top_count: nth("top_logprobs_num", &self.top_logprobs_num, position)?.unwrap_or(0),
            token_ids: nth("token_ids_logprob", &self.token_ids_logprob, position)?
                .unwrap_or_default(),
        };
        let is_scored = nth("return_logprob", &self.return_logprob, position)? == Some(true);
        let mut request = RawRequest::from(fields);
        if is_scored {
            request.options.logprobs = logprobs;
        }
        Ok(with_prompt(request, prompt))
    }
}

struct Reply {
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
pub async fn generate(
    scope: Scope,
    body::JsonBody(mut body): body::JsonBody<Generate>,
) -> Result<Response, Failure> {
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
    if !(1..=max_prompts).contains(&count) {
        return Err(Failure::of_field(
            field,
            format!("must have from 1 to {max_prompts} prompts, not {count}"),
        ));
    }
    if prompts.as_slice().iter().any(|prompt| prompt.text().is_some() != (field == "text")) {
        let kind = if field == "text" { "text" } else { "token ids" };
        return Err(Failure::of_field(field, format!("must hold only {kind}")));
    }
    let first_params = nth_value("sampling_params", &body.sampling_params, [0, count])?;
    let format = Reply {
        is_batch: prompts.is_batch() || first_params["n"].as_f64() > Some(1.0),
        names_tokens: body.return_text_in_logprobs == Some(true),
        is_incremental: app.options.incremental_streaming_output,
        version: app.engine()?.status().version,
        since: Instant::now(),
    };
    let names = vec![("input_ids", field), ("seed", "sampling_seed")];
    let delivery = Delivery { format, streams: body.stream == Some(true), names };
    let text_bytes = prompts.text_bytes();
    let requests = prompts
        .into_vec()
        .into_iter()
        .enumerate()
        .map(move |(index, prompt)| body.request(prompt, [index, count]));
    answer(scope, requests, text_bytes, delivery).await
}

impl ReplyFormat for Reply {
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

impl Reply {
    fn describe(&self, update: &SampleUpdate) -> Result<Value> {
        let SampleUpdate { sample, sent, .. } = update;
        let fields = &update.request.params.fields;
        let ends = sample
            .versions
            .iter()
            .skip(1)
            .map(|(_, start)| *start)
            .chain([update.completion_tokens()]);
        let versions =
            sample.versions.iter().zip(ends).map(
                |((version, start), end)| json!({"version": version, "start": start, "end": end}),
            );
        let mut finish = json!(sample.finish_reason);
        if let Some(FinishReason::Abort { .. }) = sample.finish_reason {
            (finish["status_code"], finish["err_type"]) = (Value::Null, Value::Null);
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
        let fresh = &sample.tokens;
        if update.request.params.logprobs.returns_logprobs {
            let first = update
                .request
                .params
                .logprobs
                .prompt_start
                .and_then(|from| update.prompt().get(from))
                .filter(|_| sent.tokens == 0);
            self.report(
                update,
                "input",
                first.copied(),
                first.map_or(&[], |_| &sample.prompt_logprobs),
                &mut meta,
            )?;
            self.report(update, "output", None, fresh, &mut meta)?;
        }
        let ids: Vec<u32> = fresh.iter().map(|drawn| drawn.token).collect();
        Ok(json!({"text": sample.text()[sent.bytes..], "output_ids": ids, "meta_info": meta}))
    }

    /// `first` is a token that has no log-probability, before the `scored` ones.
    fn report(
        &self,
        update: &SampleUpdate,
        side: &str,
        first: Option<u32>,
        scored: &[Drawn],
        meta: &mut Value,
    ) -> Result<()> {
        let LogprobParams { top_count, token_ids, .. } = &update.request.params.logprobs;
        let triple = |token: u32, log_prob: Option<f32>| {
            let text = self
                .names_tokens
                .then(|| update.language.tokenizer.decode(&[token], false))
                .transpose()?;
            Ok(json!([log_prob, token, text]))
        };
        let mut list =
            |name: &str, unscored: Option<Value>, entry: &dyn Fn(&Drawn) -> Result<Value>| {
                let entries = unscored.map(Ok).into_iter().chain(scored.iter().map(entry));
                entries.collect::<Result<Value>>().map(|all| meta[format!("{side}_{name}")] = all)
            };
        list("token_logprobs", first.map(|token| triple(token, None)).transpose()?, &|drawn| {
            triple(drawn.token, Some(drawn.log_prob))
        })?;
        let unscored = || first.map(|_| Value::Null);
        if *top_count > 0 {
            list("top_logprobs", unscored(), &|drawn| {
                drawn.top.iter().map(|&(token, log_prob)| triple(token, Some(log_prob))).collect()
            })?;
        }
        if !token_ids.is_empty() {
            list("token_ids_logprobs", unscored(), &|drawn| {
                token_ids
                    .iter()
                    .zip(&drawn.asked)
                    .map(|(&token, &log_prob)| triple(token, Some(log_prob)))
                    .collect()
            })?;
        }
        Ok(())
    }
}
