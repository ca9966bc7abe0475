//! A GGUF's vocabulary, as `tokenizer.json` and `tokenizer_config.json`.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::Gguf;
use crate::checkpoint::tokenizer::QWEN_WORDS;
use crate::error::{Result, invalid, require};

/// Values of `token_type`.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const PADDING: u64 = 5;

pub fn files(gguf: Gguf) -> Result<[Value; 2]> {
    let setting = |key: &str| gguf.get(&format!("tokenizer.ggml.{key}"));
    let array = |key: &str| {
        let key = format!("tokenizer.ggml.{key}");
        gguf.array(&key)?.ok_or_else(|| invalid!("{key} is missing, so there is no tokenizer"))
    };
    let tokens = array("tokens")?;
    let types = gguf.array("tokenizer.ggml.token_type")?.unwrap_or_default();
    let mut vocabulary = Map::new();
    let mut added = Vec::new();
    for (id, token) in tokens.iter().enumerate() {
        let token = token.as_str().ok_or_else(|| invalid!("tokenizer.ggml.tokens is not text"))?;
        let token_type = types.get(id).and_then(Value::as_u64).unwrap_or(1);
        if token_type != PADDING {
            vocabulary.entry(token).or_insert(id.into());
        }
        if matches!(token_type, UNKNOWN | CONTROL | USER_DEFINED) {
            added.push(json!({
                "id": id, "content": token, "special": token_type != USER_DEFINED,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }));
        }
    }
    let named = |name: &str| {
        let id = setting(&format!("{name}_token_id")).as_u64()?;
        Some((tokens.get(id as usize)?.as_str()?, id))
    };
    let mut config = json!({"chat_template": gguf.get("tokenizer.chat_template")});
    let tool_use = gguf.get("tokenizer.chat_template.tool_use");
    if !tool_use.is_null() {
        config["chat_template"] = json!({"default": config["chat_template"], "tool_use": tool_use});
    }
    for (ours, theirs) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        if let Some((token, _)) = named(theirs) {
            config[format!("{ours}_token")] = token.into();
        }
    }

    let (mut file, adds_bos) = match setting("model").as_str() {
        Some("gpt2") => {
            let pre = setting("pre").as_str().unwrap_or_default();
            let mut file = byte_level(pre)?;
            file["model"]["merges"] = array("merges")?.into();
            config["tokenizer_class"] = "TokenizersBackend".into();
            (file, pre == "llama-bpe")
        }
        Some("llama") => {
            config["tokenizer_class"] = "LlamaTokenizer".into();
            config["add_prefix_space"] =
                setting("add_space_prefix").as_bool().unwrap_or(true).into();
            (json!({"model": {"merges": merges_by_score(&vocabulary, &array("scores")?)}}), true)
        }
        _ => {
            let model = setting("model");
            return Err(invalid!("tokenizer.ggml.model is {model}; rollflow reads gpt2 and llama"));
        }
    };
    file["model"]["vocab"] = vocabulary.into();
    file["added_tokens"] = added.into();

    let mut pieces = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
    let mut special_tokens = Map::new();
    for (name, by_default) in [("bos", adds_bos), ("eos", false)] {
        if setting(&format!("add_{name}_token")).as_bool().unwrap_or(by_default) {
            let token = named(name);
            require!(token.is_some(), "tokenizer.ggml.{name}_token_id names no token");
            let (texts, ids): (Vec<_>, Vec<_>) = token.into_iter().unzip();
            special_tokens
                .insert(name.to_owned(), json!({"id": name, "ids": ids, "tokens": texts}));
            let place = if name == "bos" { 0 } else { pieces.len() };
            pieces.insert(place, json!({"SpecialToken": {"id": name, "type_id": 0}}));
        }
    }
    file["post_processor"] = json!({
        "type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special_tokens,
    });
    Ok([file, config])
}

/// The file only names its rule for splitting a text into words.
fn byte_level(pre: &str) -> Result<Value> {
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let split = |words: &str| json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
    let steps = match pre {
        "qwen2" => [split(QWEN_WORDS), bytes(false)],
        // Llama 3 takes up to three digits at a time, and otherwise splits as Qwen does.
        "llama-bpe" => [split(&QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), bytes(false)],
        "smollm" => [json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        _ => {
            return Err(invalid!(
                "tokenizer.ggml.pre is {pre:?}, which is not supported; rollflow has qwen2, llama-bpe and smollm"
            ));
        }
    };
    Ok(json!({
        "normalizer": (pre == "qwen2").then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes(true),
        "model": {"type": "BPE", "ignore_merges": pre == "llama-bpe"},
    }))
}

/// SentencePiece joins the two neighbours whose join has the highest score.
fn merges_by_score<'a>(vocabulary: &'a Map<String, Value>, scores: &[Value]) -> Vec<[&'a str; 2]> {
    /// Above any real piece's length. The work grows with its square.
    const MAX_PIECE_BYTES: usize = 128;
    let ids: HashMap<&str, usize> = vocabulary
        .iter()
        .filter_map(|(token, id)| Some((token.as_str(), id.as_u64()? as usize)))
        .collect();
    let mut merges = Vec::new();
    for token in vocabulary.keys().filter(|token| token.len() <= MAX_PIECE_BYTES) {
        let score = scores.get(ids[token.as_str()]).and_then(Value::as_f64).unwrap_or(0.0);
        let halves =
            token.char_indices().skip(1).map(|(at, _)| <[&str; 2]>::from(token.split_at(at)));
        let known = halves.filter(|halves| halves.iter().all(|half| ids.contains_key(half)));
        merges.extend(known.map(|halves| (score, halves)));
    }
    merges.sort_by(|one, other| other.0.total_cmp(&one.0));
    merges.into_iter().map(|(_, halves)| halves).collect()
}
