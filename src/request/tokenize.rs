//! Turning a request's prompts or conversations into token ids, and the memory that this takes.

use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::fields::RequestFields;
use crate::error::{Result, invalid, require_field};
use crate::memory::{JsonSize, Limits, within_limit};
use crate::pipelines::LanguageModel;

/// The least that a prompt's token takes, with its copies in the reply.
const ECHOED_TOKEN_BYTES: f64 = 24.0;

/// No vocabulary has tokens this long on average, so a longer text is not worth tokenizing.
const MAX_TOKEN_BYTES: usize = 64;

fn max_text_bytes(model: &LanguageModel) -> usize {
    MAX_TOKEN_BYTES * model.context_length
}

/// The sizes of texts that are to be tokenized one after another.
#[derive(Clone, Copy, Default)]
pub struct TextBytes {
    longest: usize,
    total: usize,
}

impl TextBytes {
    pub fn of(sizes: impl IntoIterator<Item = usize>) -> Self {
        let add = |Self { longest, total }, size: usize| Self {
            longest: longest.max(size),
            total: total + size,
        };
        sizes.into_iter().fold(Self::default(), add)
    }

    pub fn of_request(fields: &RequestFields) -> Self {
        let conversations =
            fields.messages.iter().flatten().map(|turns| JsonSize::of_value(turns).bytes);
        let variables = JsonSize::of_value(&fields.chat_template_kwargs).bytes;
        let sizes = fields.prompts.iter().flatten().map(String::len).chain(conversations);
        Self::of(sizes.map(|size| size + variables))
    }

    /// The tokenizer takes some 180 times the size of its current text, and each byte of the other
    /// texts may have become an id.
    pub fn scratch_bytes(self) -> f64 {
        200.0 * self.longest as f64 + 16.0 * (self.total - self.longest) as f64
    }

    /// The same for prompts, which are refused unread if they cannot fit the context.
    pub fn prompt_scratch_bytes(self, model: &LanguageModel) -> f64 {
        let limit = max_text_bytes(model);
        if self.longest > limit { Self::of([limit]) } else { self }.scratch_bytes()
    }
}

/// A conversation in the chat template, with the variables that `fields` has for it.
pub fn render_chat(
    model: &LanguageModel,
    messages: &[Value],
    fields: &RequestFields,
) -> Result<String> {
    let mut variables: Map<_, _> =
        fields.chat_template_kwargs.clone().into_iter().flatten().collect();
    if let Some(continues) = fields.continue_final_message {
        variables.entry("continue_final_message").or_insert(continues.into());
    }
    model.chat_template.render(messages, &variables).map_err(|error| error.or_field("messages"))
}

pub fn tokenize(
    model: &LanguageModel,
    limits: Limits,
    fields: &RequestFields,
) -> Result<Vec<Vec<u32>>> {
    let count =
        fields.prompts.as_ref().map_or(0, Vec::len) + fields.messages.as_ref().map_or(0, Vec::len);
    within_limit("samples", count as f64, "max_rows", limits.rows as f64)
        .map_err(|error| error.for_field("samples_per_prompt"))?;
    // A template can make each short prompt a long one, so tokens are counted as they come.
    let tokens = Cell::new(0);
    let encode = |text: &str, adds_special_tokens| {
        require_field!(
            "input_ids",
            text.len() <= max_text_bytes(model),
            "of {} bytes cannot fit the context length of {}",
            text.len(),
            model.context_length
        );
        let ids = model.tokenizer.encode(text, adds_special_tokens)?;
        tokens.set(tokens.get() + ids.len());
        limits.check_bytes(ECHOED_TOKEN_BYTES * tokens.get() as f64).map(|()| ids)
    };
    // A template writes its own special tokens.
    let encode_chat = |messages: &[Value]| encode(&render_chat(model, messages, fields)?, false);
    let prompts = fields.prompts.iter().flatten();
    match (&fields.messages, fields.chat == Some(true)) {
        (Some(_), _) if fields.prompts.is_some() => {
            Err(invalid!(field = "messages", "messages and prompts cannot both be given"))
        }
        (Some(conversations), _) => conversations.iter().map(|turns| encode_chat(turns)).collect(),
        (None, true) => {
            prompts.map(|text| encode_chat(&[json!({"role": "user", "content": text})])).collect()
        }
        (None, false) if fields.chat_template_kwargs.is_some() => Err(invalid!(
            field = "chat_template_kwargs",
            "chat_template_kwargs needs messages, or `chat`"
        )),
        (None, false) if fields.continue_final_message == Some(true) => {
            Err(invalid!(field = "continue_final_message", "continue_final_message needs messages"))
        }
        (None, false) => prompts.map(|text| encode(text, true)).collect(),
    }
}
