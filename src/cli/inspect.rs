//! `rollflow inspect`.

use std::collections::BTreeSet;
use std::path::Path;

use clap::Args;
use serde_json::{Map, Value, json};

use super::inspect_weights;
use super::terminal::{self, Bars, escape_controls};
use crate::checkpoint::{Checkpoint, Tensors, WeightPath};
use crate::error::{Result, require};
use crate::lora;
use crate::options::{Device, EngineOptions};
use crate::pipelines::Model;
use crate::progress::SILENT;
use crate::request::{Message, Trajectory};
use crate::runner::ModelLoader;
use crate::{files, media};

/// Longer lists are cut short, except in JSON.
const LISTED: usize = 16;

#[derive(Args)]
pub struct Inspect {
    /// A trajectory or other tensor message, a PNG from rollflow, an adapter, a file of weights, or a model's folder or hub id
    #[arg(value_name = "FILE")]
    target: String,
    /// Print everything, as JSON
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let path = Path::new(&self.target);
        let description = if lora::is_adapter(path) {
            lora::describe(&self.target, SILENT)?
        } else if let Some(description) = self.describe_weights()? {
            description
        } else if Checkpoint::is_named_by(&self.target) {
            describe_model(&self.target)?
        } else {
            describe_file(path, &files::read(path)?).map_err(|error| error.within(&self.target))?
        };
        if self.json {
            return terminal::print(&format!("{description:#}"));
        }
        let mut lines = Vec::new();
        outline(&description, 0, &mut lines);
        terminal::print(&lines.join("\n"))
    }

    /// `None` unless the target is a file that holds a model.
    fn describe_weights(&self) -> Result<Option<Value>> {
        let bars = Bars::default();
        let report = bars.reporter();
        let Some(path) = WeightPath::of_file(&self.target, None, &report)? else { return Ok(None) };
        let local = Path::new(&self.target);
        if local.is_file() && !Tensors::may_be_in(local) {
            return Ok(None);
        }
        let Some(file) = path.file()? else { return Ok(None) };
        inspect_weights::describe(&file, self.json).map_err(|error| error.within(&self.target))
    }
}

/// Trajectories are often saved under any name, so all but images are read as safetensors.
fn describe_file(path: &Path, bytes: &[u8]) -> Result<Value> {
    if files::extension(path) == "png" {
        return files::parse_json(&media::settings_in_png(bytes)?);
    }
    let is_not_media = media::Format::of(path).is_err() && media::Container::of(path).is_none();
    require!(is_not_media, "among images, only a PNG carries settings");
    let message = Message::parse(bytes)?;
    let tensors = message.tensors.iter().map(|(name, array)| {
        (name.clone(), json!({"dtype": array.element_type().to_string(), "shape": array.shape()}))
    });
    let mut description = message.json.as_object().cloned().unwrap_or_default();
    description.insert("tensors".to_owned(), tensors.collect());
    if description.contains_key("request") {
        Trajectory::from_message(message)?;
    }
    Ok(description.into())
}

/// Checks every tensor's name and shape, but reads no weights.
fn describe_model(model: &str) -> Result<Value> {
    let options = EngineOptions { device: Device::Cpu, ..EngineOptions::new(model) };
    let bars = Bars::default();
    let report = bars.reporter();
    let loader = ModelLoader::open(&options, options.selection(true, true), &report)?;
    let sources = loader.weight_files()?;
    let mut components = Map::new();
    for ((component, _), (file, tensors)) in loader.plan.components.iter().zip(sources.matched()?) {
        let dtypes: BTreeSet<String> =
            tensors.iter().map(|tensor| tensor.source.type_name()).collect();
        let parameters: usize =
            tensors.iter().map(|tensor| tensor.parameter.shape.iter().product::<usize>()).sum();
        let facts = json!({"file": file, "tensors": tensors.len(), "parameters": parameters, "dtypes": dtypes});
        components.insert(component.name.to_owned(), facts);
    }
    let defaults = match &loader.model {
        Model::Diffusion(pipeline) => json!(pipeline.defaults),
        Model::Language(model) => {
            json!({"architecture": model.architecture, "vocab_size": model.vocab_size, "chat": model.chat_template.exists()})
        }
    };
    Ok(json!({"model": model, "defaults": defaults, "components": components}))
}

fn outline(description: &Value, depth: usize, lines: &mut Vec<String>) {
    let entries = description.as_object().into_iter().flatten();
    let width = entries.clone().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    for (name, value) in entries.filter(|(_, value)| !value.is_null() && **value != json!([])) {
        let label = format!("{:indent$}{:width$}", "", escape_controls(name), indent = 2 * depth);
        match value {
            Value::Object(facts) if facts.contains_key("shape") => {
                lines.push(format!("{label}  {} {}", inline(&value["dtype"]), value["shape"]));
            }
            Value::Object(_) => {
                lines.push(label.trim_end().to_owned());
                outline(value, depth + 1, lines);
            }
            _ => lines.push(format!("{label}  {}", inline(value))),
        }
    }
}

fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => escape_controls(text),
        Value::Array(items) => {
            let listed = items.iter().take(LISTED).map(|item| escape_controls(&item.to_string()));
            let rest = (items.len() > LISTED).then(|| format!("… ({} in all)", items.len()));
            listed.chain(rest).collect::<Vec<_>>().join(", ")
        }
        _ => value.to_string(),
    }
}
