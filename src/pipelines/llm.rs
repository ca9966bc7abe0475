//! A language model: its decoder, its tokenizer and its chat template.

use std::collections::BTreeSet;

use rollflow_kernels::PageShape;
use serde_json::Value;

use super::generation_config::{self, GenerationConfig};
use crate::checkpoint::{ChatTemplate, Checkpoint, Class, LlmTokenizer};
use crate::error::{Result, invalid, require};
use crate::lora::KeyMap;
use crate::models::text::decoder::{self, Decoder, classes::BY_MODEL_TYPE};
use crate::structured_output::GrammarCompiler;
use crate::weights::{Alias, Component, LANGUAGE_MODEL, Part, Plan};

/// With tied embeddings, an adapter's `lm_head` is our `embed_tokens`.
pub(super) const KEY_MAP: KeyMap = KeyMap {
    prefixes: &[("", LANGUAGE_MODEL), ("lycoris_", LANGUAGE_MODEL)],
    original: |module| Alias::find(&[("model.embed_tokens", "lm_head", Part::Whole)], module.name),
    ..KeyMap::NONE
};

pub struct LanguageModel {
    pub architecture: String,
    pub model_type: String,
    pub decoder: Decoder,
    pub tokenizer: LlmTokenizer,
    pub chat_template: ChatTemplate,
    /// The embedding's rows, which may be more than the tokenizer has tokens.
    pub vocab_size: usize,
    /// The most tokens in a prompt and its completion together.
    pub context_length: usize,
    pub eos_token_ids: Vec<u32>,
    pub page_shape: PageShape,
    pub generation_config: GenerationConfig,
    pub grammars: GrammarCompiler,
}

fn tied_name(stored: &str) -> Option<String> {
    decoder::published_name(stored).filter(|name| !name.ends_with("rotary_emb.inv_freq"))
}

fn untied_name(stored: &str) -> Option<String> {
    if stored.starts_with("lm_head.") { Some(stored.to_owned()) } else { tied_name(stored) }
}

/// As in transformers, `model_type` decides. `architectures` is checked to refuse other heads.
fn class_of(json: &Value) -> Result<&'static Class> {
    let names = BY_MODEL_TYPE.map(|(_, class)| class.name);
    let unsupported = |key: &str, value: &Value| {
        invalid!(
            "config.json's {key} {} is not supported; rollflow runs {}, and diffusers pipelines that have a model_index.json",
            value.as_str().unwrap_or("(none)").escape_debug(),
            names.join(", ")
        )
    };
    let architecture = &json["architectures"][0];
    for (key, name) in [("architectures", architecture), ("_class_name", &json["_class_name"])] {
        if !name.is_null() && !names.iter().any(|known| name == known) {
            return Err(unsupported(key, name));
        }
    }
    let found = BY_MODEL_TYPE.iter().find(|(model_type, _)| json["model_type"] == *model_type);
    found.map(|(_, class)| *class).ok_or_else(|| unsupported("model_type", &json["model_type"]))
}

impl LanguageModel {
    /// `json` is the checkpoint's `config.json`.
    pub(super) fn build(checkpoint: &Checkpoint, json: &Value, plan: &mut Plan) -> Result<Self> {
        let class = class_of(json)?;
        let config: decoder::Config = checkpoint.config_of("config.json", class)?;
        let tokenizer = LlmTokenizer::open(checkpoint)?;
        let chat_template = ChatTemplate::open(checkpoint)?;
        let file = checkpoint.optional_json::<Option<Value>>(generation_config::FILE)?.flatten();
        let source = if file.is_some() { generation_config::FILE } else { "config.json" };
        let generation_config =
            GenerationConfig::parse(file.unwrap_or_else(|| json.clone()), config.vocab_size)
                .map_err(|error| error.within(source))?;
        let listed = [&json["eos_token_id"], &generation_config.eos_token_id]
            .into_iter()
            .flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let named = chat_template.special_token("eos_token").and_then(|token| tokenizer.id(token));
        let ids = listed.filter_map(Value::as_u64).chain(named.map(u64::from));
        let eos_token_ids: BTreeSet<u32> =
            ids.filter(|&id| id < config.vocab_size as u64).map(|id| id as u32).collect();
        let eos_token_ids = Vec::from_iter(eos_token_ids);

        let published_name = if config.tie_word_embeddings { tied_name } else { untied_name };
        let component = Component::transformers(LANGUAGE_MODEL, class, published_name);
        let (rope, context_length) = config.rope()?;
        require!(context_length > 0, "max_position_embeddings must be at least 1");
        Ok(Self {
            architecture: class.name.to_owned(),
            model_type: json["model_type"].as_str().unwrap_or_default().to_owned(),
            decoder: plan.component(component, |scope| Decoder::causal_lm(scope, &config, rope)),
            tokenizer,
            chat_template,
            vocab_size: config.vocab_size,
            // Positions are exact in f32 up to here.
            context_length: context_length.min(1 << 24),
            grammars: GrammarCompiler::new(config.vocab_size, eos_token_ids.clone()),
            eos_token_ids,
            page_shape: PageShape {
                layers: config.num_hidden_layers,
                heads: config.num_attention_heads,
                kv_heads: config.num_kv_heads(),
                head_dim: config.head_dim(),
            },
            generation_config,
        })
    }

    pub fn check_ids(&self, field: &str, ids: &[u32]) -> Result<()> {
        let largest = ids.iter().max().map_or(0, |&id| id as usize);
        require!(
            largest < self.vocab_size,
            "{field} has the token {largest}, outside the vocabulary of {}",
            self.vocab_size
        );
        Ok(())
    }
}
