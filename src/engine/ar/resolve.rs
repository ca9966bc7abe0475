//! Checking a request for text, turning its prompts into tokens, and filling in its defaults.

use std::cell::Cell;

use serde_json::{Map, Value, json};

use crate::error::{Result, invalid, require};
use crate::memory::{Limits, within_limit};
use crate::pipelines::{DefaultLength, LanguageModel};
use crate::rollout::request::Fields;
use crate::samplers::noise::{self, SEED_LIMIT};

pub const DEFAULT_LENGTH: DefaultLength = DefaultLength::new_tokens(128);

const MOST_ROWS: usize = 1 << 20;
const MOST_STOPS: usize = 256;
const MOST_STOP_BYTES: usize = 1024;

/// The least that a prompt's token takes, with its copies in the echoed request.
const ECHOED_TOKEN_BYTES: f64 = 24.0;

/// No vocabulary has tokens this long on average, so a longer text is not worth tokenizing.
const MAX_TOKEN_BYTES: usize = 64;

/// Without `max_new_tokens`, it gets `default` or what the context has left. Resolving twice changes nothing.
pub fn resolve(
    language: &LanguageModel,
    limits: Limits,
    mut fields: Fields,
    default: DefaultLength,
) -> Result<Fields> {
    fields.check_kind(true)?;
    let prompts =
        fields.input_ids.take().map_or_else(|| tokenize(language, limits, &fields), Ok)?;
    require!(!prompts.is_empty(), "a request needs at least one of prompts, messages or input_ids");
    let counts = [fields.prompts.as_ref().map(Vec::len), fields.messages.as_ref().map(Vec::len)];
    require!(
        counts.into_iter().flatten().all(|count| count == prompts.len()),
        "input_ids and the texts beside them differ in number"
    );
    for prompt in &prompts {
        require!(!prompt.is_empty(), "input_ids must come to at least one token");
        language.check_ids("input_ids", prompt)?;
    }

    let (longest, context) =
        (prompts.iter().map(Vec::len).max().unwrap_or(0), language.context_length);
    let is_open_ended = fields.max_new_tokens.is_none();
    require!(
        longest + usize::from(is_open_ended) <= context,
        "input_ids has {longest} tokens, which leave no room in the context length of {context}"
    );
    let usual = default.new_tokens.min(default.total_tokens.saturating_sub(longest).max(1));
    let most = *fields
        .max_new_tokens
        .get_or_insert(usual.max(fields.min_new_tokens.unwrap_or(0)).min(context - longest));
    require!(
        most <= context - longest,
        "max_new_tokens of {most} after a prompt of {longest} tokens would pass the context length of {context}"
    );
    require!(
        *fields.min_new_tokens.get_or_insert(0) <= most,
        "min_new_tokens must be at most the {most} tokens that are allowed"
    );

    let group = *fields.samples_per_prompt.get_or_insert(1);
    require!(group > 0, "samples_per_prompt must be at least 1");
    within_limit(
        "samples",
        prompts.len() as f64 * group as f64,
        "max_rows",
        limits.rows.min(MOST_ROWS) as f64,
    )?;
    let rows = prompts.len() * group;
    noise::fill_id_and_seeds(&mut fields, rows)?;
    let seeds = fields.seeds.as_deref().unwrap_or_default();
    require!(seeds.len() == rows, "seeds has {} entries for {rows} samples", seeds.len());
    require!(
        seeds.iter().chain(&fields.seed).all(|&seed| seed < SEED_LIMIT),
        "seeds must be below 2^63"
    );
    within_limit(
        "bytes in its id",
        fields.id.as_ref().map_or(0, String::len) as f64,
        "max_prompt_bytes",
        limits.prompt_bytes as f64,
    )?;
    fields.input_ids = Some(prompts);
    sampling(&mut fields)?;
    stops(language, &mut fields)?;
    suppressions(language, &mut fields)?;
    biases(language, &fields).map(|_| fields)
}

fn max_text_bytes(language: &LanguageModel) -> usize {
    MAX_TOKEN_BYTES * language.context_length
}

/// The sizes of the texts that are to be tokenized, one after another.
#[derive(Clone, Copy, Default)]
pub struct TextBytes {
    longest: usize,
    total: usize,
}

impl TextBytes {
    pub fn of(sizes: impl IntoIterator<Item = usize>) -> Self {
        let add = |all: Self, size: usize| Self {
            longest: all.longest.max(size),
            total: all.total + size,
        };
        sizes.into_iter().fold(Self::default(), add)
    }

    /// The tokenizer takes some 180 times the size of the text that it is on, and each byte of the
    /// others may have become an id.
    pub fn scratch_bytes(self) -> f64 {
        200.0 * self.longest as f64 + 16.0 * (self.total - self.longest) as f64
    }

    /// For prompts, which are refused unread if they cannot fit the context.
    pub fn tokenizing_bytes(self, language: &LanguageModel) -> f64 {
        if self.longest > max_text_bytes(language) {
            return Self::of([max_text_bytes(language)]).scratch_bytes();
        }
        self.scratch_bytes()
    }
}

/// A conversation in the chat template, with the variables that `fields` has for it.
pub fn render(language: &LanguageModel, messages: &[Value], fields: &Fields) -> Result<String> {
    let mut variables: Map<_, _> =
        fields.chat_template_kwargs.clone().into_iter().flatten().collect();
    if let Some(continues) = fields.continue_final_message {
        variables.entry("continue_final_message").or_insert(continues.into());
    }
    language.chat_template.render(messages, &variables)
}

