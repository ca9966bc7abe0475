//! A checkpoint's chat templates, rendered as transformers renders them.

mod continuation;
mod jinja;
mod messages;
mod methods;
mod printing;
mod sources;

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::Checkpoint;
use crate::error::{Error, Result, invalid, listed, require};
use continuation::Continuation;
use sources::{DEFAULT, TOOL_USE};

pub struct ChatTemplate {
    environment: minijinja::Environment<'static>,
    /// By name. A template that cannot be parsed is no reason to refuse plain prompts.
    templates: BTreeMap<String, Template>,
    /// Such as `bos_token`.
    special_tokens: Map<String, Value>,
}

struct Template {
    source: String,
    /// Whether a message's content may be a list of parts. Other templates drop or misprint one.
    reads_parts: bool,
}

impl ChatTemplate {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let config = checkpoint.optional_json("tokenizer_config.json")?.unwrap_or_default();
        let mut chat = Self {
            environment: jinja::environment(),
            templates: BTreeMap::new(),
            special_tokens: sources::special_tokens(checkpoint, &config)?,
        };
        for (name, source) in sources::templates(checkpoint, &config)? {
            let source = jinja::translate(&source);
            let reads_parts = chat.reads_parts(&source);
            chat.templates.insert(name, Template { source, reads_parts });
        }
        Ok(chat)
    }

    pub fn exists(&self) -> bool {
        self.templates.get(DEFAULT).is_some_and(|template| jinja::compile(&template.source).is_ok())
    }

    /// Whether any of the templates has this text.
    pub fn mentions(&self, text: &str) -> bool {
        self.templates.values().any(|template| template.source.contains(text))
    }

    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    /// `variables` are the keywords of `apply_chat_template`. Unless they say otherwise, the text
    /// ends where the assistant's turn begins.
    pub fn render(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<String> {
        let mut context = self.context(variables);
        let template = self.choose(context.shift_remove("chat_template"), &context["tools"])?;
        require!(!messages.is_empty(), "messages is empty");
        let continuation = Continuation::take(&mut context, messages)?;
        let mut render = |mut messages: Vec<Value>| {
            let mark = |last: &Continuation| last.mark(&mut messages, &template.source);
            let marked = continuation.as_ref().map(mark).transpose()?;
            context.insert("messages".to_owned(), messages.into());
            let text =
                jinja::render(&self.environment, &template.source, &context).map_err(refusal)?;
            let Some(marked) = marked else { return Ok(text) };
            continuation::cut_at_mark(text, &marked)
        };
        let normalize = |joins_parts| -> Result<Vec<_>> {
            messages.iter().map(|message| messages::normalized(message, joins_parts)).collect()
        };
        render(normalize(!template.reads_parts)?).or_else(|error| {
            // OpenAI's clients send parts and null to every model. Where transformers would fail
            // on them, the template gets strings, as it does under vLLM and SGLang.
            if messages.iter().all(|message| message["content"].is_string()) {
                return Err(error);
            }
            render(normalize(true)?.into_iter().map(messages::with_content).collect())
        })
    }

    fn context(&self, variables: &Map<String, Value>) -> Map<String, Value> {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), Value::Null)));
        context.extend(variables.clone());
        context
    }

    fn choose(&self, name: Option<Value>, tools: &Value) -> Result<&Template> {
        let has_any = !self.templates.is_empty();
        require!(has_any, "messages need a template, and this model has no chat template");
        let are_schemas = tools.as_array().is_some_and(|list| list.iter().all(Value::is_object));
        require!(tools.is_null() || are_schemas, "tools must be a list of JSON schemas");
        let has_tools = !tools.is_null() && self.templates.contains_key(TOOL_USE);
        let name = match &name {
            Some(Value::String(name)) => name,
            None | Some(Value::Null) if has_tools => TOOL_USE,
            None | Some(Value::Null) => DEFAULT,
            Some(_) => "",
        };
        self.templates.get(name).ok_or_else(|| {
            let names = listed(&self.templates.keys().collect::<Vec<_>>());
            invalid!(
                field = "chat_template_kwargs",
                "chat_template must name one of this model's chat templates: {names}"
            )
        })
    }

    /// Whether a message with this role would be left out of the text, with no error.
    pub fn drops_role(&self, role: &str) -> bool {
        let messages = [
            json!({"role": "user", "content": "a"}),
            json!({"role": role, "content": "Sample turn"}),
        ];
        self.render(&messages, &Map::new()).is_ok_and(|text| !text.contains("Sample turn"))
    }

    fn reads_parts(&self, source: &str) -> bool {
        let mut context = self.context(&Map::new());
        let part = json!({"type": "text", "text": "Sample part"});
        context.insert("messages".to_owned(), json!([{"role": "user", "content": [part]}]));
        // A list that is printed whole has its text in quotes.
        jinja::render(&self.environment, source, &context).is_ok_and(|text| {
            text.contains("Sample part") && !text.contains("part'}") && !text.contains("part\"}")
        })
    }
}

