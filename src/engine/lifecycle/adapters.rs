//! The adapters that are resident, and those that a request gets unless it says otherwise.

use crate::error::{Error, ErrorKind, Result, listed, require, wrong_state};
use crate::rollout::request::Lora;
use crate::weights::{Adapter, Home, Stack, Vote};

pub struct Adapters {
    pub loaded: Vec<Adapter>,
    pub active: Vec<Lora>,
    /// The last set that was active, unless it has been unloaded since.
    earlier: Vec<Lora>,
    most: usize,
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

/// Each wanted adapter's place among `names`, and its scale.
fn stack(names: &[&str], wanted: &[Lora]) -> Result<Stack> {
    let mut stack = Stack::default();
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

fn names(adapters: &[Adapter]) -> Vec<&str> {
    adapters.iter().map(|adapter| adapter.about.name.as_str()).collect()
}

impl Adapters {
    pub fn new(most: usize) -> Self {
        Self { loaded: Vec::new(), active: Vec::new(), earlier: Vec::new(), most }
    }

    pub fn stack(&self, wanted: &[Lora]) -> Result<Stack> {
        stack(&names(&self.loaded), wanted)
    }

    /// The active set after an edit, or why it cannot be made.
    pub fn active_after(&self, Edit { add, remove, activation }: &Edit) -> Result<Vec<Lora>> {
        let (mut all, new) = (names(&self.loaded), names(add));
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
        if all.len() > self.most {
            return Err(wrong_state!("max_loaded_loras is {}; unload an adapter first", self.most));
        }
        let active: Vec<Lora> = match activation {
            Activation::Unchanged => {
                self.active.iter().filter(|own| all.contains(&own.name.as_str())).cloned().collect()
            }
            Activation::Only(chosen) => chosen.clone(),
            Activation::Again(_) if self.earlier.is_empty() => {
                return Err(wrong_state!("no adapter has been set"));
            }
            Activation::Again(scale) => {
                let rescaled =
                    |own: &Lora| Lora { scale: scale.unwrap_or(own.scale), ..own.clone() };
                self.earlier.iter().map(rescaled).collect()
            }
        };
        stack(&all, &active).map(|_| active)
    }

    pub fn edit(&mut self, mut edit: Edit, home: Home, is_asleep: bool, vote: Vote) -> Result<()> {
        let active = self.active_after(&edit)?;
        edit.add.iter_mut().try_for_each(|adapter| adapter.commit(home, is_asleep))?;
        vote()?;

        let (replaced, removed) = (names(&edit.add), edit.remove.as_ref());
        self.loaded.retain(|own| {
            Some(&own.about.name) != removed && !replaced.contains(&own.about.name.as_str())
        });
        self.earlier.retain(|own| Some(&own.name) != removed);
        if !active.is_empty() {
            self.earlier.clone_from(&active);
        }
        self.loaded.extend(edit.add);
        self.active = active;
        Ok(())
    }
}
