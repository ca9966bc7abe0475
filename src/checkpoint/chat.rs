//! A checkpoint's chat template, rendered as transformers renders it.

use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use regex::Regex;
use serde_json::{Map, Value};

use super::Checkpoint;
use crate::error::{Result, invalid, require};

const NAME: &str = "chat_template";

/// Far more steps than any conversation that fits a context takes.
const FUEL: u64 = 50_000_000;

pub struct ChatTemplate {
    /// Why it cannot be used, which is no reason to refuse plain prompts.
    environment: Result<Environment<'static>, String>,
    /// Such as `bos_token`.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let settings = |file| {
            checkpoint.optional_json::<Map<String, Value>>(file).map(Option::unwrap_or_default)
        };
        let config = settings("tokenizer_config.json")?;
        let listed = config.get(NAME).and_then(|own| {
            let named = own.as_array().into_iter().flatten().find(|one| one["name"] == "default");
            named.map_or(own, |one| &one["template"]).as_str()
        });
        let source = checkpoint.text("chat_template.jinja")?.or(listed.map(str::to_owned));
        let named = settings("special_tokens_map.json")?
            .into_iter()
            .chain(config.clone())
            .filter(|(name, _)| name.ends_with("_token"));
        let tokens = named.filter_map(|(name, own)| {
            Some((name, own.get("content").unwrap_or(&own).as_str()?.into()))
        });
        let environment =
            source.ok_or_else(|| "this model has no chat template".to_owned()).and_then(|source| {
                environment(&source)
                    .map_err(|error| format!("this model's chat template cannot be read: {error}"))
            });
        Ok(Self { environment, special_tokens: tokens.collect() })
    }

    pub fn exists(&self) -> bool {
        self.environment.is_ok()
    }

    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    /// It ends where the assistant's turn begins, unless `variables` say otherwise.
    pub fn render(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<String> {
        let environment = self
            .environment
            .as_ref()
            .map_err(|why| invalid!("messages need a template, and {why}"))?;
        require!(!messages.is_empty(), "messages is empty");
        let mut context = self.special_tokens.clone();
        let usual = [
            ("add_generation_prompt", Value::Bool(true)),
            ("tools", Value::Null),
            ("documents", Value::Null),
        ];
        context.extend(
            usual
                .map(|(name, value)| (name.to_owned(), value))
                .into_iter()
                .chain(variables.clone()),
        );
        context.insert("messages".to_owned(), messages.iter().map(plain).collect::<Result<_>>()?);
        let rendered = environment
            .get_template(NAME)
            .and_then(|template| template.render(minijinja::Value::from(Serde(&context))));
        rendered.map_err(|error| {
            invalid!("messages do not suit the chat template: {}", error.to_string().escape_debug())
        })
    }
}

/// A message whose content is one string.
fn plain(message: &Value) -> Result<Value> {
    require!(message["role"].is_string(), "messages must each have a role");
    let text = |part: &Value| {
        let text = part["text"].as_str().filter(|_| part["type"] == "text");
        text.map(str::to_owned).ok_or_else(|| {
            invalid!("messages may hold only text, not a part of type {}", part["type"])
        })
    };
    let mut plain = message.clone();
    plain["content"] = match &message["content"] {
        Value::Array(parts) => parts.iter().map(text).collect::<Result<Vec<_>>>()?.join("\n"),
        Value::String(text) => text.clone(),
        Value::Null if message["role"] == "assistant" => String::new(),
        _ => return Err(invalid!("messages must have text as their content")),
    }
    .into();
    Ok(plain)
}

fn environment(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let fault = |why: String| minijinja::Error::new(ErrorKind::InvalidOperation, why);
    let mut environment = Environment::new();
    environment.set_syntax(
        minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?,
    );
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |why: String| Err::<String, _>(fault(why)));
    environment.add_function("strftime_now", move |format: &str| {
        let now = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC);
        jiff::fmt::strtime::format(format, &now).map_err(|error| fault(error.to_string()))
    });
    environment.add_filter("tojson", move |value: minijinja::Value, options: Kwargs| {
        let value = serde_json::to_value(&value).map_err(|error| fault(error.to_string()))?;
        Ok::<_, minijinja::Error>(dumps(
            &value,
            options.get::<Option<usize>>("indent")?.map(|own| own.min(64)),
            0,
        ))
    });
    // transformers' own tag only marks the assistant's tokens.
    let marker = Regex::new(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
        .map_err(|error| fault(error.to_string()))?;
    let source = marker.replace_all(source, |found: &regex::Captures| {
        format!(
            "{}{}{}",
            &found[1],
            if found.get(2).is_some() { "endif" } else { "if true" },
            &found[3]
        )
    });
    environment.add_template_owned(NAME, source.into_owned())?;
    Ok(environment)
}

/// JSON with Python's spacing, which is what the model was trained on.
fn dumps(value: &Value, indent: Option<usize>, depth: usize) -> String {
    let inner = |value| dumps(value, indent, depth + 1);
    let (entries, [opening, closing]): (Vec<String>, _) = match value {
        Value::Array(items) if !items.is_empty() => (items.iter().map(inner).collect(), ['[', ']']),
        Value::Object(fields) if !fields.is_empty() => (
            fields
                .iter()
                .map(|(name, own)| format!("{}: {}", Value::from(name.as_str()), inner(own)))
                .collect(),
            ['{', '}'],
        ),
        _ => return value.to_string(),
    };
    let Some(indent) = indent else { return format!("{opening}{}{closing}", entries.join(", ")) };
    let [outer, own] = [depth, depth + 1].map(|depth| format!("\n{}", " ".repeat(indent * depth)));
    format!("{opening}{own}{}{outer}{closing}", entries.join(&format!(",{own}")))
}
