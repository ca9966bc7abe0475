//! `generation_config.json`: a checkpoint's suppressed tokens and recommended sampling parameters.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::{Result, from_json, invalid};
use crate::rollout::request::Fields;

pub const FILE: &str = "generation_config.json";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GenerationConfig {
    pub eos_token_id: Value,
    suppress_tokens: Option<Vec<u32>>,
    begin_suppress_tokens: Option<Vec<u32>>,
    bad_words_ids: Option<Vec<Vec<u32>>>,
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    max_new_tokens: Option<usize>,
    max_length: Option<usize>,
    min_new_tokens: Option<usize>,
    stop_strings: Value,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// How long a completion may be when its request does not say.
#[derive(Clone, Copy)]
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
            tokens
                .iter_mut()
                .for_each(|tokens| tokens.retain(|&token| (token as usize) < vocab_size));
            tokens.take_if(|tokens| tokens.is_empty());
        }
        Ok(config)
    }

    /// Suppressed tokens apply on every route, as the EOS tokens do.
    pub fn apply_suppressed_tokens(&self, fields: &mut Fields) {
        fields.suppress_tokens =
            fields.suppress_tokens.take().or_else(|| self.suppress_tokens.clone());
        fields.begin_suppress_tokens =
            fields.begin_suppress_tokens.take().or_else(|| self.begin_suppress_tokens.clone());
    }

    /// Fills in the recommended sampling parameters, as people expect of a chat. Returns the file's
    /// length limit in place of `length`, if it has one.
    pub fn apply_sampling_defaults(
        &self,
        fields: &mut Fields,
        length: DefaultLength,
    ) -> Result<DefaultLength> {
        self.check_supported()?;
        let temperature = if self.do_sample == Some(false) { Some(0.0) } else { self.temperature };
        fields.temperature = fields.temperature.or(temperature);
        fields.top_k = fields.top_k.or(self.top_k.filter(|&count| count > 0));
        fields.top_p = fields.top_p.or(self.top_p);
        fields.min_p = fields.min_p.or(self.min_p);
        if fields.repetition_penalty.is_none() && self.repetition_penalty.is_some() {
            // The value was chosen for transformers, which also penalizes the prompt's tokens.
            fields.repetition_penalty = self.repetition_penalty;
            fields.penalize_prompt = None;
        }
        let at_least =
            self.min_new_tokens.map(|count| count.min(fields.max_new_tokens.unwrap_or(count)));
        fields.min_new_tokens = fields.min_new_tokens.or(at_least);
        if fields.stop.is_none() {
            let listed = if self.stop_strings.is_string() {
                json!([self.stop_strings])
            } else {
                self.stop_strings.clone()
            };
            fields.stop = from_json(listed)
                .map_err(|error| error.within(format!("stop_strings in {FILE}")))?;
        }
        Ok(match (self.max_new_tokens, self.max_length) {
            (Some(new_tokens), _) => DefaultLength::new_tokens(new_tokens),
            (None, Some(total_tokens)) => DefaultLength { total_tokens, ..length },
            (None, None) => length,
        })
    }

    fn check_supported(&self) -> Result<()> {
        let unsupported = unsupported();
        let is_on = |(name, value): &(&String, &Value)| {
            let Some(off) = unsupported.get(name) else { return false };
            !value.is_null()
                && *value != off
                && (off.as_f64().is_none() || value.as_f64() != off.as_f64())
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
