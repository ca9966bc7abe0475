//! `model_index.json`: which family a checkpoint is, and which of its components are loaded.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::text_encoder::tokenizer_folder;
use super::{Defaults, FAMILIES, Pipeline};
use crate::checkpoint::{Checkpoint, Class, Config, DIFFUSERS_STEM, Tokenizer, TokenizerClass};
use crate::error::{Error, Result, from_json, invalid, require};
use crate::lora::KeyMap;
use crate::models::vae::Autoencoder;
use crate::samplers::schedule::{Schedule, ScheduleKind};
use crate::samplers::scheduler::{EULER, UNIPC};
use crate::weights::{Component, Plan, Scope};

pub const INDEX_FILE: &str = "model_index.json";

pub const TEXT_ENCODER: &str = "text_encoder";
pub const IMAGE_ENCODER: &str = "image_encoder";
pub const TRANSFORMER: &str = "transformer";
pub const VAE: &str = "vae";

/// The components that are denoisers, from high noise to low.
pub const EXPERTS: [&str; 2] = [TRANSFORMER, "transformer_2"];

/// Which components to load.
#[derive(Clone, Debug)]
pub enum Selection {
    /// Exactly these.
    Named(Vec<String>),
    /// The denoisers, and these.
    DenoisersAnd(Vec<String>),
    /// The denoisers, and these if the checkpoint has them.
    Needed { text_encoders: bool, vae: bool },
}

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    class_name: String,
    /// Settings, and `[library, class]` for each component. An absent one has `[null, null]`.
    #[serde(flatten)]
    entries: BTreeMap<String, Value>,
}

/// What a family's `build` reads a checkpoint through.
pub struct Components<'a> {
    pub checkpoint: &'a Checkpoint<'a>,
    index: &'a Index,
    selected: Vec<String>,
}

/// Builds the pipeline of whichever family the checkpoint is.
pub fn build(checkpoint: &Checkpoint, selection: &Selection, plan: &mut Plan) -> Result<Pipeline> {
    let index: Index =
        checkpoint.optional_json(INDEX_FILE)?.ok_or_else(|| checkpoint.missing(INDEX_FILE))?;
    let family = FAMILIES.iter().find(|(class_name, _)| *class_name == index.class_name);
    let (_, build_family) = family.ok_or_else(|| {
        let known = FAMILIES.map(|(class_name, _)| class_name).join(", ");
        invalid!("_class_name {} is not supported; rollflow runs {known}", index.class_name)
            .within(checkpoint.place(INDEX_FILE))
    })?;
    if let Some(name) =
        checkpoint.replaced_components().find(|name| !index.selectable().contains(name))
    {
        let present = index.selectable().join(", ");
        return Err(invalid!(
            "a path is given for `{name}`, but the model's components are {present}"
        ));
    }
    let components = Components { checkpoint, index: &index, selected: index.select(selection)? };
    let mut pipeline = build_family(&components, plan)?;
    components.warn_of_unused(plan);

    let Pipeline { defaults, geometry, schedule, .. } = &mut pipeline;
    let Defaults { width, height, frames, steps, .. } = *defaults;
    let shape = geometry.latent_shape(width, height, frames);
    let tokens = shape.map_or(1, |shape| geometry.num_tokens(&shape));
    defaults.shift = schedule.is_plain_shift().then(|| schedule.shift(tokens, steps));
    Ok(pipeline)
}

/// A component that diffusers saved, whose tensors we know by their stored names.
pub fn diffusers_model(name: &'static str, class: &'static Class) -> Component {
    let published_name = |name: &str| Some(name.to_owned());
    Component { name, stem: DIFFUSERS_STEM, class, published_name, original_name: |_| None }
}

/// A denoiser whose single files may have its maker's names.
pub fn denoiser(name: &'static str, class: &'static Class, key_map: KeyMap) -> Component {
    Component { original_name: key_map.original, ..diffusers_model(name, class) }
}

/// Requires two components to agree on a size. Each size comes with the keys that it follows from.
pub fn require_equal([(keys, size), (other_keys, other_size)]: [(&str, usize); 2]) -> Result<()> {
    require!(size == other_size, "{keys} is {size}, but {other_keys} is {other_size}");
    Ok(())
}

