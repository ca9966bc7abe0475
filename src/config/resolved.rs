//! The options' values, each with where it came from, and the server's share of them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::engine::engine_options;
use super::options::{OPTIONS, Spec};
use super::steps::Step;
use crate::engine::EngineOptions;
use crate::error::{Result, from_json};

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
    /// Its name in JSON. Each wins over those before it.
    fn rank(&self) -> (usize, &'static str) {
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
    /// Those that ran.
    pub(super) steps: Vec<Step>,
    pub(super) warnings: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct ServerOptions {
    pub host: String,
    pub address: SocketAddr,
    pub api_key: Option<String>,
    pub allow_unauthenticated_control: bool,
    pub allowed_hosts: Option<Vec<String>>,
    pub served_model_name: Option<String>,
    pub architecture: Option<String>,
    pub max_body_bytes: usize,
    pub max_reply_bytes: f64,
    pub max_prompt_bytes: usize,
    pub max_pixels: usize,
    pub max_frames: usize,
    pub max_steps: usize,
    pub max_rows: usize,
    pub max_queued_requests: usize,
    pub max_running_requests: usize,
    pub max_connections: usize,
    pub request_timeout: f64,
    pub client_timeout: f64,
    pub drain_timeout: f64,
    pub image_store_bytes: usize,
    pub video_store_bytes: usize,
    pub memory_budget_bytes: Option<f64>,
    pub enable_metrics: bool,
    pub incremental_streaming_output: bool,
    pub mem_fraction_static: f64,
    pub weight_update_timeout: f64,
}

impl ServerOptions {
    /// Whether anyone may call the server and nobody may control it. It then shows nothing of its host.
    pub fn is_public(&self) -> bool {
        self.api_key.is_none()
            && !self.address.ip().is_loopback()
            && !self.allow_unauthenticated_control
    }
}

pub(super) fn plain(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => Some(items.iter().filter_map(plain).collect::<Vec<_>>().join(",")),
        other => Some(other.to_string()),
    }
}

impl Config {
    pub(super) fn new(inputs: &[Input]) -> Self {
        let setting = |spec: &'static Spec| {
            let given = inputs.iter().filter(|input| input.name == spec.name());
            match given.max_by_key(|input| input.origin.rank()) {
                Some(input) => Setting { value: input.value.clone(), origin: input.origin.clone() },
                None => Setting {
                    value: spec
                        .kind
                        .read(&spec.default.into())
                        .ok()
                        .filter(|_| !spec.default.is_empty())
                        .unwrap_or_default(),
                    origin: Origin::Default,
                },
            }
        };
        let settings = OPTIONS.iter().map(|spec| (spec.name(), setting(spec))).collect();
        Self { settings, inputs: inputs.to_vec(), steps: Vec::new(), warnings: Vec::new() }
    }

    /// The option as it would be typed, or `None` if it is unset or unknown.
    pub fn get(&self, name: &str) -> Option<String> {
        plain(&self.settings.get(Spec::find(name)?.name())?.value)
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// What `rollflow config --json` prints. Keys are left out.
    pub fn json(&self) -> String {
        self.explained().to_string()
    }

    pub fn engine_options(&self) -> Result<EngineOptions> {
        engine_options(|name| Ok(self.value(name).clone()))
    }

    pub(crate) fn server_options(&self) -> Result<ServerOptions> {
        from_json(self.settings.iter().map(|(name, own)| (*name, own.value.clone())).collect())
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
    pub(crate) fn listed(&self) -> impl Iterator<Item = (&'static str, Value, &Origin)> {
        OPTIONS.iter().map(|spec| {
            let Setting { value, origin } = &self.settings[spec.name()];
            (spec.name(), shown(spec.name(), value), origin)
        })
    }

    pub(crate) fn explained(&self) -> Value {
        let described = |value, origin: &Origin| json!({"value": value, "source": origin.rank().1, "why": origin.to_string()});
        let options = self.listed().map(|(name, value, origin)| {
            let given = self.inputs.iter().filter(|input| input.name == name);
            let mut option = described(value, origin);
            option["given"] =
                given.map(|input| described(shown(name, &input.raw), &input.origin)).collect();
            (name.to_owned(), option)
        });
        let steps = self
            .steps
            .iter()
            .map(|step| json!({"name": step.name, "reads": step.reads, "sets": step.sets}));
        json!({"options": options.collect::<Map<_, _>>(), "steps": steps.collect::<Value>(), "warnings": self.warnings})
    }
}

fn shown(name: &str, value: &Value) -> Value {
    let is_secret = Spec::find(name).is_some_and(Spec::is_secret) && !value.is_null();
    if is_secret { "(hidden)".into() } else { value.clone() }
}
