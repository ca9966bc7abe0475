//! A policy is the base model with a list of adapters. This tracks which adapters are active, and
//! the weight version of each policy: that of the last commit that changed it.

use std::collections::HashMap;

use crate::error::{Error, ErrorKind, Result, listed, require, wrong_state};
use crate::request::{AdapterInfo, Lora, Provenance};
use crate::runner::ScaledAdapter;
use crate::weights::{Adapter, AdapterTable, LoraStack};

/// What a request runs with, from its start to its end.
#[derive(Default)]
pub struct Policy {
    pub lora: LoraStack,
    /// Stands for the adapters' values and scales in caches.
    pub cache_key: String,
    pub provenance: Provenance,
}

#[derive(Default)]
pub struct AdapterEdit {
    /// Each replaces any adapter that has its name.
    pub add: Vec<Adapter>,
    pub remove: Option<String>,
    pub activation: Activation,
}

/// Requests that name no adapters run with the active ones.
#[derive(Default)]
pub enum Activation {
    #[default]
    Unchanged,
    Only(Vec<Lora>),
    /// The last set that was active, at this scale.
    Again(Option<f64>),
}

impl AdapterEdit {
    /// Loads these adapters as the only active ones.
    pub fn activating(adapters: Vec<ScaledAdapter>) -> Self {
        let split = |ScaledAdapter { adapter, scale }| {
            (Lora { name: adapter.metadata.name.clone(), scale }, adapter)
        };
        let (active, add) = adapters.into_iter().map(split).unzip();
        Self { add, remove: None, activation: Activation::Only(active) }
    }

    pub fn removing(name: &str) -> Self {
        Self { remove: Some(name.to_owned()), ..Self::default() }
    }

    /// The adapters that it loads, replaces or unloads.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        names(&self.add).into_iter().chain(self.remove.as_deref())
    }

    pub fn touches(&self, name: &str) -> bool {
        self.names().any(|touched| touched == name)
    }

    pub fn changes_activation(&self) -> bool {
        !matches!(self.activation, Activation::Unchanged)
    }
}

#[derive(Clone, Default)]
struct Commit {
    /// Versions are any text, so this says which of two came later.
    order: u64,
    version: String,
}

#[derive(Default)]
pub struct Policies {
    /// Of the model as it was loaded.
    pub provenance: Provenance,
    max_loaded: usize,
    pub active: Vec<Lora>,
    /// The last set that was active, less any that have been unloaded since.
    last_active: Vec<Lora>,
    /// The scale at which each loaded adapter was last active.
    last_scales: HashMap<String, f64>,
    latest: Commit,
    /// The highest number that has been a version.
    highest_number: u64,
    base_commit: Commit,
    adapter_commits: HashMap<String, Commit>,
}

fn names<'a>(adapters: impl IntoIterator<Item = &'a Adapter>) -> Vec<&'a str> {
    adapters.into_iter().map(|adapter| adapter.metadata.name.as_str()).collect()
}

fn position(loaded: &[&str], name: &str) -> Result<usize> {
    loaded.iter().position(|known| *known == name).ok_or_else(|| {
        let name = name.escape_debug();
        let message =
            format!("there is no lora adapter `{name}`; those loaded are [{}]", listed(loaded));
        Error::new(ErrorKind::NotFound, message)
    })
}

/// Checks that a list of adapters can run, given the names of those that are loaded.
pub fn check_loras(loaded: &[&str], wanted: &[Lora]) -> Result<()> {
    for (index, Lora { name, scale }) in wanted.iter().enumerate() {
        position(loaded, name)?;
        let is_repeated = wanted[..index].iter().any(|earlier| earlier.name == *name);
        require!(!is_repeated, "lora names `{name}` twice");
        require!((*scale as f32).is_finite(), "the lora scale of `{name}` is too large");
    }
    Ok(())
}

impl Policies {
    pub fn new(provenance: Provenance, max_loaded: usize) -> Self {
        let first = Commit { order: 0, version: provenance.weight_version.clone() };
        let latest = first.clone();
        Self { provenance, max_loaded, latest, base_commit: first, ..Self::default() }
    }

    pub fn latest_version(&self) -> &str {
        &self.latest.version
    }

