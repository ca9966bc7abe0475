//! The adapters that are resident, and those that a request gets unless it says otherwise.

use std::sync::{Arc, Mutex};

use crate::error::{Error, ErrorKind, Result, listed, require, wrong_state};
use crate::rollout::request::Lora;
use crate::sync::lock;
use crate::weights::{Adapter, AdapterMetadata, AdapterTable, LoraStack, SwapTarget, Vote};

/// Edits take `&self`, since requests that do not use the edited adapters go on running.
pub struct Adapters {
    pub table: AdapterTable,
    selection: Mutex<Selection>,
    max_loaded: usize,
}

#[derive(Default)]
struct Selection {
    active: Vec<Lora>,
    /// The last set that was active, unless it has been unloaded since.
    earlier: Vec<Lora>,
}

#[derive(Default)]
pub struct Edit {
    /// Each replaces any that has its name.
    pub add: Vec<Adapter>,
    pub remove: Option<String>,
    pub activation: Activation,
}

#[derive(Default)]
pub enum Activation {
    #[default]
    Unchanged,
    Only(Vec<Lora>),
    /// The last set that was active, at this scale.
    Again(Option<f64>),
}

impl Edit {
    /// Whether it loads, replaces or unloads the adapter of this name.
    pub fn touches(&self, name: &str) -> bool {
        self.remove.as_deref() == Some(name)
            || self.add.iter().any(|added| added.metadata.name == name)
    }
}

/// Each wanted adapter's place among `names`, and its scale.
fn stack(names: &[&str], wanted: &[Lora]) -> Result<LoraStack> {
    let mut stack = LoraStack::default();
    for Lora { name, scale } in wanted {
        let place = place(names, name)?;
        require!(stack.0.iter().all(|&(other, _)| other != place), "lora names `{name}` twice");
        require!((*scale as f32).is_finite(), "the lora scale of `{name}` is too large");
        stack.0.push((place, *scale as f32));
    }
    Ok(stack)
}

fn place(names: &[&str], name: &str) -> Result<usize> {
    names.iter().position(|known| *known == name).ok_or_else(|| {
        let message = format!(
            "there is no lora adapter `{}`; those loaded are [{}]",
            name.escape_debug(),
            listed(names)
        );
        Error::new(ErrorKind::NotFound, message)
    })
}

fn names<'a>(adapters: impl IntoIterator<Item = &'a Adapter>) -> Vec<&'a str> {
    adapters.into_iter().map(|adapter| adapter.metadata.name.as_str()).collect()
}

impl Adapters {
    pub fn new(max_loaded: usize) -> Self {
        Self { table: AdapterTable::new(), selection: Mutex::default(), max_loaded }
    }

    pub fn active(&self) -> Vec<Lora> {
        lock(&self.selection).active.clone()
    }

    pub fn loaded(&self) -> Vec<Arc<AdapterMetadata>> {
        self.table.read().iter().map(|adapter| adapter.metadata.clone()).collect()
    }

    pub fn stack(&self, wanted: &[Lora]) -> Result<LoraStack> {
        let table = self.table.read();
        let checked = stack(&names(table.iter()), wanted)?;
        let slots = wanted.iter().filter_map(|lora| table.slot_of(&lora.name));
        Ok(LoraStack(slots.zip(checked.0).map(|(slot, (_, scale))| (slot, scale)).collect()))
    }

    /// The active set after an edit, or why it cannot be made.
    pub fn active_after(&self, Edit { add, remove, activation }: &Edit) -> Result<Vec<Lora>> {
        let table = self.table.read();
        let Selection { active, earlier } = &*lock(&self.selection);
        let (mut all, new) = (names(table.iter()), names(add));
        if let Some(name) = remove {
            all.remove(place(&all, name)?);
        }
        all.retain(|name| !new.contains(name));
        for name in new {
            require!(
                !all.contains(&name),
                "two adapters are called `{name}`; give them other names"
            );
            all.push(name);
        }
        if all.len() > self.max_loaded {
            return Err(wrong_state!(
                "max_loaded_loras is {}; unload an adapter first",
                self.max_loaded
            ));
        }
        let active: Vec<Lora> = match activation {
            Activation::Unchanged => {
                active.iter().filter(|lora| all.contains(&lora.name.as_str())).cloned().collect()
            }
            Activation::Only(chosen) => chosen.clone(),
            Activation::Again(_) if earlier.is_empty() => {
                return Err(wrong_state!("no adapter has been set"));
            }
            Activation::Again(scale) => {
                let rescaled =
                    |own: &Lora| Lora { scale: scale.unwrap_or(own.scale), ..own.clone() };
                earlier.iter().map(rescaled).collect()
            }
        };
        stack(&all, &active).map(|_| active)
    }

    pub fn edit(
        &self,
        mut edit: Edit,
        home: SwapTarget,
        is_asleep: bool,
        vote: Vote,
    ) -> Result<()> {
        let active = self.active_after(&edit)?;
        edit.add.iter_mut().try_for_each(|adapter| adapter.commit(home, is_asleep))?;
        vote()?;

        let mut table = self.table.write();
        edit.remove.iter().for_each(|name| table.remove(name));
        edit.add.into_iter().for_each(|adapter| table.insert(adapter));
        let mut selection = lock(&self.selection);
        selection.earlier.retain(|lora| Some(&lora.name) != edit.remove.as_ref());
        if !active.is_empty() {
            selection.earlier.clone_from(&active);
        }
        selection.active = active;
        Ok(())
    }
}
