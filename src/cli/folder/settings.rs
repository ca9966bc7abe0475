//! What a folder was made with: all that decides its files' names and bytes. It is a stored format.

use std::fs;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::requests::Requests;
use super::spool::Spool;
use super::survey::Survey;
use crate::error::{Result, from_json, invalid, require};
use crate::files;
use crate::request::{Params, RequestFields};
use crate::runner::{ModelLoader, ScaledAdapter};

const FORMAT: u64 = 1;

/// A longer value is not shown in a message.
const MAX_SHOWN_CHARACTERS: usize = 60;

#[derive(Serialize, Deserialize)]
pub struct Settings {
    format: u64,
    pub seed: u64,
    /// They are only compared, so a folder from a release with other keys is refused by name.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Settings {
    /// Downloads the weights if need be, and reads a sample of each tensor.
    pub fn new(
        loader: &ModelLoader,
        spool: &Spool,
        requests: &Requests,
        survey: &Survey,
    ) -> Result<Self> {
        let provenance = loader.provenance()?;
        let weights = loader.weight_files()?;
        let report = loader.checkpoint.report();
        let adapters =
            loader.updater(&weights)?.stage_adapter_specs(&loader.options.lora, report)?;
        let describe = |ScaledAdapter { adapter, scale }: &ScaledAdapter| {
            let adapter = &adapter.metadata;
            let (checksum, layer_scales) = (&adapter.checksum, adapter.layer_scales());
            let values =
                json!({"scale": scale, "checksum": checksum, "layer_scales": layer_scales});
            (adapter.name.clone(), values)
        };
        let diffusion =
            if let Params::Diffusion(params) = &survey.first { Some(params) } else { None };
        let teacache = diffusion.and_then(|params| params.teacache.as_ref());
        let others = json!({
            "model": provenance.model,
            "revision": provenance.revision,
            "weight_files": provenance.weight_files,
            "weights_sample_sha256": weights.sample_hash(|_| true)?,
            "text_encoders": diffusion.map(|params| &params.conditioning.text_encoders),
            "adapters": Map::from_iter(adapters.iter().map(describe)),
            "engine": provenance.engine,
            "request": RequestFields {
                id: None,
                prompts: None,
                input_ids: None,
                seeds: None,
                sigmas: None,
                timesteps: None,
                samples_per_prompt: Some(requests.group_size),
                ..survey.first.fields().clone()
            },
            "teacache_calibration": teacache.map(|teacache| &teacache.calibration),
            "files": survey.files,
            "prompts": {"count": spool.num_rows, "sha256": spool.sha256},
            "input_images_sha256": survey.input_images_sha256,
            "requests_sha256": survey.requests_sha256,
        });
        Ok(Self { format: FORMAT, seed: requests.seed, others: from_json(others)? })
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let json = files::parse_json(&files::decode_text(bytes)?)?;
        let format = &json["format"];
        require!(*format == FORMAT, "its format is {format}, and this release reads {FORMAT}");
        from_json(json)
    }

    /// Refuses to go on with settings other than these, and names what differs.
    pub fn check_same(&self, now: &Self) -> Result<()> {
        let mut found = Vec::new();
        differences("", &json!(self), &json!(now), &mut found);
        // It differs whenever a setting with a clearer name does.
        if found.len() > 1 {
            found.retain(|difference| !difference.starts_with("requests_sha256"));
        }
        if found.is_empty() {
            return Ok(());
        }
        let found = found.join("; ");
        Err(invalid!("it was made with other settings ({found}); use those, or a new folder"))
    }
}

/// `model`, `model/` and `./model` are one folder.
fn is_same_path(name: &str, then: &Value, now: &Value) -> bool {
    let resolved = |value: &Value| fs::canonicalize(value.as_str()?).ok();
    let is_path = name == "model" || (name.starts_with("weight_files.") && name.ends_with(".path"));
    is_path && resolved(then).is_some_and(|path| resolved(now) == Some(path))
}

fn differences(name: &str, then: &Value, now: &Value, found: &mut Vec<String>) {
    if let (Value::Object(old), Value::Object(new)) = (then, now) {
        for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
            let inner = if name.is_empty() { key.clone() } else { format!("{name}.{key}") };
            differences(&inner, &then[key], &now[key], found);
        }
    } else if then != now && !is_same_path(name, then, now) {
        let shown = |value: &Value| match value.to_string() {
            _ if value.is_null() => Some("unset".to_owned()),
            text => Some(text).filter(|text| text.chars().count() <= MAX_SHOWN_CHARACTERS),
        };
        found.push(match (shown(then), shown(now)) {
            (Some(then), Some(now)) => format!("{name} was {then}, and is now {now}"),
            _ if then.is_null() => format!("{name} is new"),
            _ if now.is_null() => format!("{name} is missing"),
            _ => format!("{name} differs"),
        });
    }
}
