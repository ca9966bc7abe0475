//! A request as it was sent, before it has met a model.

use serde_json::Value;

use super::array::{Array, Arrays};
use super::fields::RequestFields;
use super::json::{parse_directly, typed};
use super::message::Message;
use crate::error::{Result, invalid, require};
use crate::files;
use crate::pipelines::DefaultLength;
use crate::structured_output::ChatMarkup;

/// What to roll out: G prompts with K samples each. `docs/rollouts.md` describes the fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RawRequest {
    pub(crate) fields: RequestFields,
    pub(crate) tensors: Arrays,
    pub(crate) options: RequestOptions,
}

/// What a route or a command adds to a request. None of it is stored in a trajectory's fields.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestOptions {
    /// About what the route ignored.
    pub warnings: Vec<String>,
    /// Record every step's noise, mean and guided velocity.
    pub debug_tensors: bool,
    pub reply_cost: ReplyCost,
    /// For a request without `max_new_tokens`; by default, 128 tokens.
    pub default_length: Option<DefaultLength>,
    pub logprobs: LogprobParams,
    pub chat_markup: ChatMarkup,
}

/// The memory that a route takes to encode its reply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ReplyCost {
    /// Copies of the whole result.
    pub copies: f64,
    /// Copies of the one sample that is being encoded.
    pub sample_copies: f64,
    pub fixed_bytes: f64,
    /// Whether the reply repeats the prompt, and any conditions, for each sample.
    pub repeats_prompt: bool,
}

/// What a reply for text has beside the sampled tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogprobParams {
    pub returns_logprobs: bool,
    /// Whether each sample repeats the prompt, as text or as ids.
    pub returns_prompt: bool,
    /// The prompt's tokens after this index are scored.
    pub prompt_start: Option<usize>,
    /// Whether the prompt is scored at the request's temperature, and not at 1.
    pub prompt_uses_temperature: bool,
    /// How many of the likeliest tokens are reported at each position.
    pub top_count: usize,
    /// Tokens whose log-probabilities are reported at each position.
    pub token_ids: Vec<u32>,
}

impl From<RequestFields> for RawRequest {
    fn from(fields: RequestFields) -> Self {
        Self { fields, ..Self::default() }
    }
}

impl RawRequest {
    pub fn from_json(json: &str) -> Result<Self> {
        let fields = match parse_directly(json) {
            Some(fields) => fields,
            None => parse_fields(files::parse_json(json)?)?,
        };
        Ok(fields.into())
    }

    /// Reads a tensor message, or JSON in UTF-8 or UTF-16.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if Message::starts(bytes) {
            return Self::from_message(Message::parse(bytes)?);
        }
        require!(
            !Message::is_pickle(bytes),
            "pickles are never read; send JSON or a tensor message (safetensors)"
        );
        Self::from_json(&files::decode_text(bytes)?)
    }

    pub(crate) fn from_message(Message { json, tensors }: Message) -> Result<Self> {
        Ok(Self { tensors, ..parse_fields(json)?.into() })
    }

    /// Adds a request tensor, such as `initial_latents` or `conditions.embeds`.
    pub fn with_tensor(mut self, name: &str, tensor: Array) -> Self {
        self.tensors.insert(name.to_owned(), tensor);
        self
    }
}

fn parse_fields(json: Value) -> Result<RequestFields> {
    let Value::Object(mut fields) = json else {
        let example = r#"{"prompts": ["a red circle"]}"#;
        return Err(invalid!("a request is a JSON object, such as {example}"));
    };
    require!(
        field = "guidance_scale",
        fields.shift_remove("guidance_scale").is_none_or(|value| value.is_null()),
        "`guidance_scale` is ambiguous between model families; use `cfg_scale` for classifier-free guidance \
         (`embedded_guidance` is FLUX.1's distilled kind)"
    );
    typed(Value::Object(fields))
}
