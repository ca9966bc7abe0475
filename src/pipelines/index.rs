//! `model_index.json`, and which of its components are loaded.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Build, FAMILIES};
use crate::checkpoint::Config;
use crate::error::{Result, invalid, require};

/// The components that are denoisers, in the order that they take their turns.
pub const EXPERTS: [&str; 2] = ["transformer", "transformer_2"];

#[derive(Clone, Debug)]
pub enum Selection {
    Named(Vec<String>),
    /// The denoisers and these.
    Beside(Vec<String>),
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

    pub fn setting(&self, name: &str) -> &Value {
        self.index.entries.get(name).unwrap_or_default()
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
            .ok_or_else(|| invalid!("{} is not supported; rollflow runs {known}", self.class))?
            .1)
    }

    pub fn select(&self, selection: &Selection) -> Result<Components<'_>> {
        let present = self
            .entries
            .iter()
            .filter(|(_, entry)| entry[1].is_string())
            .map(|(name, _)| name.as_str());
        let present: Vec<&str> = present
            .filter(|name| is_text_encoder(name) || *name == "vae" || EXPERTS.contains(name))
            .collect();
        let denoisers =
            || EXPERTS.into_iter().filter(|name| *name == EXPERTS[0] || present.contains(name));
        let chosen: Vec<String> = match *selection {
            Selection::Named(ref names) => names.clone(),
            Selection::Beside(ref names) => {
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
        let components = Components { index: self, chosen };
        for name in denoisers() {
            require!(components.has(name), "the components must include {name}");
        }
        Ok(components)
    }
}

pub fn is_text_encoder(component: &str) -> bool {
    component.starts_with("text_encoder")
}
