//! `continue_final_message`: the last turn is left open, for the model to go on with.
//!
//! A mark is put at the end of the last message, and the rendered text is cut where it shows.

use serde_json::{Map, Value};

use super::messages::REASONING_FIELDS;
use super::methods::is_space;
use crate::error::{Result, invalid, require};

/// The same tag as in transformers, since a template may look at the text. Its trailing space shows
/// whether the template trims the message.
const MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub struct Continuation {
    /// The last message's field that is continued.
    field: String,
}

impl Continuation {
    /// Takes `continue_final_message` out of the variables, and settles `add_generation_prompt`.
    pub fn take(context: &mut Map<String, Value>, messages: &[Value]) -> Result<Option<Self>> {
        let field = match context.shift_remove("continue_final_message").unwrap_or_default() {
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some("content".to_owned()),
            Value::String(field) => Some(field).filter(|field| !field.is_empty()),
            _ => return Err(invalid!("continue_final_message must be true, false or a field")),
        };
        let opens_turn = context.entry("add_generation_prompt").or_insert(field.is_none().into());
        require!(
            field = "continue_final_message",
            field.is_none() || matches!(opens_turn, Value::Null | Value::Bool(false)),
            "continue_final_message and add_generation_prompt cannot both be true"
        );
        let lacks_content = messages.last().is_none_or(|last| last["content"].is_null());
        require!(
            field = "continue_final_message",
            !(lacks_content && field.as_deref() == Some("content")),
            "continue_final_message needs a last message that has content"
        );
        Ok(field.map(|field| Self { field }))
    }

    /// Returns the text that the field held, for [`cut_at_mark`].
    pub fn mark(&self, messages: &mut [Value], template: &str) -> Result<String> {
        let field = self.field.as_str();
        let absent =
            || invalid!("continue_final_message needs a last message with text in {field:?}");
        let last = messages.last_mut().ok_or_else(absent)?;
        let mut fields = vec![field];
        if REASONING_FIELDS.contains(&field) {
            fields =
                REASONING_FIELDS.into_iter().filter(|&name| last[name] == last[field]).collect();
        }
        require!(
            fields.iter().any(|field| template.contains(field)),
            "continue_final_message is for {field:?}, which the chat template does not read"
        );
        let mut original = String::new();
        for field in fields {
            let place = match &mut last[field] {
                Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
                whole => Some(whole),
            };
            let Some(Value::String(text)) = place else { return Err(absent()) };
            original.clone_from(text);
            text.push_str(MARK);
        }
        Ok(original)
    }
}

/// `original` is the marked text, which must show in `rendered`.
pub fn cut_at_mark(mut rendered: String, original: &str) -> Result<String> {
    let is_shown = rendered.contains(original.trim_matches(is_space));
    let end = rendered.rfind(MARK.trim_end()).filter(|_| is_shown).ok_or_else(|| {
        invalid!(
            "continue_final_message is set, but the chat template drops or changes the last message"
        )
    })?;
    let is_trimmed = !rendered[end..].starts_with(MARK);
    let kept = &rendered[..end];
    rendered.truncate(if is_trimmed { kept.trim_end_matches(is_space).len() } else { end });
    Ok(rendered)
}
