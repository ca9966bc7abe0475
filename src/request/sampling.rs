//! A request for text that has been checked and tokenized.

use std::sync::Arc;

use rollflow_kernels::{ComputeDtype, Filter};

use super::fields::{ModelKind, RequestFields, in_range};
use super::grammar;
use super::raw::{LogprobParams, RawRequest};
use super::seeds::{self, MAX_SAMPLES};
use super::tokenize::tokenize;
use super::trajectory::{ReplayOptions, Trajectory};
use crate::error::{Result, invalid, require, require_field};
use crate::memory::{Limits, within_limit};
use crate::pipelines::{DefaultLength, LanguageModel};
use crate::structured_output::{Grammar, Reasoning};

const DEFAULT_LENGTH: DefaultLength = DefaultLength::new_tokens(128);

/// As in SGLang, a temperature below this takes the likeliest token, and scores at 1.
const GREEDY_TEMPERATURE: f64 = 1e-6;

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
const MAX_REPORTED_TOKENS: usize = 1024;

pub struct SamplingParams {
    /// The request with every default filled in, and its prompts in `input_ids`.
    pub fields: RequestFields,
    pub max_new_tokens: usize,
    pub min_new_tokens: usize,
    /// `None` for greedy decoding.
    pub temperature: Option<f32>,
    pub filter: Filter,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// The model's end tokens and the request's. They end a sample unless `ignore_eos` is set.
    pub stop_tokens: Vec<u32>,
    /// Stop strings that are special tokens, which the decoded text may not show.
    pub special_stop_tokens: Vec<u32>,
    pub logprobs: LogprobParams,
    pub grammar: Option<Arc<Grammar>>,
    pub reasoning: Reasoning,
    /// For a replay, each sample's tokens. They are scored, and nothing is sampled.
    pub replayed_tokens: Option<Vec<Vec<u32>>>,
    /// For a replay, the rollout's compute dtype.
    pub replayed_dtype: Option<ComputeDtype>,
}

impl SamplingParams {
    pub fn check(model: &LanguageModel, limits: Limits, request: RawRequest) -> Result<Self> {
        let RawRequest { mut fields, tensors, options } = request;
        fields.check_kind(ModelKind::Language)?;
        require!(
            tensors.is_empty(),
            "a language model's request takes no tensors; give input_ids as JSON"
        );
        check_prompts(&mut fields, model, limits)?;
        let default_length = options.default_length.unwrap_or(DEFAULT_LENGTH);
        let max_new_tokens = check_max_new_tokens(&mut fields, model, default_length)?;
        let min_new_tokens = *fields.min_new_tokens.get_or_insert(0);
        require_field!(
            "min_new_tokens",
            min_new_tokens <= max_new_tokens,
            "must be at most the {max_new_tokens} tokens that are allowed"
        );
        check_samples(&mut fields, limits)?;

        let temperature = *fields.temperature.get_or_insert(1.0);
        in_range("temperature", temperature, 0.0..=100.0)?;
        let filter = check_filter(&mut fields)?;
        let frequency = *fields.frequency_penalty.get_or_insert(0.0);
        let presence = *fields.presence_penalty.get_or_insert(0.0);
        let repetition = *fields.repetition_penalty.get_or_insert(1.0);
        in_range("frequency_penalty", frequency, -2.0..=2.0)?;
        in_range("presence_penalty", presence, -2.0..=2.0)?;
        in_range("repetition_penalty", repetition, 0.01..=2.0)?;
        check_stops(&mut fields, model)?;
        check_suppressed_tokens(&mut fields, model)?;
        let logit_bias = check_logit_bias(&fields, model).map_err(|e| e.for_field("logit_bias"))?;
        check_logprobs(&options.logprobs, &fields, model)?;
        let reasoning = if options.chat_markup.separates_reasoning {
            Reasoning::after_prompt(&model.tokenizer, &fields.prompt_ids()[0])?
        } else {
            Reasoning::Absent
        };
        let tool_use = options.chat_markup.tool_use.as_ref();
        let grammar = grammar::compile(model, &fields, reasoning, tool_use)?;

        let stop_tokens = model.eos_token_ids.iter().chain(fields.stop_token_ids.iter().flatten());
        let special_stops =
            fields.stop.iter().flatten().filter_map(|stop| model.tokenizer.special(stop));
        Ok(Self {
            max_new_tokens,
            min_new_tokens,
            temperature: (temperature >= GREEDY_TEMPERATURE).then_some(temperature as f32),
            filter,
            frequency_penalty: frequency as f32,
            presence_penalty: presence as f32,
            repetition_penalty: repetition as f32,
            logit_bias,
            stop_tokens: stop_tokens.copied().collect(),
            special_stop_tokens: special_stops.collect(),
            logprobs: options.logprobs,
            grammar,
            reasoning,
            replayed_tokens: None,
            replayed_dtype: None,
            fields,
        })
    }

