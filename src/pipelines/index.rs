//! `model_index.json`, and which of its components are loaded.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Build, FAMILIES};
use crate::checkpoint::{Checkpoint, Class, Config, TokenizerClass};
use crate::error::{Error, Result, from_json, invalid, require};
use crate::samplers::schedule::{Family, Schedule};
use crate::samplers::scheduler::{EULER, UNIPC};

pub const INDEX_FILE: &str = "model_index.json";

/// The components that are denoisers, in the order that they take their turns.
pub const EXPERTS: [&str; 2] = ["transformer", "transformer_2"];

#[derive(Clone, Debug)]
pub enum Selection {
    Named(Vec<String>),
    /// The denoisers and these.
    DenoisersAnd(Vec<String>),
    /// The denoisers, and these if the checkpoint has them.
    Needed {
        text_encoders: bool,
        vae: bool,
    },
}

/// It mixes settings, components and `[null, null]` for absent ones.
#[derive(Deserialize)]
pub struct Index {
    #[serde(rename = "_class_name")]
    class: String,
    #[serde(flatten)]
    entries: BTreeMap<String, Value>,
}

/// What a family is to build.
pub struct Components<'a> {
    pub checkpoint: &'a Checkpoint<'a>,
    index: &'a Index,
    chosen: Vec<String>,
}

impl Components<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.chosen.iter().any(|known| known == name)
    }

    pub fn class(&self) -> String {
        self.index.class.clone()
    }

    fn at(&self, key: &str) -> impl Fn(Error) -> Error + use<> {
        let place = format!("{}: {key}", self.checkpoint.place(INDEX_FILE));
        move |error| error.within(&place)
    }

    pub fn setting<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        from_json(self.index.entries.get(key).cloned().unwrap_or_default()).map_err(self.at(key))
    }

    /// The class that the index names for a component. It wins over the component's own files.
    fn declared(&self, component: &str) -> Result<Option<String>> {
        let Some([Some(library), class]) = self.setting::<[Option<String>; 2]>(component)? else {
            return Ok(None);
        };
        if !["diffusers", "transformers"].contains(&library.as_str()) {
            let error = invalid!("code from {library:?} is not supported");
            return Err(self.at(component)(error));
        }
        Ok(class)
    }

    /// The one of `supported` that the index names for a component, or the first if it names none.
    pub fn class_of(
        &self,
        component: &str,
        supported: &[&'static Class],
    ) -> Result<&'static Class> {
        let Some(name) = self.declared(component)? else { return Ok(supported[0]) };
        supported.iter().copied().find(|class| class.name == name).ok_or_else(|| {
            let names = Vec::from_iter(supported.iter().map(|class| class.name)).join(" or ");
            self.at(component)(invalid!(
                "{} is not supported here, only {names}",
                name.escape_debug()
            ))
        })
    }

    pub fn config<T: Config>(&self, component: &str, class: &'static Class) -> Result<T> {
        let class = self.class_of(component, &[class])?;
        self.checkpoint.config_of(&format!("{component}/config.json"), class)
    }

    pub fn tokenizer_class(
        &self,
        component: &str,
        usual: TokenizerClass,
    ) -> Result<TokenizerClass> {
        let declared = self.declared(component)?;
        declared.map_or(Ok(usual), |name| TokenizerClass::named(&name)).map_err(self.at(component))
    }

    pub fn schedule(&self, family: Family) -> Result<Schedule> {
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
        Schedule::new(family, self.checkpoint.config_of(FILE, class)?).map_err(in_file)
    }

    /// The components that the index lists and that the family does not run.
    pub fn passed_over(&self, is_built: impl Fn(&str) -> bool) -> Vec<&str> {
        let present = self.index.entries.iter().filter(|(_, entry)| entry[1].is_string());
        let is_left_out = |name: &str| is_selectable(name) && !self.has(name);
        let names = present.map(|(name, _)| name.as_str());
        names
            .filter(|name| *name != "scheduler" && !name.starts_with("tokenizer"))
            .filter(|name| !is_built(name) && !is_left_out(name))
            .collect()
    }
}

impl Config for Index {
    fn check(&self) -> Result<()> {
        self.family().map(drop)
    }
}

impl Index {
    pub fn family(&self) -> Result<Build> {
        let family = FAMILIES.iter().find(|(class, _)| *class == self.class);
        let known = FAMILIES.map(|(class, _)| class).join(", ");
        Ok(family
            .ok_or_else(|| {
                invalid!("_class_name {} is not supported; rollflow runs {known}", self.class)
            })?
            .1)
    }

    pub fn select<'a>(
        &'a self,
        checkpoint: &'a Checkpoint,
        selection: &Selection,
    ) -> Result<Components<'a>> {
        let present = self
            .entries
            .iter()
            .filter(|(_, entry)| entry[1].is_string())
            .map(|(name, _)| name.as_str());
        let present: Vec<&str> = present.filter(|name| is_selectable(name)).collect();
        let denoisers =
            || EXPERTS.into_iter().filter(|name| *name == EXPERTS[0] || present.contains(name));
        let chosen: Vec<String> = match *selection {
            Selection::Named(ref names) => names.clone(),
            Selection::DenoisersAnd(ref names) => {
                denoisers().map(str::to_owned).chain(names.clone()).collect()
            }
            Selection::Needed { text_encoders, vae } => {
                let needed = |name: &&str| {
                    if is_text_encoder(name) { text_encoders } else { vae || *name != "vae" }
                };
                present.iter().copied().filter(needed).map(str::to_owned).collect()
            }
        };
        for name in &chosen {
            require!(
                present.contains(&name.as_str()),
                "there is no component `{name}`; the model has {}",
                present.join(", ")
            );
        }
        let components = Components { checkpoint, index: self, chosen };
        for name in denoisers() {
            require!(components.has(name), "the components must include {name}");
        }
        Ok(components)
    }
}

fn is_selectable(component: &str) -> bool {
    is_text_encoder(component) || component == "vae" || EXPERTS.contains(&component)
}

pub fn is_text_encoder(component: &str) -> bool {
    component.starts_with("text_encoder")
}
