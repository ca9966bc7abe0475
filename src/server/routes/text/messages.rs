//! Turning messages as OpenAI's clients send them into those that a chat template expects.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::checkpoint::ChatTemplate;
use crate::error::{Result, require_field};
use crate::server::{Scope, body};

const USUAL_ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// Each takes a rendering to check.
const MAX_OTHER_ROLES: usize = 64;

pub fn for_template(scope: &Scope, mut messages: Vec<Value>) -> Result<Vec<Value>> {
    check_roles(&scope.app.language()?.chat_template, &mut messages)?;
    // Templates take any `tool_calls` for a turn that calls one.
    for message in messages.iter_mut().filter(|message| message["tool_calls"] == json!([])) {
        message["tool_calls"] = Value::Null;
    }
    parse_arguments(scope, &mut messages).map(|()| messages)
}

/// Qwen's templates silently leave out a role that they do not know. `developer` is OpenAI's newer
/// name for `system`, and any other is refused.
fn check_roles(template: &ChatTemplate, messages: &mut [Value]) -> Result<()> {
    let roles = messages.iter().filter_map(|message| message["role"].as_str());
    let others: BTreeSet<&str> = roles.filter(|role| !USUAL_ROLES.contains(role)).collect();
    require_field!("messages", others.len() <= MAX_OTHER_ROLES, "have too many different roles");
    let mut drops_developer = false;
    for role in others.into_iter().filter(|role| template.drops_role(role)) {
        drops_developer = role == "developer";
        let why = "which this model's chat template leaves out";
        require_field!("messages", drops_developer, "have the role `{role:.40}`, {why}");
    }
    for message in
        messages.iter_mut().filter(|message| drops_developer && message["role"] == "developer")
    {
        message["role"] = "system".into();
    }
    Ok(())
}

/// A past call's arguments come as JSON text, and templates expect the object.
fn parse_arguments(scope: &Scope, messages: &mut [Value]) -> Result<()> {
    let calls =
        messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
    for arguments in calls.flatten().filter_map(|call| call.pointer_mut("/function/arguments")) {
        let Some(text) = arguments.as_str() else { continue };
        body::reserve_json(scope, text.as_bytes())?;
        // A model may have written something else, which then stays as it wrote it.
        if let Ok(object @ Value::Object(_)) = serde_json::from_str(text) {
            *arguments = object;
        }
    }
    Ok(())
}