    /// A loaded adapter at the scale at which it was last active, or else at 1.
    pub fn at_last_scale(&self, name: &str) -> Lora {
        Lora { name: name.to_owned(), scale: self.last_scales.get(name).copied().unwrap_or(1.0) }
    }

    pub fn select(&self, table: &AdapterTable, wanted: Option<&[Lora]>) -> Result<Policy> {
        let wanted = wanted.unwrap_or(&self.active);
        let table = table.read();
        check_loras(&names(table.iter()), wanted).map_err(|error| error.for_field("lora"))?;
        let mut policy = Policy { provenance: self.provenance.clone(), ..Policy::default() };
        let mut newest = &self.base_commit;
        for Lora { name, scale } in wanted {
            let Some(slot) = table.slot_of(name) else { continue };
            let metadata = &table[slot].metadata;
            policy.lora.0.push((slot, *scale as f32));
            policy.cache_key += &format!("{} {scale};", metadata.cache_key);
            policy.provenance.adapters.push(AdapterInfo {
                name: name.clone(),
                scale: *scale,
                checksum: metadata.checksum.clone(),
                layer_scales: metadata.layer_scales(),
            });
            let commit = self.adapter_commits.get(name);
            newest = commit.filter(|commit| commit.order > newest.order).unwrap_or(newest);
        }
        policy.provenance.weight_version.clone_from(&newest.version);
        Ok(policy)
    }

    /// The adapters that an edit leaves active, or why it cannot be made.
    pub fn active_after(&self, table: &AdapterTable, edit: &AdapterEdit) -> Result<Vec<Lora>> {
        let table = table.read();
        let mut loaded = names(table.iter());
        if let Some(name) = &edit.remove {
            loaded.remove(position(&loaded, name)?);
        }
        let added = names(&edit.add);
        loaded.retain(|name| !added.contains(name));
        for name in added {
            let is_new = !loaded.contains(&name);
            require!(is_new, "two adapters are called `{name}`; give them other names");
            loaded.push(name);
        }
        let max_loaded = self.max_loaded;
        if loaded.len() > max_loaded {
            return Err(wrong_state!("max_loaded_loras is {max_loaded}; unload an adapter first"));
        }
        let active: Vec<Lora> = match &edit.activation {
            Activation::Unchanged => {
                let is_loaded = |lora: &&Lora| loaded.contains(&lora.name.as_str());
                self.active.iter().filter(is_loaded).cloned().collect()
            }
            Activation::Only(chosen) => chosen.clone(),
            Activation::Again(_) if self.last_active.is_empty() => {
                return Err(wrong_state!("no adapter has been set"));
            }
            Activation::Again(scale) => {
                let rescaled =
                    |lora: &Lora| Lora { scale: scale.unwrap_or(lora.scale), ..lora.clone() };
                self.last_active.iter().map(rescaled).collect()
            }
        };
        check_loras(&loaded, &active).map(|()| active)
    }

    /// Every policy includes the base model, so all of them take this version.
    pub fn commit_base(&mut self, version: Option<String>) {
        self.advance(version);
        self.base_commit = self.latest.clone();
    }

    pub fn commit_adapters(
        &mut self,
        version: Option<String>,
        added: Vec<String>,
        removed: Option<&str>,
        active: Vec<Lora>,
    ) {
        self.advance(version);
        self.adapter_commits.retain(|name, _| Some(name.as_str()) != removed);
        self.adapter_commits.extend(added.into_iter().map(|name| (name, self.latest.clone())));
        self.last_active.retain(|lora| Some(lora.name.as_str()) != removed);
        self.last_scales.retain(|name, _| Some(name.as_str()) != removed);
        self.last_scales.extend(active.iter().map(|lora| (lora.name.clone(), lora.scale)));
        if !active.is_empty() {
            self.last_active.clone_from(&active);
        }
        self.active = active;
    }

    /// Without a given version, it counts up.
    fn advance(&mut self, version: Option<String>) {
        let next_number = self.highest_number + 1;
        let version = version.unwrap_or_else(|| next_number.to_string());
        // Numbers in the upper half of the range are only text, so that counting cannot overflow.
        let number =
            version.parse().ok().filter(|&number| number < u64::MAX / 2 || number == next_number);
        self.highest_number = self.highest_number.max(number.unwrap_or(0));
        self.latest = Commit { order: self.latest.order + 1, version };
    }
}
