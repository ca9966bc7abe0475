//! Configuration files: JSON if the name ends in `.json`, and otherwise TOML.

use std::path::Path;

use serde_json::Value;

use crate::error::{Result, invalid, require};
use crate::files;

/// Returns each key with its value. The sections `model` and `server` only group keys.
pub fn read(path: &Path) -> Result<Vec<(String, Value)>> {
    let bytes = files::read(path)?;
    let parsed = files::decode_text(&bytes).and_then(|text| parse(path, &text));
    let mut entries = Vec::new();
    flatten(parsed.map_err(|error| error.within(path.display()))?, &mut entries);
    Ok(entries)
}

fn parse(path: &Path, text: &str) -> Result<Value> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let extension = files::extension(path);
    require!(!["yaml", "yml"].contains(&extension.as_str()), "YAML is not read; use TOML or JSON");
    let value: Value = if extension == "json" {
        files::parse_json(&text)?
    } else {
        toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            let advice =
                if extension == "toml" { "" } else { " (a JSON file's name ends in .json)" };
            let why = error.message().replace('\n', "; ");
            invalid!("not valid TOML, at line {line}: {why}{advice}")
        })?
    };
    require!(value.is_object(), "a configuration is an object of options");
    Ok(value)
}

fn flatten(object: Value, entries: &mut Vec<(String, Value)>) {
    let Value::Object(object) = object else { return };
    for (key, value) in object {
        let key = key.trim().trim_start_matches("--").to_lowercase().replace('-', "_");
        let is_section = value.is_object() && ["model", "server"].contains(&key.as_str());
        if is_section { flatten(value, entries) } else { entries.push((key, value)) }
    }
}
