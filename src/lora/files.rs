//! Finding an adapter's file, and the configuration that goes with it.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::TargetExpert;
use super::keys::{self, Role};
use crate::checkpoint::{Bytes, MESSAGE_KEY, NamedTensors, Tensors, WeightPath, contents, scales};
use crate::error::{Error, Result, invalid, require};
use crate::progress::Report;

const PEFT_FILE: &str = "adapter_model.safetensors";
const PEFT_CONFIG: &str = "adapter_config.json";
const DIFFUSERS_FILE: &str = "pytorch_lora_weights.safetensors";
const DIFFUSERS_KEY: &str = "lora_adapter_metadata";
const PICKLE_FILES: [&str; 2] = ["adapter_model.bin", "pytorch_lora_weights.bin"];

/// `[NAME=]PATH[@EXPERT][:SCALE]`, as `--lora` takes it.
pub struct AdapterSpec<'a> {
    pub name: &'a str,
    pub path: &'a str,
    pub experts: TargetExpert,
    pub scale: Option<f64>,
}

impl<'a> AdapterSpec<'a> {
    /// A path that exists is taken whole, whatever is in it.
    pub fn parse(text: &'a str) -> Result<Self> {
        let exists = |path: &str| Path::new(path).exists();
        let scaled = text.rsplit_once(':').filter(|_| !exists(text));
        let scaled =
            scaled.and_then(|(rest, scale)| Some((rest, Some(scale.trim().parse::<f64>().ok()?))));
        let (rest, scale) = scaled.unwrap_or((text, None));
        require!(scale.is_none_or(f64::is_finite), "the scale in `{text}` is not finite");
        let aimed = rest.rsplit_once('@').filter(|_| !exists(rest));
        let aimed = aimed.and_then(|(rest, target)| Some((rest, TargetExpert::named(target)?)));
        let (rest, experts) = aimed.unwrap_or((rest, TargetExpert::AsNamed));
        let named = rest.split_once('=').filter(|(name, _)| !exists(rest) && !name.contains('/'));
        let (name, path) = named.unwrap_or_else(|| {
            let mut parts =
                rest.rsplit('/').filter(|part| !["", PEFT_FILE, DIFFUSERS_FILE].contains(part));
            (parts.next().unwrap_or(rest).trim_end_matches(".safetensors"), rest)
        });
        Ok(Self { name, path, experts, scale })
    }
}

pub struct AdapterFile {
    pub tensors: Tensors<'static>,
    /// The `adapter_config.json` beside the file.
    peft_config: Option<Value>,
}

impl AdapterFile {
    /// `path` is a file, a folder, a hub id, or a hub id and a file in it.
    pub fn open(path: &str, report: Report) -> Result<Self> {
        let location =
            WeightPath::new(path, None, report).map_err(|error| error.within("the adapter"))?;
        if location.is_pickle() {
            return Err(pickle_refusal(path));
        }
        let WeightPath { root: checkpoint, within, given } = location;
        let root = Path::new(&given);
        let file = within.or_else(|| only_file(root));

        let candidates = file.as_deref().map_or(vec![PEFT_FILE, DIFFUSERS_FILE], |file| vec![file]);
        for &file in &candidates {
            let Some(tensors) = checkpoint.tensors(file)? else { continue };
            refuse_model(path, &tensors)?;
            let name = file.rsplit('/').next().unwrap_or(file);
            let is_peft =
                name == PEFT_FILE || tensors.iter().any(|(key, _)| key.starts_with("base_model."));
            let config = format!("{}{PEFT_CONFIG}", &file[..file.len() - name.len()]);
            let peft_config = if is_peft { checkpoint.optional_json(&config)? } else { None };
            let is_complete = peft_config.is_some() || name != PEFT_FILE;
            require!(is_complete, "{path} has no {PEFT_CONFIG}, which holds its alpha");
            return Ok(Self { tensors, peft_config });
        }
        let pickle = PICKLE_FILES.iter().find(|name| root.join(name).exists());
        if let Some(name) = pickle.filter(|_| file.is_none()) {
            return Err(pickle_refusal(&format!("{}/{name}", path.trim_end_matches('/'))));
        }
        let advice = if file.is_some() { "" } else { " (name any other file after a slash)" };
        Err(checkpoint.missing(&format!("{}{advice}", candidates.join(" or "))))
    }

