//! A prompt file's columns as `metadata.jsonl` has them. `datasets` reads it with Arrow, which needs
//! one type for each column, and it gives some names a meaning.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::cli::prompts::Row;
use crate::error::{Result, require};

/// The columns that we write, and those that `datasets` makes of `file_name`.
const RESERVED: [&str; 8] = [
    "prompt",
    "seed",
    "prompt_index",
    "sample_index",
    "completion",
    "finish_reason",
    "image",
    "video",
];

/// Objects with more keys than this among them are maps, whose keys are data.
const MAX_FIELDS: usize = 1024;

/// The type that holds all of a column's values.
#[derive(Default, PartialEq)]
enum Type {
    #[default]
    Null,
    Bool,
    Integer,
    Float,
    /// Also for a mixture of types, in which anything but a string becomes its JSON.
    Text,
    List(Box<Type>),
    Object(Fields),
}

#[derive(Default, PartialEq)]
struct Fields(BTreeMap<String, Type>);

impl Type {
    fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Bool,
            Value::Number(number) if number.is_i64() => Self::Integer,
            Value::Number(number) if number.is_f64() => Self::Float,
            // Arrow would round an integer from 2^63 on.
            Value::Number(_) | Value::String(_) => Self::Text,
            Value::Array(_) => Self::List(Box::default()),
            Value::Object(_) => Self::Object(Fields::default()),
        }
    }

    fn widen(&mut self, value: &Value) {
        if *self == Self::Null {
            *self = Self::of(value);
        }
        match (&mut *self, value) {
            (_, Value::Null) => {}
            (Self::List(item), Value::Array(items)) => items.iter().for_each(|x| item.widen(x)),
            (Self::Object(fields), Value::Object(object)) => {
                fields.widen(object);
                if fields.0.len() > MAX_FIELDS {
                    *self = Self::Text;
                }
            }
            (known, _) => match (&known, Self::of(value)) {
                (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => *known = Self::Float,
                (_, other) if other == *known => {}
                _ => *known = Self::Text,
            },
        }
    }

    fn convert(&self, value: &Value) -> Value {
        match (self, value) {
            (_, Value::Null | Value::String(_)) => value.clone(),
            (Self::Text, _) => value.to_string().into(),
            (Self::Float, _) => value.as_f64().into(),
            (Self::List(item), Value::Array(items)) => {
                items.iter().map(|x| item.convert(x)).collect()
            }
            (Self::Object(fields), Value::Object(object)) => {
                fields.convert(object.iter(), &[]).into()
            }
            _ => value.clone(),
        }
    }
}

impl Fields {
    fn widen(&mut self, object: &Map<String, Value>) {
        for (name, value) in object {
            self.0.entry(name.clone()).or_default().widen(value);
        }
    }

    fn convert<'a>(
        &self,
        object: impl Iterator<Item = (&'a String, &'a Value)>,
        reserved: &[&str],
    ) -> Map<String, Value> {
        object
            .map(|(name, value)| (self.rename(name, reserved), self.0[name].convert(value)))
            .collect()
    }

    fn rename(&self, name: &str, reserved: &[&str]) -> String {
        // At any depth, `datasets` takes these for paths in the folder.
        let stem = name.strip_suffix('s').unwrap_or(name);
        let mut renamed = match name {
            _ if stem == "file_name" => format!("input_{}", name.replace('_', "")),
            _ if stem.ends_with("_file_name") => name.replace("_file_name", "_filename"),
            _ if reserved.contains(&name) => format!("input_{name}"),
            _ => return name.to_owned(),
        };
        while self.0.contains_key(&renamed) {
            renamed.push('_');
        }
        renamed
    }
}

#[derive(Default)]
pub struct Columns(Fields);

impl Columns {
    pub fn add(&mut self, row: &Row) -> Result<()> {
        self.0.widen(&row.columns);
        require!(self.names().len() <= MAX_FIELDS, "there are more than {MAX_FIELDS} columns");
        Ok(())
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.0.keys().map(String::as_str)
    }

    /// The columns, less `prompt`, of a row that has been added.
    pub fn convert(&self, row: &Row) -> Map<String, Value> {
        let others =
            row.columns.iter().filter(|&(name, value)| name != "prompt" || *value != row.prompt);
        self.0.convert(others, &RESERVED)
    }
}
