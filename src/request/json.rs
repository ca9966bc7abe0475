//! Reading requests from JSON.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Result, from_json};

/// What goes into a chat template, where 20.0 and 20 are written differently.
const VERBATIM: [&str; 2] = ["messages", "chat_template_kwargs"];

/// Reads an object straight into its type, since a tree of values takes forty times the size of a list
/// of token ids. `None` leaves it to [`typed`], which is more lenient and explains what is wrong.
pub fn parse_directly<T: DeserializeOwned>(text: &str) -> Option<T> {
    text.trim_start().starts_with('{').then(|| serde_json::from_str(text).ok()).flatten()
}

/// Like [`from_json`], but `512.0` may stand for 512.
pub fn typed<T: DeserializeOwned>(mut value: Value) -> Result<T> {
    narrow_whole_numbers(&mut value);
    from_json(value)
}

/// Only where a float can have held the number exactly.
fn narrow_whole_numbers(value: &mut Value) {
    const EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(narrow_whole_numbers),
        Value::Object(fields) => {
            let narrowed = fields.iter_mut().filter(|(name, _)| !VERBATIM.contains(&name.as_str()));
            narrowed.for_each(|(_, value)| narrow_whole_numbers(value));
        }
        _ => {
            if let Some(whole) = value.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < EXACT) {
                *value = (whole as i64).into();
            }
        }
    }
}
