//! `tokenizer_config.json`, and the older files that stand in for parts of it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use crate::checkpoint::Checkpoint;
use crate::error::{Result, from_json, require};

pub const FILE: &str = "tokenizer_config.json";

/// In the order that transformers adds them to a vocabulary that lacks them.
const NAMED: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

#[derive(Clone, Default, Deserialize)]
pub struct Added {
    pub content: String,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    #[serde(default)]
    single_word: bool,
    normalized: Option<bool>,
    #[serde(default)]
    pub special: bool,
}

impl Added {
    pub fn special(content: impl Into<String>) -> Self {
        Self { content: content.into(), special: true, ..Self::default() }
    }

    pub fn token(&self) -> AddedToken {
        AddedToken::from(&self.content, self.special)
            .normalized(self.normalized.unwrap_or(!self.special))
            .lstrip(self.lstrip)
            .rstrip(self.rstrip)
            .single_word(self.single_word)
    }

    /// A special token is written as its text, or as an object.
    fn from_value(key: &str, value: &Value) -> Result<Self> {
        match value {
            Value::String(content) => Ok(Self::special(content)),
            _ => from_json(value.clone()).map_err(|error| error.within(key)),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub tokenizer_class: Option<String>,
    pub add_bos_token: Option<bool>,
    pub add_eos_token: Option<bool>,
    pub add_prefix_space: Option<bool>,
    pub legacy: Option<bool>,
    pub extra_ids: Option<u16>,
    pub padding_side: Option<Side>,
    pub truncation_side: Option<Side>,
    pub split_special_tokens: Option<bool>,
    pub clean_up_tokenization_spaces: Option<bool>,
    #[serde(rename = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output")]
    pub cleans_up_bpe: Option<bool>,
    /// "No limit" is written as 1e30.
    pub model_max_length: Option<f64>,
    pub max_len: Option<f64>,
    added_tokens_decoder: Option<BTreeMap<u32, Added>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
    /// The same, under the names that the files have.
    #[serde(skip)]
    given: Map<String, Value>,
}

#[derive(Deserialize)]
struct Numbered {
    id: u32,
    #[serde(flatten)]
    token: Added,
}

impl Settings {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let mut settings: Self = checkpoint.optional_json(FILE)?.unwrap_or_default();
        let unsupported = [
            ("fast_tokenizer_files", Value::Null),
            ("init_inputs", json!([])),
            ("sanitize_control_tokens", json!(false)),
            ("vocab", Value::Null),
            ("merges", Value::Null),
        ];
        for (key, off) in unsupported {
            let is_off =
                settings.rest.get(key).is_none_or(|value| value.is_null() || *value == off);
            require!(is_off, "{}: {key} is not supported", checkpoint.place(FILE));
        }
        settings.given = settings.rest.clone();
        let rest = &mut settings.rest;
        if rest.get("extra_special_tokens").is_none_or(is_empty)
            && let Some(tokens) = rest.shift_remove("additional_special_tokens")
        {
            rest.insert("extra_special_tokens".to_owned(), tokens);
        }
        settings.name_extra_tokens();
        if settings.added_tokens_decoder.is_none() {
            settings.read_special_tokens_map(checkpoint)?;
        }
        Ok(settings)
    }

    fn read_special_tokens_map(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let older: Map<String, Value> =
            checkpoint.optional_json("special_tokens_map.json")?.unwrap_or_default();
        let mark_special = |token: &mut Value| {
            if token.get("content").is_some() {
                token["special"] = true.into();
            }
        };
        self.given.extend(older.clone());
        for (key, mut value) in older {
            mark_special(&mut value);
            value.as_array_mut().into_iter().flatten().for_each(mark_special);
            match (self.rest.get_mut(&key), value) {
                (Some(Value::Array(known)), Value::Array(more)) => known.extend(more),
                (_, value) => drop(self.rest.insert(key, value)),
            }
        }
        self.name_extra_tokens();
        Ok(())
    }

    /// Extra tokens that come as an object have names, as `image_token` has.
    fn name_extra_tokens(&mut self) {
        if let Some(Value::Object(named)) = self.rest.get("extra_special_tokens").cloned() {
            self.rest.shift_remove("extra_special_tokens");
            self.rest.insert("model_specific_special_tokens".to_owned(), named.into());
        }
    }

    /// Names a token unless the files do, even as `null`.
    pub fn name_by_default(&mut self, key: &str, token: &str) {
        self.rest.entry(key).or_insert_with(|| token.into());
    }

    /// The key that makes this text a token.
    pub fn key_of(&self, token: &str) -> &str {
        let found = self.given.iter().find(|(_, value)| mentions(value, token));
        found.map_or("added_tokens_decoder or its vocabulary", |(key, _)| key)
    }

    pub fn named(&self, key: &str) -> Result<Option<Added>> {
        let value = self.rest.get(key).filter(|value| !value.is_null());
        value.map(|value| Added::from_value(key, value)).transpose()
    }

    /// The usual seven, and then the model's own.
    pub fn all_named(&self) -> Result<Vec<Added>> {
        let usual = NAMED.into_iter().filter_map(|key| self.named(key).transpose());
        let keyed = self.rest.iter().filter(|(key, value)| {
            let is_token = value.is_string() || value.get("content").is_some();
            is_token && key.ends_with("_token") && !NAMED.contains(&key.as_str())
        });
        let listed = self.rest.get("model_specific_special_tokens").and_then(Value::as_object);
        let specific = keyed.chain(listed.into_iter().flatten());
        usual.chain(specific.map(|(key, value)| Added::from_value(key, value))).collect()
    }

    /// The special tokens that have no name, if the files list any.
    pub fn extra(&self) -> Result<Option<Vec<Added>>> {
        let keys = ["extra_special_tokens", "additional_special_tokens"];
        let listed = keys.into_iter().find_map(|key| self.rest.get_key_value(key));
        let tokens = listed.map(|(key, value)| {
            require!(value.is_null() || value.is_array(), "{key} must be a list of tokens");
            let values = value.as_array().into_iter().flatten();
            values.map(|value| Added::from_value(key, value)).collect()
        });
        tokens.transpose()
    }

    /// The added tokens, by the ids that are listed for them. `in_file` is `tokenizer.json`'s list.
    pub fn added(&self, checkpoint: &Checkpoint, in_file: &Value) -> Result<BTreeMap<u32, Added>> {
        if let Some(listed) = &self.added_tokens_decoder {
            return Ok(listed.clone());
        }
        let named = NAMED.into_iter().filter_map(|key| self.named(key).transpose());
        let mut special: Vec<Added> = named.collect::<Result<_>>()?;
        if self.rest.contains_key("extra_special_tokens") {
            special.extend(self.extra()?.unwrap_or_default());
        }
        let older: BTreeMap<String, u32> =
            checkpoint.optional_json("added_tokens.json")?.unwrap_or_default();
        let older = older.into_iter().map(|(content, id)| {
            let special = special.iter().any(|token| token.content == content);
            (id, Added { content, special, ..Added::default() })
        });
        let in_file: Option<Vec<Numbered>> =
            from_json(in_file.clone()).map_err(|error| error.within("added_tokens"))?;
        let in_file = in_file.into_iter().flatten().map(|Numbered { id, token }| (id, token));
        Ok(older.chain(in_file).collect())
    }
}

fn mentions(value: &Value, token: &str) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| mentions(item, token)),
        Value::Object(items) => items.values().any(|item| mentions(item, token)),
        _ => value == token,
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(items) => items.is_empty(),
        _ => value.is_null(),
    }
}