    pub(super) fn check_replay(
        model: &LanguageModel,
        limits: Limits,
        trajectory: &Trajectory,
        options: ReplayOptions,
    ) -> Result<Self> {
        let header = &trajectory.header;
        let is_text = header.is_text();
        require!(is_text, "the trajectory is a diffusion model's, and this is a language model");
        let is_plain = options.outputs.is_empty();
        require!(
            field = "outputs",
            is_plain,
            "means and velocities apply only to a diffusion model"
        );
        let tokens = trajectory.completion_tokens()?;
        tokens.iter().try_for_each(|row| model.check_ids("the trajectory", row))?;
        let mut fields = header.request.clone();
        fields.lora = Some(options.lora.unwrap_or_else(|| header.provenance.loras()));
        // What the rollout did not suppress, its replay must not.
        fields.suppress_tokens.get_or_insert_default();
        fields.begin_suppress_tokens.get_or_insert_default();
        Ok(Self {
            replayed_tokens: Some(tokens),
            replayed_dtype: Some(header.provenance.engine.compute_dtype()),
            ..Self::check(model, limits, fields.into())?
        })
    }

    /// Over all prompts.
    pub fn num_samples(&self) -> usize {
        self.fields.sample_seeds().len()
    }
}

fn check_ids(model: &LanguageModel, field: &str, ids: &[u32]) -> Result<()> {
    model.check_ids(field, ids).map_err(|error| error.for_field(field))
}

fn check_prompts(fields: &mut RequestFields, model: &LanguageModel, limits: Limits) -> Result<()> {
    if fields.input_ids.is_none() {
        fields.input_ids = Some(tokenize(model, limits, fields)?);
    }
    let prompts = fields.prompt_ids();
    require!(
        field = "prompts",
        !prompts.is_empty(),
        "a request needs at least one of prompts, messages or input_ids"
    );
    let counts = [fields.prompts.as_ref().map(Vec::len), fields.messages.as_ref().map(Vec::len)];
    let agree = counts.into_iter().flatten().all(|count| count == prompts.len());
    require_field!("input_ids", agree, "and the texts beside them differ in number");
    for ids in prompts {
        require_field!("input_ids", !ids.is_empty(), "must come to at least one token");
        check_ids(model, "input_ids", ids)?;
    }
    Ok(())
}

/// A request that does not say gets `default`, or what the context has left.
fn check_max_new_tokens(
    fields: &mut RequestFields,
    model: &LanguageModel,
    default: DefaultLength,
) -> Result<usize> {
    let prompt = fields.longest_prompt();
    let context = model.context_length;
    require_field!(
        "input_ids",
        prompt + usize::from(fields.max_new_tokens.is_none()) <= context,
        "has {prompt} tokens, which leave no room in the context length of {context}"
    );
    let default = default.new_tokens.min(default.total_tokens.saturating_sub(prompt).max(1));
    let default = default.max(fields.min_new_tokens.unwrap_or(0)).min(context - prompt);
    let count = *fields.max_new_tokens.get_or_insert(default);
    require_field!(
        "max_new_tokens",
        count <= context - prompt,
        "of {count} after a prompt of {prompt} tokens would pass the context length of {context}"
    );
    Ok(count)
}

fn check_samples(fields: &mut RequestFields, limits: Limits) -> Result<()> {
    let num_samples = fields.prompt_ids().len() as f64 * seeds::check_group_size(fields)? as f64;
    within_limit("samples", num_samples, "max_rows", limits.rows.min(MAX_SAMPLES) as f64)
        .map_err(|error| error.for_field("samples_per_prompt"))?;
    seeds::check(fields, num_samples as usize)?;
    let id_bytes = fields.id.as_ref().map_or(0, String::len) as f64;
    within_limit("bytes in its id", id_bytes, "max_prompt_bytes", limits.prompt_bytes as f64)
        .map_err(|error| error.for_field("id"))
}

