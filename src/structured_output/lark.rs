//! Writing a request's constraints in Lark, which is llguidance's input.

use std::fmt::{Display, Write};

use serde_json::{Value, json};

use super::compiler::MAX_GRAMMAR_BYTES;
use super::ebnf;
use crate::error::{Result, invalid, require_field};

/// What may stand between JSON's tokens. Without a bound, a model can fill its length with blanks.
const JSON_WHITESPACE: &str = r"\x20|\n\n?[\x20\t]{0,40}";

/// What a completion must match.
#[derive(Clone, Copy)]
pub enum Constraint<'a> {
    JsonSchema(&'a str),
    Regex(&'a str),
    Ebnf(&'a str),
}

impl<'a> Constraint<'a> {
    pub fn field(self) -> &'static str {
        match self {
            Self::JsonSchema(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Ebnf(_) => "ebnf",
        }
    }

    fn source(self) -> &'a str {
        let (Self::JsonSchema(text) | Self::Regex(text) | Self::Ebnf(text)) = self;
        text
    }
}

/// A grammar that is being written. Methods return an expression that stands for what they added.
#[derive(Default)]
pub struct Lark {
    definitions: String,
    num_names: usize,
}

impl Lark {
    /// A name that nothing else has. Lark takes one in capitals for a terminal.
    pub(super) fn new_name(&mut self, prefix: &str) -> String {
        self.num_names += 1;
        format!("{prefix}{}", self.num_names)
    }

    pub(super) fn define(&mut self, name: &str, body: impl Display) {
        _ = writeln!(self.definitions, "{name}: {body}");
    }

    pub(super) fn rule(&mut self, body: impl Display) -> String {
        let name = self.new_name("rule");
        self.define(&name, body);
        name
    }

    /// A regular expression, which the lexer matches as one piece.
    pub(super) fn terminal(&mut self, body: impl Display) -> String {
        let name = self.new_name("TERMINAL");
        self.define(&name, body);
        name
    }

    /// A terminal that ends at its first match.
    pub(super) fn lazy(&mut self, body: impl Display) -> String {
        let name = self.new_name("lazy");
        self.define(&format!("{name}[lazy]"), body);
        name
    }

    /// Unless it `is_strict`, keywords that cannot be enforced are ignored.
    pub(super) fn json(&mut self, schema: &Value, is_strict: bool) -> String {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        let options = json!({
            "whitespace_pattern": JSON_WHITESPACE,
            // Otherwise a model that begins `\u00e9` is steered into a control character.
            "json_allow_general_unicode_escapes": true,
            "lenient": !is_strict,
        });
        schema.entry("x-guidance").or_insert(options);
        self.rule(format_args!("%json {}", Value::Object(schema)))
    }

    pub fn constraint(&mut self, constraint: Constraint) -> Result<String> {
        let field = constraint.field();
        check_size(field, constraint.source().len())?;
        match constraint {
            Constraint::JsonSchema(text) => {
                let schema: Value = serde_json::from_str(text)
                    .map_err(|error| invalid!(field = field, "{field} is not JSON: {error}"))?;
                require_field!(field, schema.is_object(), "must be a JSON object");
                Ok(self.json(&schema, true))
            }
            Constraint::Regex(pattern) => {
                // Checked alone, so that an error quotes the pattern as it was written.
                regex_syntax::parse(pattern).map_err(|error| {
                    let cause = error.to_string();
                    let cause = cause.rsplit("error: ").next().unwrap_or_default();
                    invalid!(field = field, "{field} cannot be read: {cause}")
                })?;
                // Python's `\d` and `\w` take in other scripts, but few who write them mean that.
                let escaped = llguidance::regex_to_lark(pattern, "dw");
                Ok(self.terminal(format_args!("/(?:{escaped})/")))
            }
            Constraint::Ebnf(text) => {
                ebnf::translate(text, self).map_err(|error| error.within(field).for_field(field))
            }
        }
    }

    pub fn finish(mut self, start: &str) -> String {
        self.define("start", start);
        self.definitions
    }
}

pub(super) fn check_size(field: &str, bytes: usize) -> Result<()> {
    let fits = bytes <= MAX_GRAMMAR_BYTES;
    require_field!(field, fits, "has {bytes} bytes, and a grammar may have {MAX_GRAMMAR_BYTES}");
    Ok(())
}

/// Lark's strings are JSON's, but may not hold the delete character.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
