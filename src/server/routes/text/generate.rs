//! SGLang's `/generate`.

use std::time::Instant;

use axum::extract::State;
use axum::response::Response;
use rollflow_kernels::Drawn;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{Asked, Each, Form, News, Sent, adapter, answer, check_rest, sampling_body};
use crate::engine::ar::{Reports, USUAL_NEW_TOKENS};
use crate::error::{Result, from_json};
use crate::rollout::request::Fields;
use crate::rollout::tokens::Finish;
use crate::server::{Failure, Shared, body};

sampling_body!(SamplingParams {
    max_new_tokens: Option<usize>,
    min_new_tokens: Option<usize>,
    /// The first sample's seed, from which its siblings' follow.
    sampling_seed: Option<u64>,
});

/// With a batch of prompts, any field but `stream` may be a list.
#[derive(Deserialize, ToSchema)]
pub struct Generate {
    text: Option<Each<String>>,
    input_ids: Option<Each<Vec<u32>>>,
    #[serde(default)]
    #[schema(value_type = Option<SamplingParams>)]
    sampling_params: Value,
    rid: Option<Each<String>>,
    stream: Option<bool>,
    /// A loaded adapter's name.
    #[serde(default)]
    #[schema(value_type = Option<String>)]
    lora_path: Value,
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

/// The value of a field for prompt `at` of `count`.
fn nth<T: Clone>(
    field: &str,
    each: &Option<Each<T>>,
    [at, count]: [usize; 2],
) -> Result<Option<T>, Failure> {
    match each {
        Some(Each::One(one)) => Ok(Some(one.clone())),
        Some(Each::Listed(all)) if all.len() == count => Ok(Some(all[at].clone())),
        Some(Each::Listed(all)) if !all.is_empty() => {
            Err(Failure::of_field(field, format!("must have an entry for each of {count} prompts")))
        }
        _ => Ok(None),
    }
}

/// The same for a field that is read only now, so that an error can say what in it is wrong.
fn nth_parsed<T: DeserializeOwned>(
    field: &str,
    value: &Value,
    place: [usize; 2],
) -> Result<Option<T>, Failure> {
    let each =
        value.as_array().map_or_else(|| Each::One(value.clone()), |all| Each::Listed(all.clone()));
    from_json(nth(field, &Some(each), place)?.unwrap_or_default()).map_err(|error| {
        if value.is_object() || field == "sampling_params" {
            error.into()
        } else {
            Failure::from(error).blaming(field)
        }
    })
}

struct Reply {
    is_batch: bool,
    /// For each sample, whether it has log-probabilities.
    scores: Vec<bool>,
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
    State(app): Shared,
    body::Fields(body): body::Fields<Generate>,
) -> Result<Response, Failure> {
    app.language()?;
    check_rest(&body.rest)?;
    let (field, is_batch) = match (&body.text, &body.input_ids) {
        (Some(text), None) => ("text", matches!(text, Each::Listed(_))),
        (None, Some(ids)) => ("input_ids", matches!(ids, Each::Listed(_))),
        _ => return Err(Failure::of_field("text", "or input_ids is needed, but not both")),
    };
    let count = body
        .text
        .clone()
        .map(|own| own.into_vec().len())
        .or(body.input_ids.clone().map(|own| own.into_vec().len()))
        .unwrap_or(0);
    let most = app.options.max_queued_requests;
    if !(1..=most).contains(&count) {
        return Err(Failure::of_field(
            field,
            format!("must have from 1 to {most} prompts, not {count}"),
        ));
    }
    let (mut prompts, mut scores) = (Vec::new(), Vec::new());
    for place in (0..count).map(|at| [at, count]) {
        let params: SamplingParams =
            nth_parsed("sampling_params", &body.sampling_params, place)?.unwrap_or_default();
        let fields = Fields {
            id: nth("rid", &body.rid, place)?,
            prompts: nth("text", &body.text, place)?.map(|own| vec![own]),
            input_ids: nth("input_ids", &body.input_ids, place)?.map(|own| vec![own]),
            lora: adapter(nth_parsed::<String>("lora_path", &body.lora_path, place)?.as_deref()),
            max_new_tokens: params.max_new_tokens,
            min_new_tokens: params.min_new_tokens,
            seed: params.sampling_seed,
            ..params.sampling()?
        };
        let start = nth("logprob_start_len", &body.logprob_start_len, place)?.unwrap_or(-1);
        if start < -1 {
            return Err(Failure::of_field("logprob_start_len", "must be -1 or more"));
        }
        let reports = Reports {
            prompt_from: start.try_into().ok(),
            is_tempered: body.temp_scaled_logprobs == Some(true),
            top: nth("top_logprobs_num", &body.top_logprobs_num, place)?.unwrap_or(0),
            asked: nth("token_ids_logprob", &body.token_ids_logprob, place)?.unwrap_or_default(),
        };
        let is_scored = nth("return_logprob", &body.return_logprob, place)? == Some(true);
        scores
            .extend(std::iter::repeat_n(is_scored, fields.group_size().min(app.options.max_rows)));
        crate::memory::within_limit(
            "samples",
            scores.len() as f64,
            "max_rows",
            app.options.max_rows as f64,
        )?;
        prompts.push((fields, if is_scored { reports } else { Reports::default() }));
    }
    let form = Reply {
        is_batch: is_batch || scores.len() > 1,
        scores,
        names_tokens: body.return_text_in_logprobs == Some(true),
        is_incremental: app.options.incremental_streaming_output,
        version: app.service()?.status().version,
        since: Instant::now(),
    };
    let names = vec![("input_ids", field), ("seeds", "sampling_seed")];
    answer(
        app,
        Asked {
            prompts,
            usual_new_tokens: USUAL_NEW_TOKENS,
            streams: body.stream == Some(true),
            form,
            names,
        },
    )
    .await
}

impl Form for Reply {
    fn whole(&self, all: &[News]) -> Result<Value> {
        let mut replies = all
            .iter()
            .map(|news| self.describe(news, Sent::default()))
            .collect::<Result<Vec<_>>>()?;
        Ok(if self.is_batch { replies.into() } else { replies.swap_remove(0) })
    }