fn check_filter(fields: &mut RequestFields) -> Result<Filter> {
    let top_p = in_range("top_p", *fields.top_p.get_or_insert(1.0), 0.0..=1.0)?;
    require_field!("top_p", top_p > 0.0, "must be above 0");
    let min_p = in_range("min_p", *fields.min_p.get_or_insert(0.0), 0.0..=1.0)?;
    let top_k = *fields.top_k.get_or_insert(-1);
    let is_valid = top_k == -1 || top_k > 0;
    require_field!("top_k", is_valid, "must be at least 1, or -1 for all, not {top_k}");
    let top_k = top_k.try_into().unwrap_or(usize::MAX);
    Ok(Filter { top_k, top_p: top_p as f32, min_p: min_p as f32 })
}

fn check_stops(fields: &mut RequestFields, model: &LanguageModel) -> Result<()> {
    fields.ignore_eos.get_or_insert(false);
    fields.no_stop_trim.get_or_insert(false);
    fields.skip_special_tokens.get_or_insert(true);
    let strings = fields.stop.get_or_insert_default();
    let has_valid_length = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
    let fits = strings.len() <= MAX_STOPS && strings.iter().all(has_valid_length);
    require_field!("stop", fits, "takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes");
    let ids = fields.stop_token_ids.get_or_insert_default();
    require_field!("stop_token_ids", ids.len() <= MAX_STOPS, "takes up to {MAX_STOPS} tokens");
    check_ids(model, "stop_token_ids", ids)
}

/// The checkpoint's suppressed tokens hold on every route, as its end tokens do.
fn check_suppressed_tokens(fields: &mut RequestFields, model: &LanguageModel) -> Result<()> {
    let config = &model.generation_config;
    let mut count = 0;
    for (name, field, default) in [
        ("suppress_tokens", &mut fields.suppress_tokens, &config.suppress_tokens),
        ("begin_suppress_tokens", &mut fields.begin_suppress_tokens, &config.begin_suppress_tokens),
    ] {
        *field = field.take().or_else(|| default.clone());
        let ids = field.as_deref().unwrap_or_default();
        check_ids(model, name, ids)?;
        count += ids.len();
    }
    let fits = count < model.vocab_size;
    require_field!("suppress_tokens", fits, "must list fewer tokens than the vocabulary has");
    Ok(())
}

fn check_logit_bias(fields: &RequestFields, model: &LanguageModel) -> Result<Vec<(u32, f32)>> {
    let Some(biases) = &fields.logit_bias else { return Ok(Vec::new()) };
    require!(biases.len() <= model.vocab_size, "logit_bias has more entries than the vocabulary");
    let parse = |(token, &bias): (&String, &f64)| {
        let id = token.parse().map_err(|_| {
            invalid!("logit_bias has the key `{}`, which is not a token's id", token.escape_debug())
        })?;
        require!(bias.abs() <= 1e6, "logit_bias must be from -1e6 to 1e6, not {bias}");
        model.check_ids("logit_bias", &[id]).map(|()| (id, bias as f32))
    };
    biases.iter().map(parse).collect()
}

/// These are not fields of a rollout, so errors use SGLang's names for them.
fn check_logprobs(
    logprobs: &LogprobParams,
    fields: &RequestFields,
    model: &LanguageModel,
) -> Result<()> {
    let is_in_prompt = logprobs.prompt_start <= fields.prompt_ids().iter().map(Vec::len).min();
    require_field!("logprob_start_len", is_in_prompt, "is past the end of the prompt");
    let max_top = MAX_REPORTED_TOKENS.min(model.vocab_size);
    require_field!("top_logprobs_num", logprobs.top_count <= max_top, "must be at most {max_top}");
    let fits = logprobs.token_ids.len() <= MAX_REPORTED_TOKENS;
    require_field!("token_ids_logprob", fits, "takes up to {MAX_REPORTED_TOKENS} tokens");
    check_ids(model, "token_ids_logprob", &logprobs.token_ids)
}