fn refusal(error: minijinja::Error) -> Error {
    let cause = error.to_string();
    let cause = cause.escape_debug();
    match error.kind() {
        minijinja::ErrorKind::SyntaxError => invalid!(
            "messages need a template, and this model's chat template cannot be read: {cause}"
        ),
        _ => invalid!("messages do not suit the chat template: {cause}"),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde::Deserialize;

    use super::*;
    use crate::progress::SILENT;

    #[derive(Deserialize)]
    struct Model {
        files: BTreeMap<String, String>,
        cases: Vec<Case>,
    }

    #[derive(Deserialize)]
    struct Case {
        messages: Vec<Value>,
        variables: Map<String, Value>,
        /// None where transformers raises an error.
        text: Option<String>,
    }

    fn open<'a>(files: impl IntoIterator<Item = (&'a str, &'a str)>) -> ChatTemplate {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let checkpoint = Checkpoint::open(folder.path().to_str().unwrap(), None, SILENT).unwrap();
        ChatTemplate::open(&checkpoint).unwrap()
    }

    #[test]
    fn templates_render_as_under_transformers() {
        let models: BTreeMap<String, Model> = crate::testing::json("chat.json");
        let mut mismatches = Vec::new();
        for (name, Model { files, cases }) in &models {
            let template = open(files.iter().map(|(name, text)| (name.as_str(), text.as_str())));
            for (number, Case { messages, variables, text }) in cases.iter().enumerate() {
                let rendered = template.render(messages, variables);
                if rendered.as_ref().ok() != text.as_ref() {
                    let rendered = rendered.map_err(|error| error.to_string());
                    mismatches.push(format!("{name} {number}\n  {rendered:?}\n  {text:?}"));
                }
            }
        }
        assert!(!models.is_empty() && mismatches.is_empty(), "{}", mismatches.join("\n"));
    }

    #[test]
    fn a_template_that_knows_only_strings_gets_strings() {
        let parts = ["a", "b"].map(|text| json!({"type": "text", "text": text}));
        let messages = [
            json!({"role": "user", "content": parts}),
            json!({"role": "assistant", "content": null}),
        ];
        for content in ["'' + m.content", "m.content | trim", "m.content if m.content is string"] {
            let source = format!("{{% for m in messages %}}<{{{{ {content} }}}}>{{% endfor %}}");
            let template = open([("chat_template.jinja", source.as_str())]);
            assert_eq!(template.render(&messages, &Map::new()).unwrap(), "<a\nb><>", "{content}");
        }
    }

    #[test]
    fn a_processors_template_serves_where_there_is_no_other() {
        let template = open([("chat_template.json", r#"{"chat_template": "{{ 1 + 1 }}"}"#)]);
        let messages = [json!({"role": "user", "content": "a"})];
        assert_eq!(template.render(&messages, &Map::new()).unwrap(), "2");
    }

    #[test]
    fn a_refusal_names_its_cause() {
        let template = open([("chat_template.jinja", "{{ messages[0].content }}")]);
        let calls = [
            (json!("a"), json!({"chat_template": "{{ 1 }}"}), "chat templates: default"),
            (json!("a"), json!({"tools": "a"}), "tools must be"),
            (json!("a"), json!({"continue_final_message": 1}), "continue_final_message must"),
            (
                json!("a"),
                json!({"continue_final_message": true, "add_generation_prompt": true}),
                "continue_final_message and add_generation_prompt",
            ),
            (json!([{"type": "image_url"}]), json!({}), "image_url"),
            (json!(3), json!({}), "text as their content"),
        ];
        for (content, variables, cause) in calls {
            let messages = [json!({"role": "user", "content": content})];
            let error = template.render(&messages, variables.as_object().unwrap()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
