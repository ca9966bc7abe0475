//! OpenAI's `response_format`, `tools` and `tool_choice`, and whether reasoning is kept apart.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::request::RequestFields;
use crate::request::json::typed;
use crate::server::routes::compat::check_length;
use crate::server::{App, Failure, check_field};
use crate::structured_output::{THINK_END, Tool, ToolCallFormat, ToolUse};

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseFormat {
    Text,
    JsonObject {
        /// llama.cpp's clients put one here.
        #[schema(value_type = Option<Object>)]
        schema: Option<Value>,
    },
    JsonSchema {
        json_schema: NamedSchema,
    },
}

/// It is enforced whatever its `strict` says.
#[derive(Deserialize, ToSchema)]
pub struct NamedSchema {
    #[schema(value_type = Object)]
    schema: Value,
}

impl ResponseFormat {
    /// Returns whether it constrains anything.
    pub fn apply(&self, fields: &mut RequestFields) -> Result<bool, Failure> {
        let schema = match self {
            Self::Text => return Ok(false),
            Self::JsonObject { schema } => schema.clone().unwrap_or(json!({"type": "object"})),
            Self::JsonSchema { json_schema } => json_schema.schema.clone(),
        };
        let is_alone =
            fields.json_schema.is_none() && fields.regex.is_none() && fields.ebnf.is_none();
        check_field(
            "response_format",
            is_alone,
            "cannot be given beside json_schema, regex or ebnf",
        )?;
        fields.json_schema = Some(schema.into());
        Ok(true)
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = r#"expected "none", "auto", "required" or {"type": "function", "function": {"name": NAME}}"#
)]
pub enum ToolChoice {
    Mode(ToolMode),
    Named { function: FunctionName },
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionName {
    name: String,
}

#[derive(Deserialize)]
struct FunctionTool {
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    parameters: Option<serde_json::Map<String, Value>>,
    strict: Option<bool>,
}

fn read_tool(index: usize, definition: &Value) -> Result<Tool, Failure> {
    let is_function = definition["type"] == "function";
    check_field(
        "tools",
        is_function,
        format!("has an entry, {index}, whose type is not `function`"),
    )?;
    let within = |error: crate::Error| {
        Failure::from(error.within(format!("tools[{index}]"))).for_field("tools")
    };
    let FunctionTool { function } = typed(definition.clone()).map_err(within)?;
    let mut parameters = function.parameters.unwrap_or_default();
    if parameters.is_empty() {
        parameters.insert("additionalProperties".to_owned(), false.into());
    }
    parameters.entry("type").or_insert("object".into());
    let is_strict = function.strict == Some(true);
    Ok(Tool { name: function.name, parameters: parameters.into(), is_strict })
}

fn tool_call_format(app: &App) -> Result<ToolCallFormat, Failure> {
    let why = match app.options.tool_call_parser.as_str() {
        "qwen" => return Ok(ToolCallFormat::Qwen),
        "llama3" => return Ok(ToolCallFormat::Llama3),
        "none" => "are turned off by tool_call_parser",
        _ => match ToolCallFormat::of(&app.language()?.chat_template) {
            Some(format) => return Ok(format),
            None => "need a chat template that writes tool calls as Qwen's or Llama 3's does",
        },
    };
    Err(Failure::of_field("tools", why))
}

/// Returns `None` if the answer may call no tool.
pub fn tool_use(
    app: &App,
    definitions: &[Value],
    choice: Option<&ToolChoice>,
    allows_parallel_calls: bool,
) -> Result<Option<ToolUse>, Failure> {
    check_length("tools", definitions.len())?;
    let tools = definitions.iter().enumerate().map(|(index, tool)| read_tool(index, tool));
    let mut tools = tools.collect::<Result<Vec<_>, _>>()?;
    let mut names = HashSet::new();
    if let Some(repeated) = tools.iter().find(|tool| !names.insert(&tool.name)) {
        return Err(Failure::of_field("tools", format!("has `{}` twice", repeated.name)));
    }
    let (is_required, allows_parallel_calls) = match choice {
        Some(ToolChoice::Mode(ToolMode::None)) => return Ok(None),
        None | Some(ToolChoice::Mode(ToolMode::Auto)) if tools.is_empty() => return Ok(None),
        None | Some(ToolChoice::Mode(ToolMode::Auto)) => (false, allows_parallel_calls),
        Some(ToolChoice::Mode(ToolMode::Required)) => (true, allows_parallel_calls),
        Some(ToolChoice::Named { function }) => {
            tools.retain(|tool| tool.name == function.name);
            (true, false)
        }
    };
    check_field("tool_choice", !tools.is_empty(), "requires a function that is not in tools")?;
    Ok(Some(ToolUse { format: tool_call_format(app)?, tools, is_required, allows_parallel_calls }))
}

/// Shows the tools to the model, as its template's variable `tools`.
pub fn show_tools(
    variables: &mut Option<BTreeMap<String, Value>>,
    definitions: Vec<Value>,
) -> Result<(), Failure> {
    let earlier = variables.get_or_insert_default().insert("tools".to_owned(), definitions.into());
    check_field("tools", earlier.is_none(), "cannot also be in chat_template_kwargs")
}

pub fn has_reasoning_parser(app: &App) -> Result<bool, Failure> {
    Ok(match app.options.reasoning_parser.as_str() {
        "auto" => app.language()?.chat_template.mentions(THINK_END),
        name => name != "none",
    })
}
