//! A language model's routes, and the fields that they share.

mod call;
mod choices;
pub mod generate;
pub mod masks;
mod message_parser;
mod messages;
pub mod openai;
mod prompts;
mod structured;
pub mod tokens;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::compat::{self, FreshSeed};
use crate::request::{Lora, RawRequest};
use crate::server::Failure;
use prompts::Prompt;

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a whole number from 0, or -1 for any seed")]
enum Seed {
    Given(u64),
    Fresh(FreshSeed),
}

impl Seed {
    fn given(self) -> Option<u64> {
        if let Self::Given(seed) = self { Some(seed) } else { None }
    }
}

/// One value, or one for each prompt.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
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
            Self::Listed(values) => values,
            Self::One(value) => vec![value],
        }
    }
}

/// Declares a body that has the sampling fields after its own.
macro_rules! sampling_body {
    ($name:ident { $($fields:tt)* }) => {
        #[derive(Default, serde::Deserialize, utoipa::ToSchema)]
        pub struct $name {
            $($fields)*
            n: Option<usize>,
            temperature: Option<f64>,
            top_k: Option<i64>,
            top_p: Option<f64>,
            min_p: Option<f64>,
            frequency_penalty: Option<f64>,
            presence_penalty: Option<f64>,
            repetition_penalty: Option<f64>,
            /// Whether `repetition_penalty` counts the prompt too. As in SGLang, it does not by default.
            penalize_prompt: Option<bool>,
            suppress_tokens: Option<Vec<u32>>,
            begin_suppress_tokens: Option<Vec<u32>>,
            logit_bias: Option<std::collections::BTreeMap<String, f64>>,
            stop: Option<Each<String>>,
            stop_token_ids: Option<Vec<u32>>,
            ignore_eos: Option<bool>,
            no_stop_trim: Option<bool>,
            skip_special_tokens: Option<bool>,
            json_schema: Option<crate::request::JsonSchema>,
            regex: Option<String>,
            ebnf: Option<String>,
            #[serde(flatten)]
            #[schema(ignore)]
            rest: serde_json::Map<String, serde_json::Value>,
        }

        impl $name {
            fn sampling(&self) -> Result<crate::request::RequestFields, Failure> {
                super::check_rest(&self.rest)?;
                Ok(crate::request::RequestFields {
                    samples_per_prompt: self.n,
                    temperature: self.temperature,
                    top_k: self.top_k,
                    top_p: self.top_p,
                    min_p: self.min_p,
                    frequency_penalty: self.frequency_penalty,
                    presence_penalty: self.presence_penalty,
                    repetition_penalty: self.repetition_penalty,
                    penalize_prompt: self.penalize_prompt.or(Some(false)),
                    suppress_tokens: self.suppress_tokens.clone(),
                    begin_suppress_tokens: self.begin_suppress_tokens.clone(),
                    logit_bias: self.logit_bias.clone(),
                    stop: self.stop.clone().map(Each::into_vec),
                    stop_token_ids: self.stop_token_ids.clone(),
                    ignore_eos: self.ignore_eos,
                    no_stop_trim: self.no_stop_trim,
                    skip_special_tokens: self.skip_special_tokens,
                    json_schema: self.json_schema.clone().filter(|schema| !schema.0.is_empty()),
                    regex: self.regex.clone().filter(|pattern| !pattern.is_empty()),
                    ebnf: self.ebnf.clone().filter(|grammar| !grammar.is_empty()),
                    ..Default::default()
                })
            }
        }
    };
}
use sampling_body;

/// Fields that cannot change a result here.
const WITHOUT_EFFECT: [&str; 15] = [
    "store",
    "prediction",
    "prompt_cache_retention",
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
    // sglang-router adds this to every chat.
    "stream_reasoning",
];

/// Any other field passes only if it asks for nothing.
fn check_rest(rest: &Map<String, Value>) -> Result<(), Failure> {
    compat::check_length("body", rest.len())?;
    let asks = |(name, value): &(&String, &Value)| {
        let harmless = match name.as_str() {
            // Where these are not fields, there are no tools to choose among.
            "tool_choice" | "function_call" => vec![json!("none"), json!("auto")],
            "modalities" => vec![json!(["text"])],
            "best_of" | "length_penalty" => vec![json!(1), json!(1.0)],
            _ => Vec::new(),
        };
        !WITHOUT_EFFECT.contains(&name.as_str())
            && !compat::asks_for_nothing(value)
            && !harmless.contains(value)
    };
    rest.iter()
        .find(asks)
        .map_or(Ok(()), |(name, _)| Err(Failure::of_field(name, "is not supported")))
}

/// These routes name an adapter that has been loaded, or take a rollout's `lora` list.
fn adapters(name: Option<&str>, lora: Option<&Value>) -> Result<Option<Vec<Lora>>, Failure> {
    match (name, compat::adapters(lora)?) {
        (Some(_), Some(_)) => {
            Err(Failure::of_field("lora", "cannot be given beside an adapter's name"))
        }
        (Some(""), None) => Ok(Some(Vec::new())),
        (Some(name), None) => Ok(Some(vec![Lora { name: name.to_owned(), scale: 1.0 }])),
        (None, listed) => Ok(listed),
    }
}

/// For a field that is one of the template's variables, which win over it.
fn set_switch(variables: &mut Option<BTreeMap<String, Value>>, name: &str, field: Option<bool>) {
    if let Some(is_on) = field {
        variables.get_or_insert_default().entry(name.to_owned()).or_insert(is_on.into());
    }
}

fn with_prompt(mut request: RawRequest, prompt: Prompt) -> RawRequest {
    match prompt {
        Prompt::Text(text) => request.fields.prompts = Some(vec![text]),
        Prompt::Ids(ids) => request.fields.input_ids = Some(vec![ids]),
    }
    request
}