    /// Its tensors, with any scales attached to those in FP8.
    pub fn weights(&self) -> Result<NamedTensors<'_>> {
        scales::attach(self.tensors.by_name(), &scales::Context::default())
    }

    /// PEFT's configuration for a component, wherever the file keeps it.
    pub fn config(&self, component: &str) -> Result<Option<Value>> {
        if let Some(metadata) = self.tensors.json(DIFFUSERS_KEY)? {
            let fields =
                metadata.as_object().ok_or_else(|| invalid!("{DIFFUSERS_KEY} is not an object"))?;
            // A single model's `save_lora_adapter` writes the fields with no component before them.
            let prefix =
                if fields.contains_key("r") { String::new() } else { format!("{component}.") };
            let config = Map::from_iter(fields.iter().filter_map(|(key, value)| {
                Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()))
            }));
            return Ok((!config.is_empty()).then(|| config.into()));
        }
        let message = self.tensors.json(MESSAGE_KEY)?;
        Ok(message.and_then(|json| json.get("peft_config").cloned()).or(self.peft_config.clone()))
    }
}

fn is_adapter_key(key: &str) -> bool {
    keys::split(key).is_some() || keys::dense(key).is_some()
}

fn refuse_model(path: &str, file: &Tensors) -> Result<()> {
    let tensors = file.by_name();
    let model = contents::parts(&tensors).into_iter().find(|part| part.kind.is_some());
    match model.filter(|_| !tensors.keys().any(|key| is_adapter_key(key))) {
        Some(model) => Err(invalid!(
            "{path} holds {}, not an adapter; give it with --transformer-path or --component-path",
            model.name()
        )),
        None => Ok(()),
    }
}

fn pickle_refusal(path: &str) -> Error {
    invalid!("{path} is a pickle, which is never read; save it with safe_serialization=True")
}

/// A folder's only safetensors file, whatever it is called.
fn only_file(folder: &Path) -> Option<String> {
    let names =
        folder.read_dir().ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names = names.filter(|name| name.ends_with(".safetensors"));
    names.next().filter(|_| names.next().is_none())
}

/// Whether a local file or folder is an adapter rather than a trajectory or a model.
pub fn is_adapter(path: &Path) -> bool {
    if path.is_dir() {
        let has = |file: &str| path.join(file).exists();
        return !has("model_index.json") && (has(PEFT_FILE) || has(DIFFUSERS_FILE));
    }
    let tensors = Bytes::open(path).and_then(|bytes| Tensors::parse(String::new(), bytes));
    tensors.is_ok_and(|tensors| tensors.iter().any(|(key, _)| is_adapter_key(key)))
}

/// What can be said of an adapter without a model.
pub fn describe(path: &str, report: Report) -> Result<Value> {
    let file = AdapterFile::open(path, report)?;
    let role = |key| keys::split(key).map(|(_, role)| role);
    let with = |wanted| file.tensors.iter().filter(move |(key, _)| role(key) == wanted);
    let ranks: BTreeSet<_> =
        with(Some(Role::Down)).filter_map(|(_, down)| down.shape.first()).collect();
    let (mut layers, mut methods, mut dtypes) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (key, tensor) in file.tensors.iter() {
        let Some((stem, role)) = keys::split(key) else { continue };
        methods.extend((role == Role::Magnitude).then_some("DoRA"));
        if let Some(method) = role.method() {
            layers.insert(stem);
            methods.insert(method.name());
            dtypes.insert(tensor.type_name());
        }
    }
    let config = file.config("transformer")?.unwrap_or_default();
    Ok(json!({
        "adapter": path,
        "methods": methods,
        "layers": layers.len(),
        "ranks": ranks,
        "dtypes": dtypes,
        "lora_alpha": config["lora_alpha"],
        "layers_with_their_own_alpha": with(Some(Role::Alpha)).count(),
        "first_key": file.tensors.iter().next().map(|(key, _)| key),
        "dense_differences": with(None).filter_map(|(key, _)| keys::dense(key)).count(),
        "other_keys": with(None).map(|(key, _)| key).filter(|key| keys::dense(key).is_none()).collect::<Vec<_>>(),
    }))
}
