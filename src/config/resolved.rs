//! The options' values, each with its origin.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::{Map, Value, json};

use super::steps::Step;
use crate::error::{Result, from_json};
use crate::options::table::{OPTIONS, Spec};
use crate::options::{EngineOptions, ServerOptions};

#[derive(Clone, PartialEq)]
pub(crate) enum Origin {
    Default,
    File(String),
    Environment(String),
    Keyword,
    Flag,
    Step { step: &'static str, why: String },
}

impl Origin {
    /// The origin's precedence, and its name in JSON.
    fn precedence(&self) -> (usize, &'static str) {
        match self {
            Self::Default => (0, "default"),
            Self::File(_) => (1, "file"),
            Self::Environment(_) => (2, "environment"),
            Self::Keyword => (3, "keyword"),
            Self::Flag => (4, "flag"),
            Self::Step { .. } => (5, "step"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Default => formatter.write_str("the default"),
            Self::File(name) | Self::Environment(name) => write!(formatter, "from {name}"),
            Self::Keyword => formatter.write_str("from a keyword"),
            Self::Flag => formatter.write_str("from a flag"),
            Self::Step { step, why } => write!(formatter, "step {step}: {why}"),
        }
    }
}

/// An option as it was given.
#[derive(Clone)]
pub(crate) struct Input {
    pub name: &'static str,
    pub raw: Value,
    pub value: Value,
    pub origin: Origin,
}

pub(super) struct Setting {
    pub value: Value,
    pub origin: Origin,
}

/// Resolved options, with the raw input beside them.
pub struct Config {
    pub(super) settings: BTreeMap<&'static str, Setting>,
    inputs: Vec<Input>,
    /// The steps that ran.
    pub(super) steps: &'static [Step],
    pub(super) warnings: Vec<String>,
}

pub(super) fn as_typed(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => {
            Some(items.iter().filter_map(as_typed).collect::<Vec<_>>().join(","))
        }
        other => Some(other.to_string()),
    }
}

impl Config {
    pub(super) fn new(inputs: &[Input]) -> Self {
        let setting = |spec: &'static Spec| {
            let given = inputs.iter().filter(|input| input.name == spec.name());
            match given.max_by_key(|input| input.origin.precedence()) {
                Some(input) => Setting { value: input.value.clone(), origin: input.origin.clone() },
                None => Setting { value: spec.default_value(), origin: Origin::Default },
            }
        };
        let settings = OPTIONS.iter().map(|spec| (spec.name(), setting(spec))).collect();
        Self { settings, inputs: inputs.to_vec(), steps: &[], warnings: Vec::new() }
    }

    /// The option as it would be typed, or `None` if it is unset or unknown.
    pub fn get(&self, name: &str) -> Option<String> {
        as_typed(&self.settings.get(Spec::find(name)?.name())?.value)
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What `rollflow config --json` prints. API keys are hidden.
    pub fn json(&self) -> String {
        self.to_json().to_string()
    }

    pub fn engine_options(&self) -> Result<EngineOptions> {
        EngineOptions::from_values(self.values())
    }

    pub(crate) fn server_options(&self) -> Result<ServerOptions> {
        from_json(self.values().into())
    }

    fn values(&self) -> Map<String, Value> {
        self.settings.iter().map(|(&name, setting)| (name.into(), setting.value.clone())).collect()
    }

    pub(crate) fn value(&self, name: &str) -> &Value {
        &self.settings[name].value
    }

    pub(crate) fn is_given(&self, name: &str) -> bool {
        self.inputs.iter().any(|input| input.name == name)
    }

    /// Whether there is no model, and the options are only being tried.
    pub(crate) fn is_placeholder(&self) -> bool {
        self.value("model").as_str().is_some_and(|model| super::PLACEHOLDERS.contains(&model))
    }

    /// Each option's value, safe to show, and its origin.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&'static str, Value, &Origin)> {
        OPTIONS.iter().map(|spec| {
            let Setting { value, origin } = &self.settings[spec.name()];
            (spec.name(), redacted(spec.name(), value), origin)
        })
    }

    pub(crate) fn to_json(&self) -> Value {
        let described = |value, origin: &Origin| json!({"value": value, "source": origin.precedence().1, "why": origin.to_string()});
        let options = self.entries().map(|(name, value, origin)| {
            let given = self.inputs.iter().filter(|input| input.name == name);
            let mut option = described(value, origin);
            option["given"] =
                given.map(|input| described(redacted(name, &input.raw), &input.origin)).collect();
            (name.to_owned(), option)
        });
        let describe_step = |step: &Step| json!({"name": step.name, "reads": step.reads.names(), "sets": step.sets});
        let steps = self.steps.iter().map(describe_step);
        json!({"options": options.collect::<Map<_, _>>(), "steps": steps.collect::<Value>(), "warnings": self.warnings})
    }
}

fn redacted(name: &str, value: &Value) -> Value {
    let is_secret = Spec::find(name).is_some_and(Spec::is_secret) && !value.is_null();
    if is_secret { "(hidden)".into() } else { value.clone() }
}
