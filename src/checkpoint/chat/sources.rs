//! Where a checkpoint keeps its chat templates, and the special tokens that they may print.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::checkpoint::{Checkpoint, Keys};
use crate::error::Result;

pub const DEFAULT: &str = "default";
/// This template replaces the default in a request that has tools.
pub const TOOL_USE: &str = "tool_use";

const FOLDER: &str = "additional_chat_templates";

/// By name. As in transformers, any template file sets aside all those in `config`.
pub fn templates(checkpoint: &Checkpoint, config: &Keys) -> Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    found.extend(checkpoint.text("chat_template.jinja")?.map(|text| (DEFAULT.to_owned(), text)));
    for name in additional_names(checkpoint)? {
        let text = checkpoint.text(&format!("{FOLDER}/{name}.jinja"))?;
        found.extend(text.map(|text| (name, text)));
    }
    if found.is_empty() {
        found = listed_in(config);
    }
    if found.is_empty() {
        // Where older processors saved theirs.
        found = listed_in(&checkpoint.optional_json("chat_template.json")?.unwrap_or_default());
    }
    Ok(found)
}

/// A hub repository is never listed, so there only `tool_use` is looked for.
fn additional_names(checkpoint: &Checkpoint) -> Result<Vec<String>> {
    let Some(files) = checkpoint.folder(FOLDER).listing()? else {
        return Ok(vec![TOOL_USE.to_owned()]);
    };
    Ok(files.iter().filter_map(|file| Some(file.strip_suffix(".jinja")?.to_owned())).collect())
}

fn listed_in(config: &Keys) -> BTreeMap<String, String> {
    let named = |name: &str, text: &Value| Some((name.to_owned(), text.as_str()?.to_owned()));
    let item = |item: &Value| named(item["name"].as_str()?, &item["template"]);
    match config.get("chat_template").unwrap_or_default() {
        Value::Array(list) => list.iter().filter_map(item).collect(),
        Value::Object(map) => map.iter().filter_map(|(name, text)| named(name, text)).collect(),
        text => named(DEFAULT, text).into_iter().collect(),
    }
}

pub fn special_tokens(checkpoint: &Checkpoint, config: &Keys) -> Result<Keys> {
    let mut settings = config.clone();
    // transformers reads the older file only beside a configuration of the older kind, and lets it win.
    if !config.contains_key("added_tokens_decoder") {
        let older: Option<Keys> = checkpoint.optional_json("special_tokens_map.json")?;
        settings.extend(older.unwrap_or_default());
    }
    let extra = ["extra_special_tokens", "model_specific_special_tokens"];
    let extra = extra.iter().filter_map(|key| settings.get(*key)?.as_object()).flatten();
    let named = settings.iter().filter(|(name, _)| name.ends_with("_token")).chain(extra);
    let tokens = named.filter_map(|(name, token)| {
        Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into()))
    });
    Ok(tokens.collect())
}
