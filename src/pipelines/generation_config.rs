//! `generation_config.json`: a checkpoint's suppressed tokens and recommended sampling parameters.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::{Result, from_json, invalid};

pub const FILE: &str = "generation_config.json";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GenerationConfig {
    pub eos_token_id: Value,
    pub suppress_tokens: Option<Vec<u32>>,
    pub begin_suppress_tokens: Option<Vec<u32>>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    pub do_sample: Option<bool>,
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub max_new_tokens: Option<usize>,
    pub max_length: Option<usize>,
    pub min_new_tokens: Option<usize>,
    pub stop_strings: Value,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// How long a completion may be when its request does not say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DefaultLength {
    pub new_tokens: usize,
    /// The limit on the prompt and the completion together.
    pub total_tokens: usize,
}

impl DefaultLength {
    pub const fn new_tokens(new_tokens: usize) -> Self {
        Self { new_tokens, total_tokens: usize::MAX }
    }
}

/// The ways of decoding that transformers has and we lack, each with the value that turns it off.
fn unsupported() -> Value {
    json!({
        "num_beams": 1, "num_beam_groups": 1, "penalty_alpha": 0, "dola_layers": null,
        "typical_p": 1, "top_h": null, "epsilon_cutoff": 0, "eta_cutoff": 0, "guidance_scale": 1,
        "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
        "min_length": 0, "max_time": null, "exponential_decay_length_penalty": null,
        "sequence_bias": null, "forced_bos_token_id": null, "forced_eos_token_id": null,
        "force_words_ids": null, "constraints": null, "token_healing": false,
        "watermarking_config": null, "num_return_sequences": 1,
    })
}

impl GenerationConfig {
    /// `json` is the file's, or `config.json`'s for a checkpoint that has none.
    pub fn parse(json: Value, vocab_size: usize) -> Result<Self> {
        let mut config: Self = from_json(json)?;
        let eos_token_ids = config.eos_token_id.clone();
        let is_eos = |token: u32| {
            eos_token_ids == token
                || eos_token_ids.as_array().is_some_and(|ids| ids.contains(&token.into()))
        };
        // As in transformers, an EOS token is never banned.
        let banned = config.bad_words_ids.iter().flatten().filter_map(|word| match word[..] {
            [token] if !is_eos(token) => Some(token),
            _ => None,
        });
        config.suppress_tokens.get_or_insert_default().extend(banned);
        for tokens in [&mut config.suppress_tokens, &mut config.begin_suppress_tokens] {
            tokens.get_or_insert_default().retain(|&token| (token as usize) < vocab_size);
            tokens.take_if(|tokens| tokens.is_empty());
        }
        Ok(config)
    }

    pub fn check_supported(&self) -> Result<()> {
        let unsupported = unsupported();
        let is_on = |(name, value): &(&String, &Value)| {
            let Some(off) = unsupported.get(name) else { return false };
            let is_same_number = off.as_f64().is_some() && value.as_f64() == off.as_f64();
            !value.is_null() && *value != off && !is_same_number
        };
        let has_phrases = self.bad_words_ids.iter().flatten().any(|word| word.len() > 1);
        let name = self.rest.iter().find(is_on).map(|(name, _)| name.as_str());
        match name.or(has_phrases.then_some("bad_words_ids of several tokens")) {
            Some(name) => Err(invalid!(
                "the model's {FILE} asks for {name}, which is not supported; remove it there, or use \
                 /v1/completions, /generate or a rollout, which take no sampling from that file"
            )),
            None => Ok(()),
        }
    }
}