    fn event(&self, news: &News) -> Result<Value> {
        let mut event =
            self.describe(news, if self.is_incremental { news.sent } else { Sent::default() })?;
        if self.is_batch {
            event["index"] = news.index.into();
        }
        Ok(event)
    }
}

impl Reply {
    fn describe(&self, news: &News, sent: Sent) -> Result<Value> {
        let (sample, fields) = (&news.sample, &news.item.fields);
        let ends =
            sample.versions.iter().skip(1).map(|(_, start)| *start).chain([sample.drawn.len()]);
        let versions =
            sample.versions.iter().zip(ends).map(
                |((version, start), end)| json!({"version": version, "start": start, "end": end}),
            );
        let mut finish = json!(sample.finish);
        if let Some(Finish::Abort { .. }) = sample.finish {
            (finish["status_code"], finish["err_type"]) = (Value::Null, Value::Null);
        }
        let mut meta = json!({
            "id": fields.id, "finish_reason": finish, "prompt_tokens": news.item.prompt().len(), "completion_tokens": sample.drawn.len(),
            "cached_tokens": sample.cached_tokens, "num_retractions": sample.retractions,
            "weight_version": sample.versions.last().map_or(&self.version, |(version, _)| version),
            "weight_versions": versions.collect::<Value>(),
            "sampling_seed": fields.seeds.as_ref().map(|all| all[news.row]),
        });
        if sample.finish.is_some() {
            meta["e2e_latency"] = self.since.elapsed().as_secs_f64().into();
        }
        let fresh = &sample.drawn[sent.tokens..];
        if self.scores[news.index] {
            let first = news
                .item
                .reports
                .prompt_from
                .and_then(|from| news.item.prompt().get(from))
                .filter(|_| sent.tokens == 0);
            self.report(
                news,
                "input",
                first.copied(),
                first.map_or(&[], |_| &sample.prompt_scores),
                &mut meta,
            )?;
            self.report(news, "output", None, fresh, &mut meta)?;
        }
        let ids: Vec<u32> = fresh.iter().map(|own| own.token).collect();
        Ok(json!({"text": sample.text()[sent.bytes..], "output_ids": ids, "meta_info": meta}))
    }

    /// `first` is a token that has no log-probability, before the `scored` ones.
    fn report(
        &self,
        news: &News,
        side: &str,
        first: Option<u32>,
        scored: &[Drawn],
        meta: &mut Value,
    ) -> Result<()> {
        let Reports { top, asked, .. } = &news.item.reports;
        let triple = |token: u32, log_prob: Option<f32>| {
            let text = self
                .names_tokens
                .then(|| news.language.vocabulary.decode(&[token], false))
                .transpose()?;
            Ok(json!([log_prob, token, text]))
        };
        let mut list =
            |name: &str, unscored: Option<Value>, entry: &dyn Fn(&Drawn) -> Result<Value>| {
                let entries = unscored.map(Ok).into_iter().chain(scored.iter().map(entry));
                entries.collect::<Result<Value>>().map(|all| meta[format!("{side}_{name}")] = all)
            };
        list("token_logprobs", first.map(|token| triple(token, None)).transpose()?, &|own| {
            triple(own.token, Some(own.log_prob))
        })?;
        let unscored = || first.map(|_| Value::Null);
        if *top > 0 {
            list("top_logprobs", unscored(), &|own| {
                own.top.iter().map(|&(token, log_prob)| triple(token, Some(log_prob))).collect()
            })?;
        }
        if !asked.is_empty() {
            list("token_ids_logprobs", unscored(), &|own| {
                asked
                    .iter()
                    .zip(&own.asked)
                    .map(|(&token, &log_prob)| triple(token, Some(log_prob)))
                    .collect()
            })?;
        }
        Ok(())
    }
}
