//! Messages in the form in which transformers hands them to a template.

use serde_json::{Map, Value};

use crate::error::{Result, invalid, require};

/// The names that a message's reasoning goes by, best first.
pub const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

const MEDIA_TYPES: [&str; 8] =
    ["audio", "audio_url", "file", "image", "image_url", "input_audio", "video", "video_url"];

/// Null fields are left out, and reasoning is copied to the names that templates read.
pub fn normalized(message: &Value, joins_parts: bool) -> Result<Value> {
    require!(message["role"].is_string(), "messages must each have a role");
    let reasoning =
        REASONING_FIELDS.iter().map(|&name| &message[name]).find(|text| !text.is_null());
    let given = message.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let mut fields = Map::new();
    fields.extend(reasoning.map(|text| ("thinking".to_owned(), text.clone())));
    fields.extend(given.map(|(name, value)| (name.clone(), value.clone())));
    fields.extend(reasoning.map(|text| ("reasoning_content".to_owned(), text.clone())));
    if let Some(texts) = text_parts(message)?.filter(|_| joins_parts) {
        fields["content"] = texts.join("\n").into();
    }
    Ok(fields.into())
}

/// Gives an empty content to an assistant's message that has none.
pub fn with_content(mut message: Value) -> Value {
    if message["role"] == "assistant" && message["content"].is_null() {
        message["content"] = "".into();
    }
    message
}

/// `None` if the content is not a list of parts. A tool's result may be any JSON but media.
fn text_parts(message: &Value) -> Result<Option<Vec<&str>>> {
    let is_result = message["role"] == "tool" || message["role"] == "ipython";
    let parts = match &message["content"] {
        Value::Array(parts) => parts,
        Value::String(_) | Value::Null => return Ok(None),
        _ if is_result => return Ok(None),
        _ => return Err(invalid!("messages must have text as their content")),
    };
    fn text(part: &Value) -> Option<&str> {
        part["text"].as_str().filter(|_| part["type"] == "text")
    }
    let is_media = |part: &Value| MEDIA_TYPES.iter().any(|kind| part["type"] == *kind);
    match parts.iter().find(|part| text(part).is_none() && (!is_result || is_media(part))) {
        Some(part) => {
            Err(invalid!("messages may hold only text, not a part of type {}", part["type"]))
        }
        None => Ok(parts.iter().map(text).collect()),
    }
}