impl Components<'_> {
    /// Whether the component is selected.
    pub fn has(&self, name: &str) -> bool {
        self.selected.iter().any(|selected| selected == name)
    }

    pub fn if_selected<T>(&self, name: &str, new: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.has(name).then(new).transpose()
    }

    /// Declares the VAE in `plan`, if it is selected.
    pub fn vae<V: Autoencoder + 'static>(
        &self,
        component: Component,
        plan: &mut Plan,
        build: impl FnOnce(&Scope) -> V,
    ) -> Option<Box<dyn Autoencoder>> {
        self.has(VAE).then(|| Box::new(plan.component(component, build)) as _)
    }

    pub fn class_name(&self) -> String {
        self.index.class_name.clone()
    }

    fn error_at(&self, key: &str, error: Error) -> Error {
        error.within(format!("{}: {key}", self.checkpoint.place(INDEX_FILE)))
    }

    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.index.entries.get(key).cloned().unwrap_or_default();
        from_json(value).map_err(|error| self.error_at(key, error))
    }

    /// The class that the index names for a component. It wins over the component's own files.
    fn declared_class(&self, component: &str) -> Result<Option<String>> {
        let Some([Some(library), class]) = self.setting::<[Option<String>; 2]>(component)? else {
            return Ok(None);
        };
        if !["diffusers", "transformers"].contains(&library.as_str()) {
            let error = invalid!("code from {library:?} is not supported");
            return Err(self.error_at(component, error));
        }
        Ok(class)
    }

    /// The one of `supported` that the index names for a component, or the first if it names none.
    pub fn class_of(&self, name: &str, supported: &[&'static Class]) -> Result<&'static Class> {
        let Some(declared) = self.declared_class(name)? else { return Ok(supported[0]) };
        supported.iter().copied().find(|class| class.name == declared).ok_or_else(|| {
            let names = Vec::from_iter(supported.iter().map(|class| class.name)).join(" or ");
            let error = invalid!("{} is not supported here, only {names}", declared.escape_debug());
            self.error_at(name, error)
        })
    }

    /// A component's `config.json`, with the defaults of `class` for absent keys.
    pub fn config<T: Config>(&self, component: &str, class: &'static Class) -> Result<T> {
        let class = self.class_of(component, &[class])?;
        self.checkpoint.config_folder(component)?.config_of("config.json", class)
    }

    /// A text encoder's tokenizer, of the class that the index names or else of `default`.
    pub fn tokenizer(&self, encoder: &str, default: TokenizerClass) -> Result<Tokenizer> {
        let folder = tokenizer_folder(encoder);
        let class = self.declared_class(&folder)?.map(|name| TokenizerClass::named(&name));
        let class = class.transpose().map_err(|error| self.error_at(&folder, error))?;
        Tokenizer::open(&self.checkpoint.folder(&folder), class.unwrap_or(default))
    }

    pub fn schedule(&self, kind: ScheduleKind) -> Result<Schedule> {
        const FILE: &str = "scheduler/scheduler_config.json";
        let class = self.class_of("scheduler", &[&EULER, &UNIPC])?;
        let in_file = |error: Error| error.within(self.checkpoint.place(FILE));
        let saved: Value = self.checkpoint.optional_json(FILE)?.unwrap_or_default();
        if let Some(saved_by) = saved.get("_class_name").filter(|name| *name != class.name) {
            return Err(in_file(invalid!(
                "_class_name is {saved_by}, but the scheduler in {INDEX_FILE} is {}; make them agree",
                class.name
            )));
        }
        Schedule::new(kind, self.checkpoint.config_of(FILE, class)?).map_err(in_file)
    }

    /// Warns of components that the index lists and that the family does not run.
    fn warn_of_unused(&self, plan: &Plan) {
        for name in self.index.components() {
            let has_no_weights =
                name == "scheduler" || name.starts_with("tokenizer") || name.ends_with("processor");
            let is_built = plan.components.iter().any(|(built, _)| built.name == name);
            let is_left_out = is_selectable(name) && !self.has(name);
            if !(has_no_weights || is_built || is_left_out) {
                tracing::warn!("{INDEX_FILE} lists {name:?}, which no request to this model uses");
            }
        }
    }
}

impl Index {
    fn components(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter(|(_, entry)| entry[1].is_string()).map(|(name, _)| name.as_str())
    }

    fn selectable(&self) -> Vec<&str> {
        self.components().filter(|name| is_selectable(name)).collect()
    }

    fn select(&self, selection: &Selection) -> Result<Vec<String>> {
        let present = self.selectable();
        let denoisers =
            || EXPERTS.into_iter().filter(|name| *name == TRANSFORMER || present.contains(name));
        let selected: Vec<String> = match *selection {
            Selection::Named(ref names) => names.clone(),
            Selection::DenoisersAnd(ref names) => {
                denoisers().map(str::to_owned).chain(names.clone()).collect()
            }
            Selection::Needed { text_encoders, vae } => {
                let is_needed = |name: &&str| {
                    if is_text_encoder(name) { text_encoders } else { vae || *name != VAE }
                };
                present.iter().copied().filter(is_needed).map(str::to_owned).collect()
            }
        };
        if let Some(name) = selected.iter().find(|name| !present.contains(&name.as_str())) {
            let present = present.join(", ");
            return Err(invalid!("there is no component `{name}`; the model has {present}"));
        }
        for name in denoisers() {
            require!(selected.contains(&name.to_owned()), "the components must include {name}");
        }
        Ok(selected)
    }
}

fn is_selectable(component: &str) -> bool {
    is_text_encoder(component) || component == VAE || EXPERTS.contains(&component)
}

/// Whether its output is a part of a prompt's conditions, as a vision encoder's is too.
pub fn is_text_encoder(component: &str) -> bool {
    component.starts_with(TEXT_ENCODER) || component == IMAGE_ENCODER
}