fn tokenize(language: &LanguageModel, limits: Limits, fields: &Fields) -> Result<Vec<Vec<u32>>> {
    let count =
        fields.prompts.as_ref().map_or(0, Vec::len) + fields.messages.as_ref().map_or(0, Vec::len);
    within_limit("samples", count as f64, "max_rows", limits.rows as f64)?;
    // A template can make each short prompt a long one, so they are counted as they come.
    let tokens = Cell::new(0);
    let encode = |text: &str, marks| {
        let (bytes, context) = (text.len(), language.context_length);
        require!(
            bytes <= max_text_bytes(language),
            "input_ids of {bytes} bytes cannot fit the context length of {context}"
        );
        let ids = language.tokenizer.encode(text, marks)?;
        tokens.set(tokens.get() + ids.len());
        limits.check_bytes(ECHOED_TOKEN_BYTES * tokens.get() as f64).map(|()| ids)
    };
    // A template writes its own first token.
    let converse = |messages: &[Value]| encode(&render(language, messages, fields)?, false);
    let prompts = fields.prompts.iter().flatten();
    match (&fields.messages, fields.chat == Some(true)) {
        (Some(_), _) if fields.prompts.is_some() => {
            Err(invalid!("messages and prompts cannot both be given"))
        }
        (Some(all), _) => all.iter().map(|own| converse(own)).collect(),
        (None, true) => {
            prompts.map(|text| converse(&[json!({"role": "user", "content": text})])).collect()
        }
        (None, false) if fields.chat_template_kwargs.is_some() => {
            Err(invalid!("chat_template_kwargs needs messages, or `chat`"))
        }
        (None, false) if fields.continue_final_message == Some(true) => {
            Err(invalid!("continue_final_message needs messages"))
        }
        (None, false) => prompts.map(|text| encode(text, true)).collect(),
    }
}

fn sampling(fields: &mut Fields) -> Result<()> {
    let ranges = [
        ("temperature", &mut fields.temperature, 1.0, 0.0..=100.0),
        ("top_p", &mut fields.top_p, 1.0, 0.0..=1.0),
        ("min_p", &mut fields.min_p, 0.0, 0.0..=1.0),
        ("frequency_penalty", &mut fields.frequency_penalty, 0.0, -2.0..=2.0),
        ("presence_penalty", &mut fields.presence_penalty, 0.0, -2.0..=2.0),
        ("repetition_penalty", &mut fields.repetition_penalty, 1.0, 0.01..=2.0),
    ];
    for (name, field, usual, range) in ranges {
        let value = *field.get_or_insert(usual);
        require!(
            range.contains(&value),
            "{name} must be from {} to {}, not {value}",
            range.start(),
            range.end()
        );
    }
    require!(fields.top_p > Some(0.0), "top_p must be above 0");
    let top_k = *fields.top_k.get_or_insert(-1);
    require!(top_k == -1 || top_k > 0, "top_k must be at least 1, or -1 for all, not {top_k}");
    Ok(())
}

fn stops(language: &LanguageModel, fields: &mut Fields) -> Result<()> {
    fields.ignore_eos.get_or_insert(false);
    fields.no_stop_trim.get_or_insert(false);
    fields.skip_special_tokens.get_or_insert(true);
    let (strings, ids) =
        (fields.stop.get_or_insert_default(), fields.stop_token_ids.get_or_insert_default());
    let fit = strings.len() <= MOST_STOPS
        && strings.iter().all(|own| (1..=MOST_STOP_BYTES).contains(&own.len()));
    require!(fit, "stop takes up to {MOST_STOPS} strings of 1 to {MOST_STOP_BYTES} bytes");
    require!(ids.len() <= MOST_STOPS, "stop_token_ids takes up to {MOST_STOPS} tokens");
    language.check_ids("stop_token_ids", ids)
}

fn suppressions(language: &LanguageModel, fields: &mut Fields) -> Result<()> {
    language.generation_config.apply_suppressed_tokens(fields);
    let always = fields.suppress_tokens.as_deref().unwrap_or_default();
    let at_first = fields.begin_suppress_tokens.as_deref().unwrap_or_default();
    language.check_ids("suppress_tokens", always)?;
    language.check_ids("begin_suppress_tokens", at_first)?;
    require!(
        always.len() + at_first.len() < language.vocab_size,
        "suppress_tokens must list fewer tokens than the vocabulary has"
    );
    Ok(())
}

pub(super) fn biases(language: &LanguageModel, fields: &Fields) -> Result<Vec<(u32, f32)>> {
    let parse = |(token, &bias): (&String, &f64)| {
        let id = token.parse().map_err(|_| {
            invalid!("logit_bias has the key `{}`, which is not a token's id", token.escape_debug())
        })?;
        require!(bias.abs() <= 1e6, "logit_bias must be from -1e6 to 1e6, not {bias}");
        language.check_ids("logit_bias", &[id]).map(|()| (id, bias as f32))
    };
    let count = fields.logit_bias.as_ref().map_or(0, |biases| biases.len());
    require!(count <= language.vocab_size, "logit_bias has more entries than the vocabulary");
    fields.logit_bias.iter().flatten().map(parse).collect()
}
